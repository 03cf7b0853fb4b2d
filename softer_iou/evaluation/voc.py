"""The PASCAL VOC devkit's average precision, from unrounded scores and boxes."""

import numpy as np

from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections

VOC_METRICS = ("VOC_AP_11point", "VOC_AP_area")


def voc_ap(detections: Detections, truth: Truth) -> np.ndarray:
    """AP of each class, as (11-point, area) from 0 to 1; -1 for a class without labels.

    A detection belongs to the object that it overlaps most, if their IoU is at least 0.5. An object's
    best-scored detection is a hit, its others are false, and those of a `difficult` object count neither way.
    The IoU of our continuous boxes is the devkit's IoU of inclusive pixels.
    """
    ranked = truth.rank(detections)
    objects, ious = truth.nearest(ranked)
    close = np.flatnonzero(ious >= 0.5)
    hits, counted = np.zeros(len(ious), bool), np.ones(len(ious), bool)
    hits[close[np.unique(objects[close], return_index=True)[1]]] = True
    counted[close] = ~truth.ignored[objects[close]]

    positives = np.bincount(truth.classes[~truth.ignored], minlength=truth.num_classes)
    hits, starts = hits[counted], np.searchsorted(ranked.classes[counted], np.arange(truth.num_classes + 1))
    result = np.full((truth.num_classes, 2), -1.0)
    for index in np.flatnonzero(positives):
        ranks = np.flatnonzero(hits[starts[index] : starts[index + 1]]) + 1
        found = np.arange(1, len(ranks) + 1)
        envelope = np.maximum.accumulate(np.append(found / ranks, 0.0)[::-1])[::-1]
        # In whole numbers, so that a recall of 3/10 reaches the point 0.3.
        points = np.searchsorted(10 * found, np.arange(11) * positives[index])
        result[index] = envelope[points].mean(), envelope.sum() / positives[index]
    return result
