"""Box voting: moving each kept box to the weighted mean of the candidates around it."""

from math import inf

import torch
from torch import Tensor

from softer_iou.ops.arguments import candidate_arrays, checked_array, on_device_of, on_host, precision
from softer_iou.ops.kernels.voting import vote_shifts
from softer_iou.ops.settings import check_settings


def vote(
    boxes: Tensor,
    voter_boxes: Tensor,
    voter_scores: Tensor,
    voter_std: Tensor | None = None,
    sigma_t: float | None = 0.02,
    score_power: float = 0.0,
    vote_threshold: float = 0.0,
    *,
    classes: Tensor | None = None,
    voter_classes: Tensor | None = None,
    images: Tensor | None = None,
    voter_images: Tensor | None = None,
) -> Tensor:
    """Replace each coordinate of `boxes` (k, 4) by a weighted mean over `voter_boxes` (n, 4).

    A box's voters are those of its class and image whose IoU u with it is > `vote_threshold`. The weight is

        exp(-(1 - u)² / sigma_t) · score^score_power / σ²

    without the first factor if `sigma_t` is None, and without the last if `voter_std` (n, 4; pixels) is None.
    σ counts as at least 1e-6, or 1e-12 among float64 boxes, and an infinite or NaN σ gives no weight. Voters
    whose box or score is not finite are ignored. A coordinate whose weights sum to zero stays, as do two
    sides that would cross.

    Returns (k, 4) on the device of `boxes`, float32 unless they or the voters are float64. It is not
    differentiable.
    """
    check_settings(sigma_t=sigma_t, score_power=score_power, vote_threshold=vote_threshold)
    if (classes is None) != (voter_classes is None) or (images is None) != (voter_images is None):
        raise ValueError("give classes and images for both the boxes and the voters, or for neither")
    host = on_host(boxes, classes, images, voter_std, voter_boxes, voter_scores, voter_classes, voter_images)
    dtype, count = precision(boxes, voter_boxes), boxes.shape[0]
    voters = candidate_arrays(host[4], host[5], host[6], host[7], dtype, torch.float32)
    kept = checked_array("boxes", host[0], (count, 4), dtype)
    shifts = vote_shifts(
        kept,
        checked_array("classes", host[1], (count,), torch.int64),
        checked_array("images", host[2], (count,), torch.int64),
        *voters,
        checked_array("voter_std", host[3], (0, 4) if voter_std is None else voters[0].shape, torch.float32),
        inf if sigma_t is None else float(sigma_t),
        float(score_power),
        float(vote_threshold),
    )
    return on_device_of(boxes, kept + shifts)[0]
