"""Ranking what may be wrong with a dataset's labels, given a model's opinion of them.

`labels` are all the dataset's objects, image by image, with the IoU branch's second regression.
`found` are the model's final detections. Both index the dataset's images and classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np
import torch

from softer_iou import ops
from softer_iou.data import Dataset, ImageRecord
from softer_iou.data.labels import Box
from softer_iou.evaluation.loose_labels import judge_looseness
from softer_iou.evaluation.truth import Truth
from softer_iou.ops.geometry import paired_iou
from softer_iou.postprocess import Detections

LEAST_DOUBT = 0.02  # less is not reported
_ON_OBJECT, _NEAR_OBJECT, _DUPLICATE = 0.5, 0.3, 0.85  # IoUs
_NEIGHBOURS = 50  # detections on either side in score, whose share of hits stands for a detection's own
_CAUTION = 4  # the power of that share: most detections without a label are the model's fault


@dataclass(frozen=True)
class Finding:
    """One doubt about one image.

    Attributes:
        label: the object's index in `record`; None if it is missing.
        doubt: from 0 to 1. For a loose box it is a probability.
        suggested, suggested_class: the box and the class index that the model would give, where they differ.
    """

    record: ImageRecord
    kind: Literal["loose", "missing", "wrong_class", "duplicate"]
    label: int | None
    doubt: float
    suggested: Box | None = None
    suggested_class: int | None = None

    @property
    def box(self) -> Box | None:
        return None if self.label is None else tuple(self.record.boxes[self.label].tolist())


def check_labels(dataset: Dataset, labels: Detections, found: Detections) -> list[Finding]:
    """Every finding, the most doubtful first. Crowd regions are not judged."""
    records = dataset.images
    places = [(record, index) for record in records for index in range(len(record.boxes))]
    is_crowd = torch.from_numpy(np.concatenate([record.crowd for record in records]))
    findings = [
        *_loose(places, labels, is_crowd),
        *_duplicates(places, labels, is_crowd),
        *_contradicted(places, dataset, found),
    ]
    return sorted((each for each in findings if each.doubt >= LEAST_DOUBT), key=lambda each: -each.doubt)


def _loose(
    places: list[tuple[ImageRecord, int]], labels: Detections, is_crowd: torch.Tensor
) -> Iterator[Finding]:
    std = cast(torch.Tensor, labels.next_std).masked_fill(is_crowd[:, None], torch.inf)
    doubts, boxes = judge_looseness(labels.boxes, cast(torch.Tensor, labels.next_boxes), std)
    for row in (doubts >= LEAST_DOUBT).nonzero()[:, 0].tolist():
        (record, index), is_moved = places[row], (boxes[row] != labels.boxes[row]).numpy()
        box = np.where(is_moved, boxes[row].double().numpy().round(2), record.boxes[index])
        if is_moved.any() and (box[2:] - box[:2] >= 2).all():
            yield Finding(record, "loose", index, float(doubts[row]), tuple(box.tolist()))


def _duplicates(
    places: list[tuple[ImageRecord, int]], labels: Detections, is_crowd: torch.Tensor
) -> Iterator[Finding]:
    """A label that nearly repeats an earlier one of its class. The doubt is the square of their IoU."""
    equal = torch.zeros(len(labels)).masked_fill(is_crowd, torch.nan)
    is_repeat = ~is_crowd
    is_repeat[ops.nms(labels.boxes, equal, _DUPLICATE, labels.classes, images=labels.images)] = False
    for row in is_repeat.nonzero()[:, 0].tolist():
        record, index = places[row]
        earlier = labels[row - index : row]
        ious = paired_iou(earlier.boxes, labels.boxes[row]) * (earlier.classes == labels.classes[row])
        yield Finding(record, "duplicate", index, float(ious.max()) ** 2)


def _contradicted(
    places: list[tuple[ImageRecord, int]], dataset: Dataset, found: Detections
) -> Iterator[Finding]:
    """Detections that no label of their class explains: on another class's label, or on none."""
    found = found[ops.nms(found.boxes, found.scores, _NEAR_OBJECT, found.classes, images=found.images)]
    found = found[found.scores.argsort(descending=True, stable=True)]
    own, own_iou = _nearest(dataset, found)
    classless = replace(dataset, images=[replace(each, classes=0 * each.classes) for each in dataset.images])
    nearest, nearest_iou = _nearest(classless, found.replace(classes=0 * found.classes))
    trust, scores = _share_of_hits(own_iou > _ON_OBJECT) ** _CAUTION, found.class_scores.numpy().clip(0, 1)
    support = np.zeros(len(places))  # for each label, the model's best score for it
    np.maximum.at(support, own[own_iou > _ON_OBJECT], scores[own_iou > _ON_OBJECT])
    named = set()
    for row in np.flatnonzero((own_iou <= _NEAR_OBJECT) & (trust >= LEAST_DOUBT)):
        doubt, index = float(trust[row] * scores[row]), int(found.classes[row])
        if nearest_iou[row] <= _NEAR_OBJECT:
            box = tuple(found.boxes[row].double().numpy().round(2).tolist())
            yield Finding(dataset.images[found.images[row]], "missing", None, doubt, box, index)
        elif nearest_iou[row] > _ON_OBJECT and nearest[row] not in named:
            named.add(nearest[row])
            record, label = places[nearest[row]]
            if not record.crowd[label]:
                yield Finding(
                    record, "wrong_class", label, doubt * float(1 - support[nearest[row]]), None, index
                )


def _nearest(dataset: Dataset, found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, the label of its class that it overlaps most, and that overlap."""
    truth = Truth(dataset)
    ranked = truth.rank(found)
    rows, ious = (values[ranked.rows.argsort()] for values in truth.nearest(ranked))
    return np.append(truth.order, -1)[rows], ious


def _share_of_hits(is_hit: np.ndarray) -> np.ndarray:
    """For detections that are best first, how often those of about the same score lie on a label."""
    totals, rows = np.append(0, is_hit.cumsum()), np.arange(len(is_hit))
    reach = min(_NEIGHBOURS, 2 + int(totals[-1]) // 8)
    starts, stops = (rows - reach).clip(0), (rows + reach + 1).clip(max=len(rows))
    return (totals[stops] - totals[starts]) / (stops - starts + 1)
