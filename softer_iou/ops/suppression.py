"""Removing duplicate boxes.

What holds for every function here:

- `boxes` is (n, 4), x1, y1, x2, y2 with width x2 - x1; scores and ids are (n,).
- Boxes interact only if they share both their entry in `classes` and their entry in `images`. Either may
  be None, and ids may be any integers.
- The rows kept come back as int64 indices on the device of `boxes`: by image, then best first, and the
  lower index first among equals. `max_output` keeps the first so many of each image.
- A row whose box or score is NaN or infinite is dropped. A box that is inverted or has no area overlaps
  nothing. Geometry is computed in float32, or in float64 for float64 boxes, as map coordinates need.
- `overlap` is "iou", or "diou": IoU minus the squared distance between the centres over the squared
  diagonal of the enclosing box, and not below 0.
- Bad shapes or settings, and more than two million boxes in one image, raise ValueError.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from softer_iou.ops.arguments import (
    MAX_CANDIDATES,
    candidate_arrays,
    checked_array,
    on_device_of,
    on_host,
    precision,
)
from softer_iou.ops.kernels.greedy import greedy
from softer_iou.ops.kernels.overlap import Curve
from softer_iou.ops.kernels.soft import matrix, soft
from softer_iou.ops.kernels.sorting import best_rows
from softer_iou.ops.settings import METHODS, check_settings, warn_of_unused


def rank(
    boxes: Tensor, scores: Tensor, images: Tensor | None = None, max_output: int | None = None
) -> Tensor:
    """The finite rows in order, with no suppression."""
    box_array, score_array, _, image_array = candidate_arrays(
        boxes, scores, None, images, precision(boxes, scores)
    )
    return on_device_of(boxes, best_rows(box_array, score_array, image_array, _limit(max_output)))[0]


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    classes: Tensor | None = None,
    *,
    images: Tensor | None = None,
    max_output: int | None = None,
    overlap: str = "iou",
) -> Tensor:
    """Greedy NMS: a kept box removes every worse box whose overlap with it is > `iou_threshold`.

    For each class the result is that of `torchvision.ops.nms` on the CPU, in float32 and in float64.
    """
    dtype = precision(boxes, scores)
    settings = _greedy_settings(float(iou_threshold), overlap, max_output, dtype)
    inputs = candidate_arrays(boxes, scores, classes, images, dtype)
    return on_device_of(boxes, greedy(*inputs, *settings, inputs[1][:0]))[0]


def iou_guided_nms(
    boxes: Tensor,
    scores: Tensor,
    pred_ious: Tensor,
    iou_threshold: float,
    classes: Tensor | None = None,
    *,
    images: Tensor | None = None,
    max_output: int | None = None,
    overlap: str = "iou",
) -> tuple[Tensor, Tensor]:
    """IoU-guided NMS (Jiang et al. 2018). Returns the rows kept and their new scores, best score first.

    It is greedy NMS in order of `pred_ious`, in which a kept box takes the highest score among itself and
    the boxes that it removes. A row whose predicted IoU is not finite is dropped.
    """
    dtype = precision(boxes, scores)
    threshold, diou, limit = _greedy_settings(float(iou_threshold), overlap, max_output, dtype)
    guide, *host = on_host(pred_ious, boxes, scores, classes, images)
    box_array, score_array, class_array, image_array = candidate_arrays(
        host[0], host[1], host[2], host[3], dtype
    )
    ranking = np.where(
        np.isfinite(score_array), checked_array("pred_ious", guide, score_array.shape, dtype), np.nan
    )
    inherited, result = score_array.copy(), np.full_like(score_array, np.nan)
    kept = greedy(box_array, ranking, class_array, image_array, threshold, diou, MAX_CANDIDATES, inherited)
    result[kept] = inherited[kept]
    return _best_with_scores(boxes, box_array, result, image_array, limit)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    min_score: float = 0.001,
    classes: Tensor | None = None,
    max_output: int | None = None,
    *,
    images: Tensor | None = None,
    overlap: str = "iou",
    b: float = 5.0,
    c: float = 4.0,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS (Bodla et al. 2017). Returns the rows emitted and their lowered scores, as float32.

    The best remaining box is emitted, and every other score is multiplied by f(u), u being its overlap
    with that box. A score < `min_score` is discarded, at the start too. With `max_output` it stops early.

    - "linear": f = 1 - u where u > `iou_threshold`, else 1.
    - "gaussian": f = exp(-u² / `sigma`).
    - "gompertz": f = (1 - exp(-`b` exp(-`c` u))) / (1 - exp(-`b`)).

    A setting of another method than the chosen one has no effect, and changing it gives a warning.
    """
    warn_of_unused(method, sigma, iou_threshold, b, c)
    settings = _soft_settings(method, sigma, iou_threshold, b, c, min_score, overlap)
    inputs = candidate_arrays(boxes, scores, classes, images, precision(boxes), torch.float32)
    keep, lowered = on_device_of(boxes, *soft(*inputs, *settings, _limit(max_output)))
    return keep, lowered


def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    min_score: float = 0.001,
    classes: Tensor | None = None,
    max_output: int | None = None,
    *,
    images: Tensor | None = None,
    overlap: str = "iou",
    b: float = 5.0,
    c: float = 4.0,
) -> tuple[Tensor, Tensor]:
    """Matrix NMS (Wang et al. 2020). Returns the rows kept and their lowered scores, as float32.

    Score j is multiplied by the least f(u_ij) / f(m_i) over the better boxes i, or by 1 if that is less.
    m_i is the largest overlap of box i with a box better than itself; a box with f(m_i) = 0 lowers nothing.
    f and the settings are those of `soft_nms`.
    """
    warn_of_unused(method, sigma, iou_threshold, b, c)
    settings = _soft_settings(method, sigma, iou_threshold, b, c, min_score, overlap)
    inputs = candidate_arrays(boxes, scores, classes, images, precision(boxes), torch.float32)
    return _best_with_scores(boxes, inputs[0], matrix(*inputs, *settings), inputs[3], _limit(max_output))


def _best_with_scores(
    like: Tensor, boxes: np.ndarray, scores: np.ndarray, images: np.ndarray, limit: int
) -> tuple[Tensor, Tensor]:
    rows = best_rows(boxes, scores, images, limit)
    keep, chosen = on_device_of(like, rows, scores[rows])
    return keep, chosen


def _limit(max_output: int | None) -> int:
    if max_output is None:
        return MAX_CANDIDATES
    check_settings(max_output=max_output)
    return min(int(max_output), MAX_CANDIDATES)


# Checking the settings would take longer than suppressing a hundred boxes, so it is done once for each.
@lru_cache(maxsize=256, typed=True)
def _greedy_settings(
    iou_threshold: float, overlap: str, max_output: int | None, dtype: torch.dtype
) -> tuple[float, bool, int]:
    check_settings(iou_threshold=iou_threshold, overlap=overlap)
    threshold = iou_threshold if dtype is torch.float64 else _float32_below(iou_threshold)
    return threshold, overlap == "diou", _limit(max_output)


@lru_cache(maxsize=256)
def _soft_settings(
    method: str, sigma: float, iou_threshold: float, b: float, c: float, min_score: float, overlap: str
) -> tuple[Curve, float, bool]:
    check_settings(method=method, sigma=sigma, iou_threshold=iou_threshold, b=b, c=c)
    check_settings(min_score=min_score, overlap=overlap)
    curve = (METHODS.index(method), float(sigma), float(iou_threshold), float(b), float(c))
    return curve, float(np.float32(min_score)), overlap == "diou"


def _float32_below(value: float) -> float:
    """The largest float32 ≤ `value`: torchvision compares a float32 IoU with a float64 threshold."""
    rounded = np.float32(value)
    return float(rounded if float(rounded) <= value else np.nextafter(rounded, np.float32(0)))
