"""The stage `correct`, which applies a corrector that `fit` or `ablate` has learned."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softer_iou.nn.corrector import Corrector, gather_evidence
from softer_iou.ops.geometry import sides
from softer_iou.ops.settings import check_settings
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.learned.weights_file import load_network
from softer_iou.postprocess.registry import register_stage


class Corrected(NamedTuple):
    """A corrector's opinion of each row, before it is weighed against the detector's."""

    boxes: Tensor
    box_std: Tensor
    pred_iou: Tensor
    prior_scores: Tensor  # the detector's score, combined with the IoU branch's fields if it reads those
    learned_scores: Tensor


class LearnedCorrector(Corrector):
    """A `Corrector` with what its file must also say.

    Args:
        inputs: the optional fields that it reads.
        learned_on: the marks of the `FittedImages` on which it must not be judged.
        sizes: the arguments of `Corrector`.
    """

    def __init__(self, inputs: tuple[str, ...], learned_on: tuple[str, ...], **sizes: int) -> None:
        super().__init__(**sizes)
        self.inputs, self.learned_on = inputs, learned_on
        self.settings = {"inputs": inputs, "learned_on": learned_on, **sizes}

    def predict(self, detections: Detections, members: Tensor | None = None) -> Corrected:
        """The mean opinion of all members, or for each row that of the one that `members` (n,) names."""
        no_gradients = torch.no_grad() if torch.jit.is_tracing() else torch.inference_mode()  # the faster
        with no_gradients, torch.autocast("cpu", enabled=False):
            evidence = gather_evidence(detections.columns(), self.inputs)
            boxes, log_std, iou_logit, score_logit = (
                output.mean(0) if members is None else output[members, torch.arange(len(members))]
                for output in self(evidence)
            )
        size = sides(boxes)
        usable = (size.minimum(sides(evidence.start)) > 0).all(1, keepdim=True)
        std = torch.where(usable, log_std.exp() * size, torch.inf)
        boxes = torch.where(usable, boxes, detections.boxes)
        return Corrected(boxes, std, iou_logit.sigmoid(), evidence.prior, score_logit.sigmoid())


def load_corrector(path: str | Path) -> LearnedCorrector:
    return load_network(path, LearnedCorrector, "fit")


def weigh(d: Detections, corrected: Corrected, strength: float, score_weight: float) -> Detections:
    """`d` with the corrector's opinion mixed in, as `correct` describes."""
    scores = corrected.prior_scores ** (1 - score_weight) * corrected.learned_scores**score_weight
    return d.replace(
        boxes=d.boxes + strength * (corrected.boxes - d.boxes),
        scores=scores + 0 * d.scores,  # a score that is not finite stays so
        box_std=corrected.box_std,
        pred_iou=corrected.pred_iou,
    )


def _needs(weights: str, **_settings: object) -> tuple[str, ...]:
    return ("image_wh", *load_corrector(weights).inputs)


def _check(strength: float = 1.0, score_weight: float = 0.5, **_settings: Any) -> None:
    check_settings(strength=strength, score_weight=score_weight)


@register_stage(needs=_needs, provides=["box_std", "pred_iou"], multiplies_scores=True, check=_check)
def correct(d: Detections, weights: str, strength: float = 1.0, score_weight: float = 0.5) -> Detections:
    """Move each box `strength` of the way to the corrector's, and give it the corrector's σ and IoU.

    The score becomes the geometric mean of the one so far and the learned one, which has `score_weight`.
    """
    return weigh(d, load_corrector(weights).predict(d), strength, score_weight)
