"""Why the tuned pipeline differs from NMS: both, side by side, on the reporting images."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from softer_iou.ablation.bench import Bench
from softer_iou.ablation.findings import Findings
from softer_iou.ablation.study import Choice, Study
from softer_iou.evaluation.coco import CocoEvaluator, summarize
from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.uncertainty import LEVEL, EdgeErrors
from softer_iou.postprocess import Detections, Pipeline

_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Side:
    """One pipeline's output, matched to the labels."""

    final: Detections
    matches: Matches
    score_threshold: float

    @classmethod
    def of(cls, choice: Choice, bench: Bench) -> "Side":
        final = bench.run(choice.pipeline)
        return cls(final, Matches.of(final, bench.truth), choice.score_threshold)

    def against_true_iou(self) -> dict[str, np.ndarray]:
        """Pairs of (true IoU, class score) and of (true IoU, predicted IoU), for boxes above IoU 0.5."""
        truth, ranked = self.matches.truth, self.matches.ranked
        objects, ious = truth.nearest(ranked)
        close = (ious > 0.5) & ~truth.ignored[objects]
        columns = {"class score": self.final.class_scores, "predicted IoU": self.final.pred_iou}
        pairs = {
            name: np.stack([ious[close], column.numpy()[ranked.rows[close]]])
            for name, column in columns.items()
            if column is not None
        }
        return {name: pair[:, np.isfinite(pair[1])] for name, pair in pairs.items()}


def diagnose(study: Study, bench: Bench, before: Side, after: Side) -> Findings:
    """The study's findings, with coverage, correlations, error types and classes filled in."""
    evaluator = CocoEvaluator(bench.truth)
    sides = {"nms": before, "tuned": after}
    precision = {name: evaluator.precision(side.final) for name, side in sides.items()}
    counts = np.bincount(bench.truth.classes[~bench.truth.ignored], minlength=bench.truth.num_classes)
    classes = [
        {"name": bench.dataset.class_names[index], "objects": int(counts[index])}
        | {name: _class_summary(table[:, :, index]) for name, table in precision.items()}
        for index in np.flatnonzero(counts)
    ]
    return replace(
        study.findings,
        coverage=_coverage(bench.run(study.tuned.uncalibrated), after),
        correlations=_correlations(study.baseline, bench, before),
        error_types={name: evaluator.error_types(side.final) for name, side in sides.items()},
        classes=classes,
    )


def _class_summary(precision: np.ndarray) -> dict[str, Any]:
    curves = {"precision_at_50": precision[0, :, 0], "precision_at_75": precision[5, :, 0]}
    return summarize(precision) | {name: curve.round(3).tolist() for name, curve in curves.items()}


def _correlations(baseline: Choice, bench: Bench, side: Side) -> dict[str, float | None]:
    pairs = side.against_true_iou()
    if bench.supports(pipeline := Pipeline(f"consensus | {baseline.pipeline}")):
        blended = Side.of(replace(baseline, pipeline=pipeline), bench)
        pairs["predicted IoU after consensus"] = blended.against_true_iou()["predicted IoU"]
    return {name: _pearson(pair) for name, pair in pairs.items()}


def _pearson(pairs: np.ndarray) -> float | None:
    return float(np.corrcoef(pairs)[0, 1]) if pairs.size and np.ptp(pairs, axis=1).all() else None


def _coverage(uncalibrated: Detections, after: Side) -> dict[str, Any] | None:
    raw, calibrated = (EdgeErrors.of(final, after.matches) for final in (uncalibrated, after.final))
    confident = EdgeErrors.of(after.final, after.matches, after.score_threshold)
    if not len(raw) or not len(calibrated):
        return None
    return {
        "boxes": len(calibrated),
        "raw": raw.coverage(LEVEL),
        "calibrated": calibrated.coverage(LEVEL),
        "calibrated_above_threshold": confident.coverage(LEVEL) if len(confident) else None,
        "curves": {
            "nominal": [round(100 * level) for level in _LEVELS],
            "raw": [raw.coverage(level) for level in _LEVELS],
            "calibrated": [calibrated.coverage(level) for level in _LEVELS],
        },
    }
