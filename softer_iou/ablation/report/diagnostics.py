"""Why the tuned pipeline differs from the baseline: both, side by side, on the reporting images."""

from dataclasses import replace
from typing import Any

import numpy as np

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.report.findings import Findings
from softer_iou.ablation.search.choice import Outcome
from softer_iou.ablation.search.methods import capped
from softer_iou.ablation.study import Study
from softer_iou.evaluation.coco import CocoEvaluator, summarize
from softer_iou.evaluation.uncertainty import LEVEL, EdgeErrors

_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def against_true_iou(split: LabelledCandidates, suppress: str = "nms") -> dict[str, np.ndarray]:
    """Pairs of (true IoU, class score) and of (true IoU, predicted IoU), for kept boxes above IoU 0.5."""
    final, truth = split.run(capped(suppress, split.truth.cap)), split.truth
    ranked = truth.rank(final)
    objects, ious = truth.nearest(ranked)
    close = (ious > 0.5) & ~truth.ignored[objects]
    columns = {"class score": final.class_scores, "predicted IoU": final.pred_iou}
    pairs = {
        name: np.stack([ious[close], column.numpy()[ranked.rows[close]]])
        for name, column in columns.items()
        if column is not None
    }
    return {name: pair[:, np.isfinite(pair[1])] for name, pair in pairs.items()}


def diagnose(study: Study) -> Findings:
    """The study's findings, with coverage, correlations, error types and classes filled in."""
    split, truth = study.reporting, study.reporting.truth
    evaluator = CocoEvaluator(truth)
    finals = {"baseline": study.before.comparable, "tuned": study.after.comparable}
    labelled, counts = np.unique(truth.classes[~truth.ignored], return_counts=True)
    precision = {name: evaluator.precision(final, labelled) for name, final in finals.items()}
    classes = [
        {"name": split.dataset.class_names[index], "objects": int(counts[place])}
        | {name: _class_summary(table[:, :, place]) for name, table in precision.items()}
        for place, index in enumerate(labelled)
    ]
    return replace(
        study.findings,
        coverage=_coverage(study.after),
        correlations=_correlations(split),
        error_types={name: evaluator.error_types(final) for name, final in finals.items()},
        classes=classes,
        operating_points={
            "baseline": _operating_point(study.before, float(np.median(study.before.image_thresholds))),
            "tuned": _operating_point(study.after, study.findings.score_threshold),
        },
    )


def _operating_point(outcome: Outcome, threshold: float) -> dict[str, Any]:
    ious = {"0.5": 0, "0.75": 5}  # each with its place among COCO's thresholds
    figures = {name: outcome.matches.at_threshold(outcome.thresholds, place) for name, place in ious.items()}
    return {"threshold": threshold, **figures}


def _class_summary(precision: np.ndarray) -> dict[str, Any]:
    curves = {"precision_at_50": precision[0, :, 0], "precision_at_75": precision[5, :, 0]}
    return summarize(precision) | {name: curve.round(3).tolist() for name, curve in curves.items()}


def _correlations(split: LabelledCandidates) -> dict[str, float | None]:
    pairs = against_true_iou(split)
    if split.supports(capped("consensus | nms", 1)):
        pairs["predicted IoU after consensus"] = against_true_iou(split, "consensus | nms")["predicted IoU"]
    return {name: _pearson(pair) for name, pair in pairs.items()}


def _pearson(pairs: np.ndarray) -> float | None:
    return float(np.corrcoef(pairs)[0, 1]) if pairs.size and np.ptp(pairs, axis=1).all() else None


def _coverage(after: Outcome) -> dict[str, Any] | None:
    raw, calibrated = (EdgeErrors.of(final, after.matches) for final in (after.raw_std, after.final))
    confident = EdgeErrors.of(after.final, after.matches, after.thresholds)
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
