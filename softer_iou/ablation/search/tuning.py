"""Searching the recipes, and deciding whether the winner may replace what the user has.

The search changes one place of a recipe at a time. A change is taken only if it gains more than the standard
error of that gain, so a small split does not fit its own noise.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.search.recipe import GRIDS, Recipe, choices_for, starting_points
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import resample
from softer_iou.evaluation.matching import Matches
from softer_iou.postprocess import Pipeline

WHOLE = -1  # in the place of a fold to leave out: use every image

_DRAWS, _ROUNDS = 60, 3
# To replace the user's pipeline, a challenger must lose at most `_TOLERATED_LOSS` points even this many
# standard errors below its gain: more for the best of many than for one of the few starting points.
# benchmarks/selection.py measures the risk that this leaves.
_SEARCHED_ERRORS, _STARTING_ERRORS, _TOLERATED_LOSS = 2.5, 1.3, 0.5
# A bootstrap cannot see the classes and scenes that a small split lacks, so at this many images those margins
# are doubled.
_FEW_IMAGES = 30
_TOLERATED_AP50_LOSS = 0.25


class _Scores(NamedTuple):
    """A pipeline's figures. A row is for the images without one fold, and the last row is for all."""

    draws: np.ndarray  # the metric on those images, and then on each bootstrap sample of them
    ap50: np.ndarray


class Tuner:
    """Finds the best pipeline for `metric` on `split`. Without `budget_ms` the result is deterministic.

    Args:
        cap: the detections that a suppressor keeps in an image.
        correctors: files for the stage `correct`.
        cross_validate: also be ready to choose without each fold of the images.
        sources: how many detectors the boxes are from, if they are an ensemble's.

    Attributes:
        folds: those that can be left out.
    """

    def __init__(
        self,
        split: LabelledCandidates,
        metric: str,
        cap: int,
        budget_ms: float | None = None,
        correctors: Sequence[str] = (),
        cross_validate: bool = False,
        sources: int = 0,
    ) -> None:
        self._sources = sources
        self._split, self.metric, self._budget_ms, self._correctors = split, metric, budget_ms, correctors
        self.folds = range(split.folds.max() + 1 if cross_validate else 0)
        masks = [split.folds != fold for fold in self.folds] + [np.ones(len(split), bool)]
        self._weights = np.zeros((len(masks), 1 + _DRAWS, len(split)), np.uint8)
        for weights, mask in zip(self._weights, masks, strict=True):
            weights[:, mask] = resample(int(mask.sum()), _DRAWS)
        self._scores: dict[Pipeline, _Scores] = {}
        self._latency_ms = cache(split.latency_ms)
        self._pipeline = cache(lambda recipe: recipe.pipeline(cap))

    @property
    def trials(self) -> int:
        """How many pipelines have been scored."""
        return len(self._scores)

    def score(self, pipeline: Pipeline, without: int = WHOLE) -> float:
        """The metric on the tuning images outside the fold `without`."""
        return float(self._measure(pipeline).draws[without, 0])

    def holder(self, baseline: Pipeline, configured: Pipeline | None, without: int = WHOLE) -> Pipeline:
        """What stays unless it is beaten: `configured` where that leads, and otherwise `baseline`."""
        if np.isnan(self.score(baseline)):
            raise UserError(f"{self.metric} counts no object of the tuning images. Choose another --metric.")
        in_place = [baseline, *([configured] if configured else [])]
        allowed = list(filter(self._allowed, in_place)) or [self._pipeline(Recipe())]
        if not self._allowed(allowed[0]):
            raise UserError(
                f"Plain NMS takes {self._latency_ms(allowed[0]):.3g} ms per image here, over the budget "
                f"of {self._budget_ms:g} ms. Raise --budget-ms."
            )
        return max(allowed, key=lambda pipeline: self._merit(pipeline, allowed[0], without)[0])

    def search(
        self, holder: Pipeline, reference: Pipeline, contenders: Iterable[Pipeline], without: int = WHOLE
    ) -> Pipeline:
        """The best of the search and of `contenders`, if it clearly beats `holder`, and else `holder`.

        Args:
            reference: the pipeline whose AP50 should be kept.
        """

        def best(holder: Pipeline, challengers: Mapping[Pipeline, float]) -> Pipeline:
            """The challenger that leads `holder` by the most, beyond its number of standard errors."""
            winner, winning_lead = holder, 1e-9
            for challenger in filter(self._allowed, challengers):
                gains = self._merit(challenger, reference, without) - self._merit(holder, reference, without)
                error = np.nanstd(gains) if np.isfinite(gains[0]) else np.inf
                lead = gains[0] - max(error, challengers[challenger] * error - _TOLERATED_LOSS)
                if lead > winning_lead and self.score(challenger, without) > self.score(holder, without):
                    winner, winning_lead = challenger, lead
            return winner

        starts = starting_points(self._correctors, self._sources)
        starts = [each for each in starts if self._allowed(self._pipeline(each))] or [Recipe()]
        recipe = max(starts, key=lambda each: self._merit(self._pipeline(each), reference, without)[0])
        for _ in range(_ROUNDS):
            for slot, choices in choices_for(self._sources).items():
                options = [*(recipe.swap(slot, choice) for choice in choices), recipe]
                recipes = {self._pipeline(option): option for option in options}
                recipe = recipes[best(self._pipeline(recipe), dict.fromkeys(recipes, 1.0))]
        caution = 1 + _FEW_IMAGES / len(self._split)
        margins = dict.fromkeys([self._pipeline(recipe), *contenders], _SEARCHED_ERRORS * caution)
        return best(holder, margins | dict.fromkeys(map(self._pipeline, starts), _STARTING_ERRORS * caution))

    def sweeps(self) -> dict[str, list[tuple[float, float]]]:
        """The metric against each main parameter, with everything else as in plain NMS."""
        curves = {}
        for grid in GRIDS:
            pipelines = [self._pipeline(Recipe().swap(grid.slot, stage)) for stage in grid.stages]
            if grid.title and all(map(self._split.supports, pipelines)):
                curves[grid.title] = list(zip(grid.values, map(self.score, pipelines), strict=True))
        return curves

    def _measure(self, pipeline: Pipeline) -> _Scores:
        if pipeline not in self._scores:
            matches = Matches.of(self._split.run(pipeline), self._split.truth, self.metric)
            draws = matches.ap(self._weights.reshape(-1, len(self._split))).reshape(len(self._weights), -1)
            at_50 = replace(matches, objects=matches.objects[:1]).ap(self._weights[:, 0].copy())
            self._scores[pipeline] = _Scores(draws, at_50)
        return self._scores[pipeline]

    def _merit(self, pipeline: Pipeline, reference: Pipeline, without: int) -> np.ndarray:
        """The draws of the metric. In tuning for AP, what is lost at IoU 0.5 counts against them again."""
        scores = self._measure(pipeline)
        lost = self._measure(reference).ap50[without] - scores.ap50[without] - _TOLERATED_AP50_LOSS
        return scores.draws[without] - (max(lost, 0) if self.metric == "AP" else 0)

    def _allowed(self, pipeline: Pipeline) -> bool:
        return self._split.supports(pipeline) and (
            self._budget_ms is None or self._latency_ms(pipeline) <= self._budget_ms
        )
