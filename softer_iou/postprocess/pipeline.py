"""A pipeline: stages run one after another, named by one string."""

from collections.abc import Iterable

import torch

from softer_iou.errors import UserError
from softer_iou.ops.inputs import check_size
from softer_iou.postprocess.context import Context
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.parser import Step, parse
from softer_iou.postprocess.stages import best_first

_SECOND_REGRESSION = "the second regression ({}), which comes from an IoU head trained to regress boxes"
_SOURCES = {
    "box_std": "each box's σ (box_std), which comes from the variance head",
    "pred_iou": "the predicted IoU (pred_iou), which comes from the IoU head",
    "features": "each box's feature (features), which comes from the box head",
    "context": "the network itself (context), that is, a running model with the IoU head",
    "next_scores": "the second class score (next_scores), which comes from the IoU head's classifier",
    **{name: _SECOND_REGRESSION.format(name) for name in ("next_boxes", "next_std", "next_iou")},
}


class Pipeline:
    """Stages joined by `|`, such as "soft_nms(sigma=0.5) | variance_vote | top(100)".

    The string is checked here, and a bad one raises UserError. `str(pipeline)` gives it back in a standard
    spelling.

    Attributes:
        steps: each stage with its settings, as written.
        needs: the optional fields that the input must have, and "context" if a stage runs the network.
    """

    def __init__(self, spec: str) -> None:
        self.steps = tuple(parse(spec))
        self._plan = _bring_top_forward(self.steps)
        self._needed_by: dict[str, str] = {}
        provided: set[str] = set()
        for step in self.steps:
            for need in sorted(step.needs - provided):
                self._needed_by.setdefault(need, step.stage.name)
            provided |= step.stage.provides
        self.needs = frozenset(self._needed_by)

    def check(self, available: Iterable[str]) -> None:
        """Raise UserError, naming the stage and the head, unless `available` covers `needs`."""
        missing = self.needs.difference(available)
        for need, stage in self._needed_by.items():
            if need in missing:
                raise UserError(
                    f"the stage {stage!r} needs {_SOURCES[need]}, and these detections come without it."
                    f" Use a model that has that head, or take {stage!r} out of the pipeline"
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
        for step in self._plan:
            detections = _run(step, detections, context)
        return best_first(detections)

    def __str__(self) -> str:
        return " | ".join(map(str, self.steps))

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Pipeline, (str(self),)


def _run(step: Step, detections: Detections, context: Context | None) -> Detections:
    if step.stage.suppresses and detections.voters is None:
        detections = detections.with_voters(agnostic=bool(step.setting("agnostic")))
    stage, voters = step.stage, detections.voters
    settings = step.settings | {"context": context} if "context" in stage.needs else step.settings
    result = stage.function(detections, **settings)
    if not isinstance(result, Detections):
        raise UserError(f"the stage {stage.name!r} must return Detections, not {type(result).__name__}")
    return result if result.voters is voters else result.replace(voters=voters)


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
