"""COCO's matching, kept per detection, so that AP can be recomputed under any weighting of the images."""

from dataclasses import dataclass

import numpy as np

from softer_iou.evaluation.protocol import AREA_RANGES, IOU_THRESHOLDS, METRICS, RECALLS
from softer_iou.evaluation.truth import Ranked, Truth, overlap
from softer_iou.ops.kernels.jit import inline, kernel
from softer_iou.postprocess import Detections

FALSE, IGNORED = -1, -2


@kernel
def _match(
    boxes: np.ndarray,
    spans: np.ndarray,
    dropped: np.ndarray,
    outside: np.ndarray,
    gt_boxes: np.ndarray,
    gt_regions: np.ndarray,
    gt_ignored: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    objects = np.full((len(thresholds), len(boxes)), IGNORED, np.int32)
    taken = np.zeros((len(thresholds), len(gt_boxes)), np.bool_)
    near, ious = np.empty(len(gt_boxes), np.int64), np.empty(len(gt_boxes))
    for i in np.flatnonzero(~dropped):
        count = 0
        for row in range(spans[i, 0], spans[i, 1]):
            iou = overlap(boxes[i], gt_boxes[row], gt_regions[row])
            if iou >= thresholds[0]:
                near[count], ious[count] = row, iou
                count += 1
        for t in range(len(thresholds)):
            best, best_key = -1, (False, 0.0)
            for j in range(count):
                row = near[j]
                key = (not gt_ignored[row], ious[j])  # an object that counts comes before any that does not
                if ious[j] >= thresholds[t] and (gt_regions[row] or not taken[t, row]) and key >= best_key:
                    best, best_key = row, key
            if best >= 0:
                taken[t, best] = True
                if not gt_ignored[best]:
                    objects[t, i] = best
            elif not outside[i]:
                objects[t, i] = FALSE
    return objects


@kernel
def _class_ap(
    objects: np.ndarray, images: np.ndarray, gt_images: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """One class's AP for each column of (images, draws) `weights`. The inner loops, over draws, vectorise."""
    shape, draws = (len(objects), weights.shape[1]), weights.shape[1]
    positives, seen, areas = np.zeros(draws, np.int32), np.zeros(draws, np.int32), np.zeros(draws)
    hits, ignored, envelope = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape)
    reached = np.empty(shape)
    for image in gt_images:
        _add(positives, weights[image], 1)
    for row in range(len(images)):
        _add(seen, weights[images[row]], 1)
        for t in range(len(objects)):
            if objects[t, row] != FALSE:
                _add(ignored[t] if objects[t, row] == IGNORED else hits[t], weights[images[row]], 1)
    for t, draw in np.ndindex(shape):
        reached[t, draw] = _recalls_reached(hits[t, draw], positives[draw])
    # From the worst detection up, each hit takes the best precision so far for the recalls that it adds.
    for row in range(len(images) - 1, -1, -1):
        weight = weights[images[row]]
        for t in range(len(objects)):
            if objects[t, row] == IGNORED:
                _add(ignored[t], weight, -1)
            elif objects[t, row] != FALSE:
                _take_back_hit(weight, positives, seen, ignored[t], hits[t], envelope[t], reached[t], areas)
        _add(seen, weight, -1)
    areas += envelope.sum(0)  # at a recall of 0
    return np.where(positives > 0, 100 * areas / (len(RECALLS) * len(objects)), np.nan)


@inline
def _add(totals: np.ndarray, weight: np.ndarray, sign: int) -> None:
    for draw in range(len(totals)):
        totals[draw] += sign * np.int32(weight[draw])


@inline
def _recalls_reached(hits: int, positives: int) -> float:
    """How many of `RECALLS`, after the first, are at most this recall. It rounds as they do."""
    recall = hits / max(positives, 1)
    nearest = np.floor(recall * 100 + 0.5)
    return nearest - (nearest * 0.01 > recall)


@inline
def _take_back_hit(
    weight: np.ndarray, positives: np.ndarray, seen: np.ndarray, ignored: np.ndarray, hits: np.ndarray,
    envelope: np.ndarray, reached: np.ndarray, areas: np.ndarray,
) -> None:  # fmt: skip
    for draw in range(len(weight)):
        envelope[draw] = max(envelope[draw], hits[draw] / max(seen[draw] - ignored[draw], 1))
    for draw in range(len(weight)):
        hits[draw] -= weight[draw]
    for draw in range(len(weight)):
        before = _recalls_reached(hits[draw], positives[draw])
        areas[draw] += envelope[draw] * (reached[draw] - before)
        reached[draw] = before


@dataclass(frozen=True)
class Matches:
    """Which object each detection found, at each IoU threshold of one metric."""

    truth: Truth
    ranked: Ranked
    objects: np.ndarray  # (thresholds, detections): a row of `truth`, FALSE or IGNORED
    wanted: np.ndarray  # the rows of `truth` that count

    @classmethod
    def of(cls, detections: Detections, truth: Truth, metric: str = "AP") -> "Matches":
        """Match as the COCO metric of that name does."""
        ious, area = METRICS[metric]
        low, high = AREA_RANGES[area]
        ranked = truth.rank(detections)
        areas = (ranked.boxes[:, 2:] - ranked.boxes[:, :2]).prod(axis=1)
        ignored = truth.ignored | (truth.areas < low) | (truth.areas > high)
        groups = ranked.images * truth.num_classes + ranked.classes
        dropped = np.zeros(len(groups), bool)
        if np.bincount(ranked.images, minlength=1).max() > truth.cap:
            order = np.argsort(groups, kind="stable")
            dropped[order[truth.cap :]] = groups[order[truth.cap :]] == groups[order[: -truth.cap]]
        outside = (areas < low) | (areas > high)
        objects = _match(
            ranked.boxes,
            ranked.spans,
            dropped,
            outside,
            truth.boxes,
            truth.ignored,
            ignored,
            IOU_THRESHOLDS[ious],
        )
        return cls(truth, ranked, objects, ~ignored)

    def ap(self, weights: np.ndarray) -> np.ndarray:
        """The metric, from 0 to 100, for each row of `weights`: how many times each image counts.

        NaN for a row whose images hold no object.
        """
        total, classes = np.zeros(len(weights)), np.zeros(len(weights))
        by_image = np.ascontiguousarray(weights.T)
        starts = np.searchsorted(self.ranked.classes, np.arange(self.truth.num_classes + 1))
        gt_classes, gt_images = self.truth.classes[self.wanted], self.truth.images[self.wanted]
        for index in np.unique(gt_classes):
            rows = slice(starts[index], starts[index + 1])
            objects = np.ascontiguousarray(self.objects[:, rows])
            ap = _class_ap(objects, self.ranked.images[rows], gt_images[gt_classes == index], by_image)
            total += np.nan_to_num(ap)
            classes += ~np.isnan(ap)
        return np.divide(total, classes, out=np.full_like(total, np.nan), where=classes > 0)

    def precision(self, classes: np.ndarray) -> np.ndarray:
        """Interpolated precision by (IoU threshold, recall, one of `classes`); -1 without labels."""
        result = np.full((len(self.objects), len(RECALLS), len(classes)), -1.0)
        positives = np.bincount(self.truth.classes[self.wanted], minlength=self.truth.num_classes)[classes]
        starts, stops = (np.searchsorted(self.ranked.classes, classes + end) for end in (0, 1))
        for column in np.flatnonzero(positives):
            for threshold, objects in enumerate(self.objects[:, starts[column] : stops[column]]):
                ranks = np.flatnonzero(objects[objects != IGNORED] >= 0) + 1
                hits = np.arange(1, len(ranks) + 1)
                envelope = np.maximum.accumulate(np.append(hits / ranks, 0.0)[::-1])[::-1]
                result[threshold, :, column] = envelope[np.searchsorted(hits / positives[column], RECALLS)]
        return result

    def best_threshold(self) -> float:
        """The score threshold with the best F1 at the first IoU threshold, over all classes together.

        It lies midway between two scores, so that `>` and `>=` agree and rounding does no harm.
        """
        counted = np.flatnonzero(self.objects[0] != IGNORED)
        order = counted[np.argsort(-self.ranked.scores[counted], kind="stable")]
        scores = np.append(self.ranked.scores[order], 0.0)
        f1 = np.cumsum(self.objects[0, order] >= 0) / (np.arange(1, len(order) + 1) + self.wanted.sum())
        cuts = np.flatnonzero(scores[:-1] > scores[1:])
        if not len(cuts):
            return 0.0
        cut = cuts[f1[cuts].argmax()]
        return float(scores[cut : cut + 2].mean())

    def at_threshold(self, threshold: float | np.ndarray, iou: int = 0) -> dict[str, float]:
        """Precision, recall and F1, from 0 to 100, above a score `threshold`. `iou` indexes `objects`."""
        kept = self.objects[iou, self.ranked.scores > threshold]
        hits, made, wanted = int((kept >= 0).sum()), int((kept != IGNORED).sum()), int(self.wanted.sum())
        return {
            "precision": 100 * hits / max(made, 1),
            "recall": 100 * hits / max(wanted, 1),
            "f1": 200 * hits / max(made + wanted, 1),
        }

    def net_hits(self, threshold: float | np.ndarray) -> np.ndarray:
        """For each image, hits minus false detections above `threshold`, averaged over IoU thresholds."""
        net = ((self.objects >= 0).astype(np.int8) - (self.objects == FALSE)).mean(axis=0)
        return np.bincount(self.ranked.images, net * (self.ranked.scores > threshold), self.truth.num_images)
