"""A chosen pipeline with its threshold and calibration, and what it gives on images that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.truth import Truth
from softer_iou.evaluation.uncertainty import MIN_BOXES, EdgeErrors
from softer_iou.postprocess import Detections, Pipeline


@dataclass(frozen=True)
class Choice:
    """A pipeline with what was fitted for it on the tuning images."""

    uncalibrated: Pipeline
    pipeline: Pipeline
    score_threshold: float

    @classmethod
    def fit(cls, pipeline: Pipeline, split: LabelledCandidates, chosen: np.ndarray | None = None) -> "Choice":
        """Find the threshold with the best F1 and, given enough boxes with σ, calibrate those it outputs.

        The calibration is the last stage, so it changes no vote, box or score.

        Args:
            chosen: a mask of the images to fit on; all by default.
        """
        chosen = np.ones(len(split), bool) if chosen is None else chosen
        final = split.run(pipeline)
        final = final[torch.from_numpy(chosen)[final.images]]
        matches = Matches.of(final, split.truth, "AP50")
        matches = replace(matches, wanted=matches.wanted & chosen[split.truth.images])
        edges, calibrated = EdgeErrors.of(final, matches), pipeline
        if len(edges) >= MIN_BOXES:
            scale, power = edges.fit()
            calibrated = pipeline | f"calibrate(scale={scale:.4g}, power={power:.3g})"
        return cls(pipeline, calibrated, matches.best_threshold())

    def as_strict_as(
        self, baseline: Pipeline, threshold: float, split: LabelledCandidates, chosen: np.ndarray
    ) -> "Choice":
        """This choice, with a threshold that keeps as many boxes of the `chosen` images as theirs."""
        theirs, own = (
            final.scores[chosen[final.images.numpy()]] for final in map(split.run, (baseline, self.pipeline))
        )
        count = int((theirs >= threshold).sum())
        if count != int((own >= threshold).sum()) and 0 < count < len(own):
            threshold = float(own.sort(descending=True).values[count - 1 : count + 1].mean())
        return replace(self, score_threshold=threshold)


@dataclass(frozen=True)
class Outcome:
    """The final detections of the reporting images.

    Attributes:
        raw_std: `final` before σ was calibrated.
        comparable: `final` with scores that rank alike in all images, as AP needs.
        image_thresholds: each image's score threshold.
    """

    final: Detections
    raw_std: Detections
    comparable: Detections
    image_thresholds: np.ndarray
    truth: Truth

    @classmethod
    def of(cls, choices: Sequence[Choice], split: LabelledCandidates) -> "Outcome":
        """The outcome of one choice, or of one for each fold of `split`, made without that fold."""
        folds = split.folds if len(choices) > 1 else np.zeros(len(split), np.int64)
        differ = len({choice.uncalibrated for choice in choices}) > 1
        parts = []
        for fold, choice in enumerate(choices):
            final, raw_std = split.run(choice.pipeline), split.run(choice.uncalibrated)
            own = torch.from_numpy(folds == fold)[final.images]
            parts.append([each[own] for each in (final, raw_std, _by_rank(final) if differ else final)])
        final, raw_std, comparable = map(_join, zip(*parts, strict=True))
        thresholds = np.array([choice.score_threshold for choice in choices])[folds]
        return cls(final, raw_std, comparable, thresholds, split.truth)

    @cached_property
    def matches(self) -> Matches:
        return Matches.of(self.final, self.truth)

    @property
    def thresholds(self) -> np.ndarray:
        """The score threshold of each row of `matches.ranked`."""
        return self.image_thresholds[self.matches.ranked.images]


def _by_rank(final: Detections) -> Detections:
    """Scores that fall with a box's rank in its class, which means the same under every pipeline."""
    scores, ranks = final.scores.numpy(), np.empty(len(final))
    for index in final.classes.unique():
        rows = np.flatnonzero(final.classes == index)
        ranks[rows] = np.searchsorted(np.sort(-scores[rows]), -scores[rows])
    return final.replace(scores=1 / (1 + ranks))


def _join(parts: Sequence[Detections]) -> Detections:
    """All rows, with the fields that every part has."""
    shared = frozenset.intersection(*(part.fields for part in parts))
    return Detections.cat([part.replace(**dict.fromkeys(part.fields - shared)) for part in parts])
