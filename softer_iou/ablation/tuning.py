"""Searching the stages and their parameters, on the tuning images alone.

A coordinate search over fixed grids, starting from NMS. A change is taken only if it gains more than the
standard error of that gain, so a small split ends near NMS and does not fit its own noise.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from softer_iou.ablation.bench import Bench
from softer_iou.ablation.methods import capped
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import resample
from softer_iou.evaluation.matching import Matches
from softer_iou.postprocess import Pipeline

_DRAWS = 100
_ROUNDS = 3
# Standard errors by which one step must gain, and by which the winner must, being the best of many.
_STEP_MARGIN, _FINAL_MARGIN = 1.0, 2.5


@dataclass(frozen=True)
class Recipe:
    """A point of the search: at most one stage of each kind, in this order."""

    reclassify: str = ""
    regress: str = ""
    rescore: str = ""
    suppress: str = "nms(iou_threshold=0.5)"
    vote: str = ""
    agnostic: bool = False

    def swap(self, slot: str, choice: Any) -> "Recipe":
        return replace(self, **{slot: choice})

    def __str__(self) -> str:
        suppress = self.suppress.replace(")", ", agnostic=True)") if self.agnostic else self.suppress
        return " | ".join(filter(None, (self.reclassify, self.regress, self.rescore, suppress, self.vote)))


@dataclass(frozen=True)
class Grid:
    """Values for one parameter of one stage. Those with a title are charted in the report."""

    slot: str
    stage: str
    values: Sequence[float]
    title: str = ""


_VOTE_WIDTHS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
GRIDS = (
    Grid("suppress", "nms(iou_threshold={})", (0.3, 0.4, 0.5, 0.6, 0.7), "NMS: iou_threshold"),
    Grid("suppress", "soft_nms(sigma={})", (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0), "Gaussian Soft-NMS: sigma"),
    Grid(
        "suppress",
        "soft_nms(method='linear', iou_threshold={})",
        (0.1, 0.3, 0.5, 0.6),
        "Linear Soft-NMS: iou_threshold",
    ),
    Grid("suppress", "soft_nms(method='gompertz', c={})", (3, 4, 6)),
    Grid("suppress", "nms(iou_threshold={}, overlap='diou')", (0.4, 0.5, 0.6)),
    Grid("suppress", "matrix_nms(sigma={})", (0.2, 0.5)),
    Grid("suppress", "softer_nms(vote_threshold={})", (0.7, 0.8)),
    Grid("suppress", "iou_guided_nms(iou_threshold={})", (0.4, 0.5, 0.6)),
    Grid("reclassify", "reclassify(weight={})", (0.15, 0.3, 0.5, 0.7), "Second class score: weight"),
    Grid("rescore", "rescore(iou_power={})", (0.5, 1, 2, 3, 4, 6), "Rescoring: iou_power"),
    Grid("vote", "score_vote(sigma_t={})", _VOTE_WIDTHS, "Score voting: sigma_t"),
    Grid("vote", "variance_vote(sigma_t={})", _VOTE_WIDTHS, "Variance voting: sigma_t"),
    Grid("vote", "variance_vote(sigma_t={}, score_power=1)", _VOTE_WIDTHS[1:]),
)


def _choices(slot: str) -> list[str]:
    return [grid.stage.format(value) for grid in GRIDS if grid.slot == slot for value in grid.values]


_SLOTS: dict[str, Sequence[Any]] = {
    "regress": ["", "regress"],
    "rescore": ["", *_choices("rescore")],
    "reclassify": ["", *_choices("reclassify")],
    "suppress": _choices("suppress"),
    "vote": ["", *_choices("vote")],
    "agnostic": [False, True],
}


class Tuner:
    """Finds the best pipeline for `metric` on `bench`. Without `budget_ms` the result is deterministic."""

    def __init__(self, bench: Bench, metric: str, cap: int, budget_ms: float | None = None) -> None:
        self._bench, self._metric, self._cap, self._budget_ms = bench, metric, cap, budget_ms
        self._weights = resample(len(bench.dataset.images), _DRAWS)
        self._scores: dict[Pipeline, np.ndarray] = {}
        self._latency_ms = cache(bench.latency_ms)

    @property
    def trials(self) -> int:
        """How many pipelines have been scored."""
        return len(self._scores)

    def score(self, pipeline: Pipeline) -> np.ndarray:
        """The metric on the tuning images, followed by its value on each bootstrap sample of them."""
        if pipeline not in self._scores:
            matches = Matches.of(self._bench.run(pipeline), self._bench.truth, self._metric)
            self._scores[pipeline] = matches.ap(self._weights)
        return self._scores[pipeline]

    def search(self, contenders: Collection[Pipeline] = (), configured: Pipeline | None = None) -> Pipeline:
        """The winner of the search and of `contenders`, if it clearly beats `configured` and NMS."""
        recipe = Recipe()
        baseline = self._pipeline(recipe)
        if np.isnan(self.score(baseline)[0]):
            raise UserError(f"{self._metric} counts no object of the tuning images. Choose another --metric.")
        if not self._allowed(baseline):
            raise UserError(
                f"Plain NMS takes {self._latency_ms(baseline):.3g} ms per image here, over the budget "
                f"of {self._budget_ms:g} ms. Raise --budget-ms."
            )
        for _ in range(_ROUNDS):
            for slot, choices in _SLOTS.items():
                options = [recipe.swap(slot, choice) for choice in choices]
                recipes = {self._pipeline(option): option for option in options}
                recipe = recipes[self._best(self._pipeline(recipe), recipes, _STEP_MARGIN)]
        winner = self._best(self._pipeline(recipe), contenders, _STEP_MARGIN)
        for holder in filter(self._allowed, [configured or baseline, baseline]):
            if self._best(holder, [winner], _FINAL_MARGIN) != winner:
                winner = self._best(holder, contenders, _FINAL_MARGIN)  # a smaller gain may be a surer one
        return winner

    def sweeps(self) -> dict[str, list[tuple[float, float]]]:
        """The metric against each main parameter, with everything else as in plain NMS."""
        curves = {}
        for grid in GRIDS:
            recipes = [Recipe().swap(grid.slot, grid.stage.format(value)) for value in grid.values]
            pipelines = dict(zip(grid.values, map(self._pipeline, recipes), strict=True))
            if grid.title and all(map(self._bench.supports, pipelines.values())):
                curves[grid.title] = [(value, float(self.score(p)[0])) for value, p in pipelines.items()]
        return curves

    def _pipeline(self, recipe: Recipe) -> Pipeline:
        return capped(str(recipe), self._cap)

    def _allowed(self, pipeline: Pipeline) -> bool:
        return self._bench.supports(pipeline) and (
            self._budget_ms is None or self._latency_ms(pipeline) <= self._budget_ms
        )

    def _best(self, holder: Pipeline, challengers: Iterable[Pipeline], margin: float) -> Pipeline:
        """The challenger whose gain less `margin` standard errors is greatest and positive, or `holder`."""
        best, best_gain = holder, 1e-9
        for challenger in filter(self._allowed, challengers):
            gains = self.score(challenger) - self.score(holder)
            gain = gains[0] - margin * np.nanstd(gains)
            if gain > best_gain:
                best, best_gain = challenger, gain
        return best
