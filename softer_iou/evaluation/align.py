"""Candidates that we stored under a dataset's own ids. A file from elsewhere goes through `tie`."""

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.evaluation.locate import positions
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates


def locate_images(candidates: Candidates, dataset: Dataset) -> np.ndarray:
    """The index in `dataset.images` of each of `candidates.image_ids`, or -1."""
    found = np.array(positions(candidates.image_ids, [image.id for image in dataset.images]), np.int64)
    if candidates.image_splits:
        found[np.array(candidates.image_splits) != dataset.split] = -1
    return found


def align(candidates: Candidates, dataset: Dataset) -> Detections:
    """The boxes of `dataset`'s images, indexing its images and classes; by image, then in stored order.

    Raises UserError if one of them has a class that the dataset lacks.
    """
    stored = candidates.detections
    images = torch.from_numpy(locate_images(candidates, dataset))[stored.images]
    rows = torch.nonzero(images >= 0)[:, 0]
    rows = rows[torch.argsort(images[rows], stable=True)]
    selected = stored[rows]

    by_name = bool(candidates.class_names)
    labels = candidates.class_names if by_name else candidates.category_ids
    known_labels = dataset.class_names if by_name else dataset.category_ids
    classes = torch.tensor(positions(labels, known_labels), dtype=torch.int64)
    if unknown := [repr(labels[i]) for i in selected.classes.unique().tolist() if classes[i] < 0]:
        known = [f"{i} ({name})" for i, name in zip(dataset.category_ids, dataset.class_names, strict=True)]
        raise UserError(
            f"The dataset has no class with the {'name' if by_name else 'id'} {', '.join(unknown[:10])}. "
            f"Its classes are {', '.join(known[:100])}. Give each detection one of these ids as its "
            "category_id, or one of these names as its category_name."
        )
    return selected.replace(images=images[rows], classes=classes[selected.classes])
