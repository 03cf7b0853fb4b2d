"""A pipeline: stages run one after another, named by one string."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from softer_iou.errors import UserError
from softer_iou.ops.arguments import check_size
from softer_iou.postprocess.context import Context
from softer_iou.postprocess.detections import INSIDE_STAGE, Detections
from softer_iou.postprocess.fields import BRANCH_FIELDS, FIELDS
from softer_iou.postprocess.merging import MERGING, capped_by_area, in_each_view
from softer_iou.postprocess.parser import NO_STEPS, Step, parse
from softer_iou.postprocess.stages import best_first

_CONTEXT = "the network itself (context), that is, a running model with the IoU head, without tiles or flips"
[_FUSE] = parse("fuse")
_HOW_TO_MOVE = (
    ". If you moved the boxes with replace(boxes=...), which drops it, use shift, scale or flip instead"
)


class Pipeline:
    """Stages joined by `|`, such as "soft_nms(sigma=0.5) | variance_vote | top(100)".

    It is built from such a string, which is checked here and raises UserError if it is bad, or from steps.
    `str(pipeline)` gives the string in a standard spelling, and `a | b` is one pipeline after another.
    `Pipeline([])`, written "as_given", only sorts.

    Stages before `fuse` or `wbf` run on each source alone. Tiles and flips are fused after the last stage, if
    the pipeline does not merge them itself.

    Attributes:
        steps: each stage with its settings, as written.
        needs: the optional fields that the input must have, and "context" if a stage runs the network.
        needs_branch: some of those come from the IoU branch.
        needs_probabilities: a stage multiplies scores, so they must not be logits.
    """

    def __init__(self, spec: str | Pipeline | Iterable[Step]) -> None:
        given: Any = spec.steps if isinstance(spec, Pipeline) else spec
        steps = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
        are_steps = steps is not None and all(isinstance(step, Step) for step in steps)
        self.steps: tuple[Step, ...] = tuple(steps or () if are_steps else parse(given))
        self.needs_probabilities = any(step.multiplies_scores for step in self.steps)
        self._plan = _bring_top_forward(self.steps)
        self._merges_at = next((i for i, step in enumerate(self._plan) if step.stage.name in MERGING), None)
        if any("context" in step.needs for step in self._plan[: self._merges_at or 0]):
            raise UserError(
                "a stage that runs the network, such as `refine`, cannot come before boxes are merged"
            )
        self._needed_by: dict[str, str] = {}
        provided: set[str] = set()
        for step in self.steps:
            for need in sorted(step.needs - provided):
                self._needed_by.setdefault(need, step.stage.name)
            provided |= step.stage.provides
        self.needs = frozenset(self._needed_by)
        self.needs_branch = not self.needs.isdisjoint(("context", *BRANCH_FIELDS))

    def check(self, available: Iterable[str]) -> None:
        """Raise UserError, naming the stage and the head, unless `available` covers `needs`."""
        missing = self.needs.difference(available)
        for need, stage in self._needed_by.items():
            if need in missing:
                field = FIELDS.get(need)
                raise UserError(
                    f"the stage {stage!r} needs {field.description if field else _CONTEXT}, and these"
                    f" detections come without it. Use a model that gives it, or take {stage!r} out of the"
                    f" pipeline{_HOW_TO_MOVE if field and field.second_regression else ''}"
                )

    def __call__(self, detections: Detections, context: Context | None = None) -> Detections:
        """The final detections, by image and then best first, on the device of the input.

        Rows whose box or score is not finite are dropped. The input is not changed. Tensors on a GPU come
        to the host in one transfer and go back in one.
        """
        if not isinstance(detections, Detections):
            raise UserError(
                f"a pipeline takes Detections(boxes, scores, classes), not {type(detections).__name__}"
            )
        self.check(detections.fields if context is None else detections.fields | {"context"})
        device = detections.boxes.device
        if device.type != "cpu":
            return self(detections.to(torch.device("cpu")), context).to(device)
        try:
            check_size(len(detections), detections.images)
        except ValueError as error:
            raise UserError(str(error)) from error
        if self._merges_at is None and detections.tile is not None:
            return self._over_tiles(detections)
        first = self._plan[: self._merges_at or 0]
        if first:
            detections = in_each_view(detections, lambda views: _run_all(first, views, None))
        return best_first(_run_all(self._plan[len(first) :], detections, context))

    def _over_tiles(self, detections: Detections) -> Detections:
        """All stages on each tile or flip, then `fuse`. A `calibrate` at the end calibrates the merged σ."""
        calibration = self.steps[-1:] if self.steps and self.steps[-1].stage.name == "calibrate" else ()
        merging = Pipeline([*self.steps[: len(self.steps) - len(calibration)], _FUSE, *calibration])
        merged, caps = (
            merging(detections),
            [step.setting("k") for step in self.steps if step.stage.name == "top"],
        )
        return capped_by_area(merged, detections, min(caps)) if caps else merged

    def __or__(self, other: Pipeline | str) -> Pipeline:
        return Pipeline(self.steps + Pipeline(other).steps)

    def __ror__(self, other: str) -> Pipeline:
        return Pipeline(other) | self

    def __str__(self) -> str:
        return " | ".join(map(str, self.steps)) or NO_STEPS

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Pipeline, (str(self),)


def _run_all(steps: Iterable[Step], detections: Detections, context: Context | None) -> Detections:
    for step in steps:
        detections = _run(step, detections, context)
    return detections


def _run(step: Step, detections: Detections, context: Context | None) -> Detections:
    if step.stage.suppresses and detections.voters is None:
        detections = detections.with_voters(agnostic=bool(step.setting("agnostic")))
    stage, voters = step.stage, detections.voters
    settings = step.settings | {"context": context} if "context" in stage.needs else step.settings
    outside = INSIDE_STAGE.set(True)
    try:
        result = stage.function(detections, **settings)
    finally:
        INSIDE_STAGE.reset(outside)
    if not isinstance(result, Detections):
        raise UserError(f"the stage {stage.name!r} must return Detections, not {type(result).__name__}")
    # A stage may move the voters with its boxes, but it neither makes nor loses them.
    return result if (result.voters is None) == (voters is None) else result.replace(voters=voters)


def _bring_top_forward(steps: Iterable[Step]) -> list[Step]:
    """Steps with the same result and less work: a suppressor is cut short by the `top` that follows it.

    The `top` jumps over per-row stages such as voting, which then see only the rows that will survive.
    """
    plan: list[Step] = []
    for step in steps:
        last = max((i for i, earlier in enumerate(plan) if not earlier.stage.per_row), default=None)
        if step.stage.name != "top" or last is None or not plan[last].stage.suppresses:
            plan.append(step)
        elif plan[last].stage.stops_early:
            limit = min(k for k in (step.setting("k"), plan[last].setting("max_output")) if k is not None)
            plan[last] = Step(plan[last].stage, plan[last].settings | {"max_output": limit})
        else:
            plan.insert(last + 1, step)
    return plan
