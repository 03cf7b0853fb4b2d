"""Finding the images and classes of stored boxes in a dataset."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates

logger = logging.getLogger(__name__)


def _as_number(label: str) -> str:
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", label)


def _positions(labels: Sequence[str], known: Sequence[object]) -> np.ndarray:
    """Where each label is in `known`, or -1. 7, 7.0 and "000007" are one id, unless `known` has two."""
    exact = {str(label): index for index, label in enumerate(known)}
    loose: dict[str, int] = {}
    for label, index in exact.items():
        loose[_as_number(label)] = -1 if _as_number(label) in loose else index
    return np.array([exact.get(label, loose.get(_as_number(label), -1)) for label in labels], dtype=np.int64)


def locate_images(candidates: Candidates, dataset: Dataset) -> np.ndarray:
    """The index in `dataset.images` of each of `candidates.image_ids`, or -1."""
    found = _positions(candidates.image_ids, [image.id for image in dataset.images])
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
    classes = torch.from_numpy(_positions(labels, dataset.class_names if by_name else dataset.category_ids))
    if unknown := [repr(labels[i]) for i in selected.classes.unique().tolist() if classes[i] < 0]:
        known = [f"{i} ({name})" for i, name in zip(dataset.category_ids, dataset.class_names, strict=True)]
        raise UserError(
            f"The dataset has no class with the {'name' if by_name else 'id'} {', '.join(unknown[:10])}. "
            f"Its classes are {', '.join(known[:100])}. Give each detection one of these ids as its "
            "category_id, or one of these names as its category_name."
        )
    aligned = selected.replace(images=images[rows], classes=classes[selected.classes])
    _warn_of_other_units(aligned, dataset)
    return aligned


def _warn_of_other_units(detections: Detections, dataset: Dataset) -> None:
    if not len(detections):
        return
    step = len(detections) // 10_000 + 1
    corners = detections.boxes[::step, 2:]
    sizes = torch.tensor([(image.width, image.height) for image in dataset.images])
    outside = (corners > 1.25 * sizes[detections.images[::step]]).any(dim=1).double().mean()
    if corners.max() <= 2:
        logger.warning("Every box is within 2 pixels of the origin. Boxes must be in pixels, not fractions.")
    elif outside > 0.1:
        logger.warning(
            "%.0f%% of the boxes reach far outside their image. Boxes must be in original-image pixels, "
            "and a results file's bbox is [x, y, width, height].",
            100 * outside,
        )
