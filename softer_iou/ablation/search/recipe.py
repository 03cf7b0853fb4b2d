"""The space that the tuner searches: the form of a pipeline, and the values tried in each place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from softer_iou.postprocess import Pipeline

NOTHING = Pipeline([])
_stage = cache(Pipeline)


@dataclass(frozen=True)
class Recipe:
    """A point of the search: at most one stage of each kind, in this order.

    Attributes:
        corrector: the file for `correct`, which takes the place of `reclassify` and `regress`; or "".
        strength: how far `correct`, or else `regress`, moves the boxes.
        score_weight: that of `correct`.
        agnostic: whether the suppressor works across classes.
        merge, source_weights: for an ensemble, the stage that merges it and the weight of each detector.
    """

    corrector: str = ""
    reclassify: Pipeline = NOTHING
    strength: float = 0.0
    score_weight: float = 0.5
    rescore: Pipeline = NOTHING
    suppress: Pipeline = _stage("nms(iou_threshold=0.5)")  # noqa: RUF009 (a pipeline never changes)
    vote: Pipeline = NOTHING
    agnostic: bool = False
    merge: Pipeline = NOTHING
    source_weights: tuple[float, ...] = ()

    def swap(self, slot: str | int, choice: Any) -> "Recipe":
        """This recipe with another choice for an attribute, or for the weight of the source `slot`."""
        if isinstance(slot, int):
            weights = (*self.source_weights[:slot], choice, *self.source_weights[slot + 1 :])
            return replace(self, source_weights=weights) if any(weights) else self
        return replace(self, **{slot: choice})

    def pipeline(self, cap: int) -> Pipeline:
        """The stages. A suppressor is followed by `top(cap)`; without one, every box stays."""
        if self.corrector:
            start = Pipeline(f"correct({self.corrector!r}, {self.strength}, {self.score_weight})")
        elif self.strength:
            start = self.reclassify | ("regress" if self.strength == 1 else f"regress({self.strength})")
        else:
            start = self.reclassify
        suppress = self.suppress
        if self.agnostic:
            suppress = Pipeline([step.with_settings(agnostic=True) for step in suppress.steps])
        merge = Pipeline(
            [step.with_settings(source_weights=self.source_weights) for step in self.merge.steps]
        )
        top = f"top({cap})" if suppress.steps or merge.steps else NOTHING
        return start | self.rescore | suppress | self.vote | merge | top


@dataclass(frozen=True)
class Grid:
    """Values for one parameter of one stage. Those with a title are charted in the report."""

    slot: str
    template: str
    values: Sequence[float]
    title: str = ""

    @property
    def stages(self) -> list[Pipeline]:
        return [_stage(self.template.format(value)) for value in self.values]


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


def _stages_for(slot: str) -> list[Pipeline]:
    return [NOTHING, *(stage for grid in GRIDS if grid.slot == slot for stage in grid.stages)]


CHOICES: dict[str, Sequence[Any]] = {
    "strength": (0.0, 0.35, 0.7, 1.0),
    "score_weight": (0.0, 0.25, 0.5, 0.75, 1.0),
    **{slot: _stages_for(slot) for slot in ("rescore", "reclassify", "suppress", "vote")},
    "agnostic": (False, True),
}


_MERGES = [_stage(f"{name}(iou_threshold={iou})") for name in ("fuse", "wbf") for iou in (0.4, 0.5, 0.6, 0.7)]
_SOURCE_WEIGHTS = (0, 0.05, 0.15, 0.4, 1)


def choices_for(sources: int) -> dict[str | int, Sequence[Any]]:
    """`CHOICES`, after those of an ensemble if there are so many `sources`."""
    weights = dict.fromkeys(range(sources), _SOURCE_WEIGHTS)
    return {**weights, **({"merge": _MERGES} if sources else {}), **CHOICES}  # type: ignore[dict-item]


def starting_points(correctors: Sequence[str], sources: int = 0) -> list[Recipe]:
    """Recipes that often do well as they are. The search goes on from the best that the boxes support.

    An ensemble of so many `sources` starts from all of them alike, and from each alone.
    """
    if sources:
        alone = [tuple(int(index == chosen) for index in range(sources)) for chosen in range(sources)]
        return [
            replace(recipe, merge=_stage("fuse(iou_threshold=0.5)"), source_weights=weights)
            for recipe in starting_points(correctors)
            for weights in [(1,) * sources, *alone]
        ]
    soft = Recipe(suppress=_stage("soft_nms(sigma=0.5)"))
    whole_branch = replace(
        soft,
        reclassify=_stage("reclassify(weight=0.3)"),
        strength=1.0,
        rescore=_stage("rescore(iou_power=2)"),
        vote=_stage("variance_vote(sigma_t=0.005)"),
    )
    return [
        Recipe(),
        Recipe(suppress=NOTHING),
        replace(soft, vote=_stage("score_vote(sigma_t=0.01)")),
        replace(soft, strength=0.7, rescore=_stage("rescore(iou_power=1)")),
        whole_branch,
        *(
            replace(soft, corrector=file, strength=1.0, score_weight=weight)
            for file in correctors
            for weight in (0.0, 0.5)
        ),
    ]
