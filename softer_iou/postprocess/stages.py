"""The built-in stages. The operators in `softer_iou.ops` hold the formulas."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from softer_iou import ops
from softer_iou.errors import UserError
from softer_iou.ops import graph
from softer_iou.ops.geometry import paired_iou
from softer_iou.ops.host import move
from softer_iou.ops.settings import check_settings
from softer_iou.postprocess.context import Context
from softer_iou.postprocess.detections import Detections, Voters
from softer_iou.postprocess.fields import SECOND_REGRESSION
from softer_iou.postprocess.registry import register_stage

built_in = partial(register_stage, check=check_settings)
suppressor = partial(built_in, suppresses=True, stops_early=True)


def _operators() -> Any:
    """The kernels or, while a pipeline is exported, their graph forms."""
    return graph if torch.jit.is_tracing() else ops


def best_first(d: Detections, k: int | None = None) -> Detections:
    """The finite rows by image and then by score, at most `k` an image."""
    order = _operators().rank(d.boxes, d.scores, d.images, k)
    is_in_order = not torch.jit.is_tracing() and torch.equal(order, torch.arange(len(d), device=order.device))
    return d if is_in_order else d[order]


@built_in()
def threshold(d: Detections, min_score: float = 0.05) -> Detections:
    """Drop the rows whose score is under `min_score`."""
    return d[d.scores >= min_score]


@built_in()
def top(d: Detections, k: int = 100) -> Detections:
    """Keep the best `k` rows of each image."""
    return best_first(d, k)


@built_in(needs=["pred_iou"], multiplies_scores=True)
def rescore(d: Detections, iou_power: float = 2) -> Detections:
    """Multiply the score by the predicted IoU to the power `iou_power`."""
    return d.replace(scores=d.scores * _power(cast(Tensor, d.pred_iou).clamp(min=0), iou_power))


@built_in(needs=["next_scores"], multiplies_scores=True)
def reclassify(d: Detections, weight: float = 0.3) -> Detections:
    """Take the geometric mean of the score and the second class score, the second with this `weight`."""
    own, second = d.scores.clamp(min=0), cast(Tensor, d.next_scores).clamp(min=0)
    return d.replace(scores=_power(own, 1 - weight) * _power(second, weight))


@built_in(needs=SECOND_REGRESSION, provides=["box_std", "pred_iou"])
def regress(d: Detections, strength: float = 1.0) -> Detections:
    """Move each box, with its σ and predicted IoU, this share of the way to its second regression."""

    def blend(own: Tensor | None, second: Any) -> Tensor:
        if own is None or strength == 1:
            return second
        return own if strength == 0 else (1 - strength) * own + strength * second

    # Both estimates come from the same pixels and err together, so σ blends as the edges do.
    std, pred_iou = blend(d.box_std, d.next_std), blend(d.pred_iou, d.next_iou)
    return d.replace(boxes=blend(d.boxes, d.next_boxes), box_std=std, pred_iou=pred_iou)


@built_in(needs=["pred_iou", "next_boxes", "next_iou"], multiplies_scores=True)
def consensus(d: Detections, weight: float = 0.5, vote_threshold: float = 0.5) -> Detections:
    """Blend the predicted IoU with the box's overlap with where the second regressions put its object."""
    second = d.replace(boxes=d.next_boxes).with_voters(agnostic=False)
    weighting = {"sigma_t": None, "score_power": 1, "vote_threshold": vote_threshold}
    agreed = _vote(d.replace(voters=second.voters), use_std=False, **weighting).boxes
    # A box without voters stays put, which must not count as perfect agreement.
    agreed = torch.where((agreed == d.boxes).all(1, keepdim=True), second.boxes, agreed)
    estimate = paired_iou(d.boxes, agreed) * cast(Tensor, d.next_iou)
    return d.replace(pred_iou=(1 - weight) * cast(Tensor, d.pred_iou) + weight * estimate)


@built_in(needs=["box_std"], per_row=True)
def calibrate(d: Detections, scale: float = 1.0, power: float = 1.0) -> Detections:
    """σ becomes scale · size · (σ / size)^power, size being the box's width or height."""
    std = cast(Tensor, d.box_std)
    size = (d.boxes[:, 2:] - d.boxes[:, :2]).repeat(1, 2)
    if power != 1:
        std = torch.where(size > 0, size * _power(std / size, power), std)
    return d.replace(box_std=scale * std)


@suppressor()
def nms(
    d: Detections,
    iou_threshold: float = 0.5,
    agnostic: bool = False,
    overlap: str = "iou",
    max_output: int | None = None,
) -> Detections:
    """Greedy NMS."""
    return d[_operators().nms(d.boxes, d.scores, iou_threshold, **_shared(d, agnostic, overlap, max_output))]


@suppressor(needs=["pred_iou"])
def iou_guided_nms(
    d: Detections,
    iou_threshold: float = 0.5,
    agnostic: bool = False,
    overlap: str = "iou",
    max_output: int | None = None,
) -> Detections:
    """Greedy NMS by predicted IoU; a kept box takes the best score of those that it removes."""
    shared = _shared(d, agnostic, overlap, max_output)
    keep, scores = _operators().iou_guided_nms(
        d.boxes, d.scores, cast(Tensor, d.pred_iou), iou_threshold, **shared
    )
    return d[keep].replace(scores=scores)


def _register_decaying(name: str, description: str) -> Any:
    """Soft-NMS and Matrix NMS take the same settings."""

    def stage(
        d: Detections,
        method: str = "gaussian",
        sigma: float = 0.5,
        iou_threshold: float = 0.3,
        min_score: float = 0.001,
        agnostic: bool = False,
        overlap: str = "iou",
        max_output: int | None = None,
        b: float = 5.0,
        c: float = 4.0,
    ) -> Detections:
        shared = _shared(d, agnostic, overlap, max_output)
        keep, scores = getattr(_operators(), name)(
            d.boxes, d.scores, method, sigma, iou_threshold, min_score, b=b, c=c, **shared
        )
        return d[keep].replace(scores=scores)

    stage.__doc__ = description
    return suppressor(name, multiplies_scores=True)(stage)


soft_nms = _register_decaying("soft_nms", "Lower the scores of overlapping boxes, pick by pick.")
matrix_nms = _register_decaying("matrix_nms", "Lower the scores of overlapping boxes, all at once.")


@suppressor(needs=["box_std"], multiplies_scores=True)
def softer_nms(
    d: Detections,
    vote_threshold: float = 0.7,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    min_score: float = 0.001,
    agnostic: bool = False,
    overlap: str = "iou",
    max_output: int | None = None,
    b: float = 5.0,
    c: float = 4.0,
) -> Detections:
    """Soft-NMS, then the 1/σ² mean of the voters whose IoU is above `vote_threshold`."""
    d = d if d.voters else d.with_voters(agnostic)
    kept = soft_nms(d, method, sigma, iou_threshold, min_score, agnostic, overlap, max_output, b, c)
    return _vote(kept, use_std=True, sigma_t=None, vote_threshold=vote_threshold)


@built_in(needs=["box_std"], per_row=True, multiplies_scores=lambda score_power=0, **_: score_power > 0)
def variance_vote(d: Detections, sigma_t: float = 0.02, score_power: float = 0) -> Detections:
    """Move each box to the mean of its voters, weighted by closeness and 1/σ²."""
    return _vote(d, use_std=True, sigma_t=sigma_t, score_power=score_power)


@built_in(per_row=True, multiplies_scores=True)
def score_vote(d: Detections, sigma_t: float = 0.025) -> Detections:
    """Move each box to the mean of its voters, weighted by closeness and score."""
    return _vote(d, use_std=False, sigma_t=sigma_t, score_power=1)


@built_in(needs=["context"])
def refine(
    d: Detections, steps: int = 5, step_size: float = 2, top: int = 100, *, context: Context
) -> Detections:
    """Move the best `top` boxes of each image uphill on the predicted IoU."""
    chosen = ops.rank(d.boxes, d.scores, d.images, top)
    device = context.input_scale.device
    start, classes, images = move([d.boxes[chosen], d.classes[chosen], d.images[chosen]], device)

    def predict_iou(boxes: Tensor, rows: Tensor) -> Tensor:
        return context.predict_iou(boxes, classes[rows], images[rows], start[rows])

    scale, bounds = context.input_scale[images], context.image_sizes.to(device)[images]
    boxes, q = move(
        ops.refine(start, predict_iou, steps, step_size, scale=scale, bounds=bounds), d.boxes.device
    )
    pred_iou = None if d.pred_iou is None else d.pred_iou.index_copy(0, chosen, q.to(d.pred_iou.dtype))
    return d.replace(boxes=d.boxes.index_copy(0, chosen, boxes), pred_iou=pred_iou)


def _shared(d: Detections, agnostic: bool, overlap: str, max_output: int | None) -> dict[str, Any]:
    """The arguments that every suppression operator takes."""
    return {
        "classes": None if agnostic else d.classes,
        "images": d.images,
        "overlap": overlap,
        "max_output": max_output,
    }


def _vote(d: Detections, use_std: bool, **weighting: Any) -> Detections:
    """With no suppressor before it, the rows vote on each other."""
    voters = cast(Voters, d.voters or d.with_voters(agnostic=False).voters)
    if use_std and voters.box_std is None:
        raise UserError(
            "the voters have no σ: put the stage that provides box_std before the first suppressor"
        )
    boxes = _operators().vote(
        d.boxes,
        voters.boxes,
        voters.scores,
        voters.box_std if use_std else None,
        classes=None if voters.classes is None else d.classes,
        voter_classes=voters.classes,
        images=d.images,
        voter_images=voters.images,
        **weighting,
    )
    return d.replace(boxes=boxes)


def _power(values: Tensor, exponent: float) -> Tensor:
    """`torch.pow` rounds its last few elements unlike the rest, which would tie a result to its place."""
    if torch.jit.is_tracing():
        return values**exponent
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.numpy(force=True) ** exponent).to(values.device)
