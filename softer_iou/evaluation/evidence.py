"""What the labels say about a results file: how well its best boxes fit them, read one way or another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from softer_iou.data import ImageRecord
from softer_iou.errors import UserError
from softer_iou.evaluation.coco import to_xywh
from softer_iou.evaluation.results import Results

_MOST_IMAGES = 1000
_MOST_BOXES = 50  # of one image
# A fit is clearly the better one if it is good and far ahead, or else ahead by this many standard errors.
_GOOD_IOU, _FAR_AHEAD, _STANDARD_ERRORS, _FEWEST_IMAGES = 0.7, 0.25, 4.0, 8
_FAIR_IOU, _AHEAD = 0.5, 0.1  # what another form of the boxes must also reach to be named
_APART_IOU, _HIT_IOU, _FEWEST_OBJECTS = 0.3, 0.6, 8
_LARGEST_FRACTION = 2.0
_MOST_OUTSIDE, _FEWEST_OUTSIDE = 0.2, 3  # the share and the number of boxes with their centre off the image

Reading = Callable[[np.ndarray], np.ndarray]


def _from_centres(boxes: np.ndarray) -> np.ndarray:
    return boxes - np.tile(boxes[:, 2:] - boxes[:, :2], 2) / 2


def _from_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


_CORNERS, _CENTRES = "corners, [x1, y1, x2, y2]", "centres, [centre x, centre y, width, height]"
_XYWH = "[x, y, width, height]"
# By how a file should give its boxes: that form, and what the boxes as read are if it has another.
_FORMS: dict[str, tuple[str, dict[str, Reading]]] = {
    "xywh": (_XYWH, {_CORNERS: to_xywh, _CENTRES: _from_centres}),
    "corners": (_CORNERS, {_XYWH: _from_xywh, _CENTRES: lambda boxes: _from_centres(_from_xywh(boxes))}),
    "fractions": (_CENTRES, {_XYWH: lambda boxes: 2 * boxes - _from_centres(boxes)}),
}


@dataclass
class Sample:
    """The best boxes of one image, as many as it has objects, in pixels."""

    image: ImageRecord
    boxes: np.ndarray
    labels: np.ndarray  # indices of the results' own classes

    def overlaps(self, reading: Reading | None = None) -> np.ndarray:
        """(boxes, objects) IoU, whatever the classes."""
        a, b = (reading(self.boxes) if reading else self.boxes)[:, None], self.image.boxes[None]
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        shared = sides.clip(min=0).prod(axis=2)
        areas = [(each[..., 2:] - each[..., :2]).clip(min=0).prod(axis=2) for each in (a, b)]
        return shared / np.maximum(areas[0] + areas[1] - shared, np.finfo(float).tiny)

    def fit(self, reading: Reading | None = None) -> float:
        """The mean IoU of the boxes with their nearest objects."""
        return float(self.overlaps(reading).max(axis=1, initial=0).mean())


def spread(indices: list[int]) -> list[int]:
    """Evenly spaced ones of `indices`, few enough to judge quickly."""
    return indices[:: len(indices) // _MOST_IMAGES + 1]


def take_samples(results: Results, images: Mapping[int, ImageRecord]) -> dict[int, Sample]:
    """A sample for each of the results' images that `images` gives a record and that has boxes."""
    stored, samples = results.candidates.detections, {}
    boxes, scores, labels = stored.boxes.numpy(), stored.scores.numpy(), stored.classes.numpy()
    for index, image in images.items():
        if len(rows := results.rows_of(index)):
            count = min(max(len(image.boxes), 1), _MOST_BOXES)
            rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]
            scale = (image.width, image.height) * 2 if results.stored_as == "fractions" else 1
            samples[index] = Sample(image, boxes[rows].astype(float) * scale, labels[rows])
    return samples


def is_clearly_better(fits: np.ndarray, others: np.ndarray) -> bool:
    """Whether one reading's `Sample.fit` on each image beats another's by more than chance would."""
    either = (fits > 0) | (others > 0)
    if not either.any():
        return False
    leads = (fits - others)[either]
    if fits[either].mean() >= _GOOD_IOU and leads.mean() >= _FAR_AHEAD:
        return True
    return len(leads) >= _FEWEST_IMAGES and leads.mean() > _STANDARD_ERRORS * leads.std() / len(leads) ** 0.5


def fits_both(results: Results, first: Mapping[int, ImageRecord], second: Mapping[int, ImageRecord]) -> bool:
    """Whether each image's boxes find the objects of two pictures, as when two splits' results are joined.

    Objects that lie at the same place in both pictures say nothing, and are not counted.
    """
    pairs = {index: (first[index], second[index]) for index in first.keys() & second.keys()}
    joined = {index: replace(a, boxes=np.concatenate([a.boxes, b.boxes])) for index, (a, b) in pairs.items()}
    found: tuple[list[bool], list[bool]] = ([], [])
    for index, sample in take_samples(results, joined).items():
        for hits, (own, other) in zip(found, (pairs[index], pairs[index][::-1]), strict=True):
            apart = (
                replace(sample, image=own, boxes=other.boxes).overlaps().max(axis=0, initial=0) < _APART_IOU
            )
            hits += (replace(sample, image=own).overlaps().max(axis=0)[apart] >= _HIT_IOU).tolist()
    return all(len(hits) >= _FEWEST_OBJECTS and np.mean(hits) > 0.5 for hits in found)


def check_units(results: Results) -> None:
    """Refuse boxes that should be pixels and are fractions, which takes no labels to see."""
    boxes = results.candidates.detections.boxes
    if results.stored_as != "fractions" and len(boxes) and 0 < boxes.max() <= _LARGEST_FRACTION:
        raise UserError(
            f"The boxes of {results.path} are fractions of the image: all lie within {_LARGEST_FRACTION:g} "
            "pixels of its corner. Multiply them by each image's width and height."
        )


def check_form(results: Results, samples: list[Sample]) -> None:
    """Refuse boxes that are plainly in another form than the file's, or in another image's pixels."""
    if not samples:
        return
    expected, others = _FORMS[results.stored_as]
    labelled = [sample for sample in samples if len(sample.image.boxes)]
    as_read = np.array([sample.fit() for sample in labelled])
    plain = {}
    for form, reading in others.items():
        fits = np.array([sample.fit(reading) for sample in labelled])
        if is_clearly_better(fits, as_read) and fits.mean() >= max(_FAIR_IOU, as_read.mean() + _AHEAD):
            plain[form] = fits.mean()

    boxes = np.concatenate([sample.boxes for sample in samples])
    sizes = np.array([(s.image.width, s.image.height) for s in samples for _ in s.boxes])
    if results.stored_as == "xywh":
        # Read as sizes, far corners always exceed the near ones, and push many boxes out of the image.
        far = to_xywh(boxes)[:, 2:]
        in_order = ((far >= boxes[:, :2]) & (far <= 1.05 * sizes)).all()
        if in_order and (boxes[:, 2:] > 1.25 * sizes).any(axis=1).mean() > _MOST_OUTSIDE:
            plain.setdefault(_CORNERS, 0.0)
    if plain:
        raise UserError(
            f"The boxes of {results.path} are plainly {max(plain, key=plain.__getitem__)}. "
            f"Such a file must give them as {expected}: convert them."
        )
    outside = ((boxes[:, :2] + boxes[:, 2:]) / 2 > sizes).any(axis=1)
    if outside.sum() >= _FEWEST_OUTSIDE and outside.mean() > _MOST_OUTSIDE:
        raise UserError(
            f"{outside.mean():.0%} of the best boxes of {results.path} lie outside their image. They must be "
            f"{expected} in the original image's pixels, not in those of a resized one."
        )
