"""Ranking, suppression and voting as (n, n) tables, which is the form that ONNX can hold.

Each function takes the arguments of its namesake in `ops`, for one image's float32 boxes.
"""

from typing import Any

import torch
from torch import Tensor

from softer_iou.ops.geometry import pairwise_iou

_GONE = float("-inf")  # the score of a row that is dropped
_LOWEST = -3e38


def rank(boxes: Tensor, scores: Tensor, images: Any = None, max_output: int | None = None) -> Tensor:
    rows = (boxes.isfinite().all(1) & scores.isfinite()).nonzero()[:, 0]
    # ONNX sorts stably, and its exporter refuses to be asked to.
    order = (
        scores[rows].sort(0, True)
        if torch.jit.is_tracing()
        else scores[rows].sort(stable=True, descending=True)
    )
    return rows[order.indices][:max_output]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, **shared: Any) -> Tensor:
    removes = _overlaps(boxes, **shared) > iou_threshold
    kept = _suppress(boxes, scores, torch.where(removes, torch.nan, 1.0), _LOWEST, shared["max_output"])
    return rank(boxes, kept)


def iou_guided_nms(
    boxes: Tensor, scores: Tensor, pred_ious: Tensor, iou_threshold: float, **shared: Any
) -> tuple[Tensor, Tensor]:
    kept = nms(boxes, pred_ious + 0 * scores, iou_threshold, **shared | {"max_output": None})
    rows, places = torch.arange(boxes.shape[0]), torch.arange(kept.shape[0])
    removes = (_overlaps(boxes, **shared)[kept] > iou_threshold) | (kept[:, None] == rows)
    # A row belongs to the first kept box that removes it.
    is_first = removes & (removes.long().cumsum(0) == 1) & (pred_ious + scores).isfinite()
    inherited = _most(torch.where(is_first, scores, _GONE), _GONE)[places]
    return _best(boxes, torch.full_like(scores, _GONE).scatter(0, kept, inherited), shared["max_output"])


def soft_nms(
    boxes: Tensor, scores: Tensor, method: str, sigma: float, iou_threshold: float, min_score: float,
    *, b: float, c: float, **shared: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    factors = _decay(_overlaps(boxes, **shared), method, sigma, iou_threshold, b, c)
    return _best(boxes, _suppress(boxes, scores, factors, min_score, shared["max_output"]), None)


def matrix_nms(
    boxes: Tensor, scores: Tensor, method: str, sigma: float, iou_threshold: float, min_score: float,
    *, b: float, c: float, **shared: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, curve = torch.arange(boxes.shape[0]), (method, sigma, iou_threshold, b, c)
    is_better = (scores > scores[:, None]) | ((scores == scores[:, None]) & (rows < rows[:, None]))
    overlaps = _overlaps(boxes, **shared) * (is_better & (scores >= min_score) & scores.isfinite())
    own = _decay(_most(overlaps, 0), *curve)
    lowered = scores * -_most(torch.where(own > 0, -_decay(overlaps, *curve) / own, -1), -1)
    return _best(boxes, torch.where(lowered >= min_score, lowered, _GONE), shared["max_output"])


def vote(
    boxes: Tensor, voter_boxes: Tensor, voter_scores: Tensor, voter_std: Tensor | None, sigma_t: float | None,
    score_power: float = 0.0, vote_threshold: float = 0.0, **ids: Any,
) -> Tensor:  # fmt: skip
    voters = (voter_boxes.isfinite().all(1) & voter_scores.isfinite()).nonzero()[:, 0]
    overlaps = pairwise_iou(boxes, voter_boxes[voters])
    if ids["classes"] is not None:
        overlaps = overlaps * (ids["classes"][:, None] == ids["voter_classes"][voters])
    closeness = (overlaps > vote_threshold).float()
    if sigma_t is not None:
        closeness = closeness * (-((1 - overlaps) ** 2) / sigma_t).exp()
    weights = voter_scores[voters, None].clamp(min=0) ** score_power
    if voter_std is not None:
        weights = (weights / voter_std[voters].abs().clamp(min=1e-6) ** 2).nan_to_num()
    weights = closeness[..., None] * weights
    shifts = (weights * (voter_boxes[voters] - boxes[:, None])).sum(1) / weights.sum(1)
    moved = boxes + torch.where(shifts.isfinite(), shifts, 0)
    is_upright = moved[:, 2:] > moved[:, :2]
    return torch.where(torch.cat([is_upright, is_upright], 1), moved, boxes)


def _overlaps(boxes: Tensor, classes: Tensor | None, overlap: str, **_unused: Any) -> Tensor:
    table = pairwise_iou(boxes, boxes)
    if overlap == "diou":
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        around = boxes[:, None, 2:].maximum(boxes[:, 2:]) - boxes[:, None, :2].minimum(boxes[:, :2])
        table = table - (centres[:, None] - centres).square().sum(2) / around.square().sum(2)
    is_near = table > 0
    return torch.where(is_near if classes is None else is_near & (classes[:, None] == classes), table, 0)


def _decay(overlaps: Tensor, method: str, sigma: float, iou_threshold: float, b: float, c: float) -> Tensor:
    if method == "gaussian":
        return (-overlaps * overlaps / sigma).exp()
    if method == "linear":
        return torch.where(overlaps > iou_threshold, 1 - overlaps, 1)
    curve = (1 - (-b * (-c * overlaps).exp()).exp()) / -torch.tensor(-float(b)).expm1().item()
    return torch.where(overlaps > 0, curve, 1)


def _most(table: Tensor, least: float) -> Tensor:
    """Each row's largest value, and at least `least`, also where there are no columns."""
    return torch.nn.functional.pad(table, (0, 1), value=least).amax(1)


def _best(boxes: Tensor, scores: Tensor, max_output: int | None) -> tuple[Tensor, Tensor]:
    rows = rank(boxes, scores, None, max_output)
    return rows, scores[rows]


def _suppress(boxes: Tensor, scores: Tensor, factors: Tensor, floor: float, limit: int | None) -> Tensor:
    """Each row's score when it was picked. A pick multiplies the others by its row of `factors`."""
    start = torch.where(boxes.isfinite().all(1) & scores.isfinite() & (scores >= floor), scores, _GONE)
    loop = torch.jit.script(_pick) if torch.jit.is_tracing() else _pick
    return loop(start, factors, torch.tensor(float(floor)), torch.tensor(2**31 if limit is None else limit))


def _pick(current: Tensor, factors: Tensor, floor: Tensor, limit: Tensor) -> Tensor:
    gone, rows = torch.full_like(current, float("-inf")), torch.arange(current.size(0))
    picked = gone
    while bool((current >= floor).sum().minimum(limit) > 0):
        best = current.argmax(0)
        picked, lowered = torch.where(rows == best, current, picked), current * factors[best]
        current, limit = torch.where((lowered >= floor) & (rows != best), lowered, gone), limit - 1
    return picked
