"""Which images a pipeline's learned stages have seen, on which it must not be judged."""

import numpy as np

from softer_iou.data import Dataset
from softer_iou.data.policy import FittedImages
from softer_iou.nn.removers import NETWORKS
from softer_iou.postprocess import Pipeline
from softer_iou.postprocess.learned.correction import load_corrector
from softer_iou.postprocess.learned.remover import load_remover


def marks_of(dataset: Dataset) -> tuple[str, ...]:
    """What a learned file stores as `learned_on`."""
    return tuple(sorted(FittedImages.of(dataset).marks))


def learned_images(pipeline: Pipeline, dataset: Dataset) -> np.ndarray:
    """Whether a stage of `pipeline` has learned on each image of `dataset`."""
    seen = np.zeros(len(dataset.images), bool)
    for step in pipeline.steps:
        if step.stage.name in (*NETWORKS, "correct"):
            load = load_corrector if step.stage.name == "correct" else load_remover
            marks = frozenset(load(step.setting("weights")).learned_on)
            # A remover's file may also name an image as "folder/file".
            seen |= [f"{image.path.parent.name}/{image.path.name}" in marks for image in dataset.images]
            seen |= FittedImages(marks).holds(dataset)
    return seen
