"""Merging the boxes that several sources gave for one image: tiles, flips or detectors.

What holds for every function here:

- `boxes` is (n, 4), x1, y1, x2, y2 in the whole image's pixels; scores, from 0 to 1, and ids are (n,). Each
  source should have removed its own duplicates.
- Boxes merge only if they share their entries in `classes` and in `images`. Either may be None.
- The result is by image and then best first, on the device of `boxes`. Its scores are from 0 to 1.
- A row whose box or score is not finite is dropped, as is one from a source whose weight is 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from softer_iou.ops.arguments import candidate_arrays, checked_array, on_device_of, on_host, precision
from softer_iou.ops.kernels.fusion import cluster
from softer_iou.ops.kernels.sorting import best_rows
from softer_iou.ops.settings import check_settings

_OUTWARD = np.array([-1.0, -1, 1, 1])
_CUT_MARGIN = 0.02  # an edge this near its tile's, as a share of the tile's side, counts as cut
_UNFINISHED_WEIGHT = 0.1  # of a fragment's score, where the next tile overlaps it and does not continue it
_NO_TILES = np.empty((0, 4))


class Fused(NamedTuple):
    """k merged boxes. `rows` (k,) is each one's leading input row, whose class and image it has."""

    rows: Tensor
    boxes: Tensor
    scores: Tensor
    box_std: Tensor | None


def weighted_box_fusion(
    boxes: Tensor,
    scores: Tensor,
    sources: Tensor,
    iou_threshold: float = 0.55,
    classes: Tensor | None = None,
    *,
    source_weights: Sequence[float] | None = None,
    images: Tensor | None = None,
) -> Fused:
    """Weighted box fusion (Solovyev et al. 2021).

    In order of weighted score, a box joins the cluster whose mean it overlaps most, if by an IoU above
    `iou_threshold`. A cluster's score is its boxes' mean, lowered if they are fewer than the sources.

    Args:
        sources: (n,) which detector gave each box, from 0.
        source_weights: one for each detector. By default all that gave a box weigh alike.
    """
    if source_weights is None:
        source_weights = (torch.as_tensor(sources).bincount(minlength=1) > 0).tolist()
    count = sum(weight > 0 for weight in source_weights)
    shares = source_shares(sources, source_weights)
    return fuse(boxes, scores, sources, shares, iou_threshold, classes, images=images, plain_count=count)


def merge_tiles(
    boxes: Tensor,
    scores: Tensor,
    tiles: Tensor,
    windows: Tensor,
    iou_threshold: float = 0.5,
    classes: Tensor | None = None,
    *,
    box_std: Tensor | None = None,
) -> Fused:
    """Merge what the tiles of one image found, as `fuse` does.

    Args:
        tiles: (n,) each box's row in `windows`.
        windows: (t, 4) where each tile lies, those without boxes too. One may be the whole image.
    """
    if len(tiles) and not 0 <= tiles.min() <= tiles.max() < len(windows):
        raise ValueError(f"tiles must be rows of windows, from 0 to {len(windows) - 1}")
    placed = windows[tiles], tile_overlaps(windows)[tiles]
    shares = torch.ones_like(scores)
    return fuse(boxes, scores, tiles, shares, iou_threshold, classes, box_std=box_std, tiles=placed)


def source_shares(sources: Tensor, source_weights: Sequence[float]) -> Tensor:
    """(n,): the weight of each row's source, over the sum of all."""
    if len(sources):
        check_settings(source_weights=source_weights)
        low, high = sources.aminmax()
        if low < 0 or high >= len(source_weights):
            raise ValueError(
                f"there are {len(source_weights)} source_weights, and a box is from source {high}"
            )
    total = sum(source_weights) or 1
    return torch.tensor([weight / total for weight in source_weights], device=sources.device)[sources]


def tile_overlaps(windows: Tensor) -> Tensor:
    """(t, 4): how far a neighbour reaches into each of (t, 4) windows at each edge; -1 at the border."""
    if windows.ndim != 2 or windows.shape[1] != 4 or not (windows[:, 2:] > windows[:, :2]).all():
        raise ValueError("windows must be (t, 4) rows of x1, y1, x2, y2, each with an area")
    windows, overlaps = windows.double(), []
    for side, sign in enumerate(_OUTWARD.tolist()):
        # Tiles come in rows and columns, so the few distinct spans along an axis stand for them all.
        spans, places = (sign * windows[:, [(side + 2) % 4, side]]).unique(dim=0, return_inverse=True)
        near, far = spans.T
        is_next = (far > far[:, None]) & (near > near[:, None])
        depth = (is_next * (far[:, None] - near).clamp(min=0)).amax(1)
        overlaps.append(torch.where(far < far.max(), depth, -1)[places])
    return torch.stack(overlaps, 1)


def fuse(
    boxes: Tensor,
    scores: Tensor,
    sources: Tensor,
    shares: Tensor,
    iou_threshold: float = 0.5,
    classes: Tensor | None = None,
    *,
    images: Tensor | None = None,
    box_std: Tensor | None = None,
    tiles: tuple[Tensor, Tensor] | None = None,
    plain_count: int | Tensor | None = None,
) -> Fused:
    """Merge at most one box from each source into each cluster, edge by edge.

    An edge is the mean of its boxes' edges, weighted by share · score / σ². The score is the sum of share ·
    score, over the sum of the shares if that is above 1.

    With tiles, a box that reaches the edge of its tile is a fragment. It is compared with others only within
    that edge, and has no say where the cluster has a whole box. Fragments alone join into their union. One
    that an overlapping tile does not continue keeps a tenth of its score.

    Args:
        shares: (n,) how much each row's source counts: 1 for a tile, and together 1 for flips or detectors.
        box_std: (n, 4) σ in pixels. The result has the same weighted mean of it.
        tiles: (n, 4) each row's window, and (n, 4) that window's `tile_overlaps`.
        plain_count: the number of sources, or one for each row, for the rules of `weighted_box_fusion`.
    """
    check_settings(iou_threshold=iou_threshold)
    host = on_host(boxes, scores, classes, images, sources, shares, box_std, *(tiles or ()))
    given, score, class_ids, image_ids = candidate_arrays(host[0], host[1], host[2], host[3], torch.float64)
    source_ids = checked_array("sources", host[4], score.shape, torch.int64)
    share = checked_array("shares", host[5], score.shape, torch.float64)
    if ((score < 0) | (score > 1))[np.isfinite(score)].any():
        raise ValueError(
            "scores must be from 0 to 1: apply a sigmoid to logits, and divide percentages by 100"
        )
    votes = np.where(share > 0, share * score, np.nan)
    order, weights = best_rows(given, votes, image_ids, len(votes)), votes[:, None].repeat(4, 1)
    reach, limits, windows, is_whole = given, _NO_TILES, _NO_TILES, np.ones(len(votes), bool)
    if tiles:
        windows, overlaps = (checked_array("tiles", each, given.shape, torch.float64) for each in host[7:])
        sides = np.tile(windows[:, 2:] - windows[:, :2], 2)
        is_cut = (overlaps >= 0) & (_OUTWARD * (windows - given) < _CUT_MARGIN * sides)
        # A cut edge is taken to lie just past its tile, so that fragments meet even if the tiles only touch.
        limits = np.where(is_cut, windows + _OUTWARD * _CUT_MARGIN * sides, _OUTWARD * np.inf)
        reach, is_whole, weights = np.where(is_cut, limits, given), ~is_cut.any(1), weights / sides**2
        order = _fragments_last(order, is_whole, windows)
    if box_std is not None:
        std = checked_array("box_std", host[6], given.shape, torch.float64)
        weights = votes[:, None] / np.maximum(np.abs(std), 1e-12) ** 2
    weights = np.fmax(weights, 1e-200)
    settings = float(iou_threshold), plain_count is not None
    leaders, merged, left_open = cluster(
        order, reach, score, class_ids, image_ids, source_ids, weights, limits, windows, *settings
    )

    rows = order[is_whole[order] == is_whole[leaders[order]]] if tiles else order  # those with a say
    owners = leaders[rows]

    def total(values: ndarray) -> ndarray:
        return np.bincount(owners, values[rows], len(votes))

    with np.errstate(all="ignore"):  # rows that lead no cluster end as NaN, and are dropped
        members = np.bincount(owners, minlength=len(votes))
        if plain_count is None:
            result = total(votes) / np.maximum(total(share), members > 0)
        else:
            result = np.minimum(total(votes) / members * np.minimum(members, np.asarray(plain_count)), 1)
        if box_std is not None:
            std = np.stack([total(w * s) / total(w) for w, s in zip(weights.T, std.T, strict=True)], 1)
    if tiles:
        parts = rows[~is_whole[rows]]
        merged[parts] = given[parts]
        np.minimum.at(merged[:, :2], leaders[parts], given[parts, :2])
        np.maximum.at(merged[:, 2:], leaders[parts], given[parts, 2:])
        result[(np.isfinite(left_open) & (overlaps > 2 * _CUT_MARGIN * sides)).any(1)] *= _UNFINISHED_WEIGHT
    keep = best_rows(merged, result, image_ids, len(votes))
    dtype = np.float64 if precision(boxes) is torch.float64 else np.float32
    columns = [merged[keep].astype(dtype), result[keep].astype(np.float32)]
    columns += [] if box_std is None else [std[keep].astype(np.float32)]
    return Fused(*[*on_device_of(boxes, keep, *columns), None][:4])  # type: ignore[arg-type]


def _fragments_last(order: ndarray, is_whole: ndarray, windows: ndarray) -> ndarray:
    """Fragments follow tile by tile in reading order, so that each meets the part before it."""
    fragments = order[~is_whole[order]]
    return np.concatenate([order[is_whole[order]], fragments[np.lexsort(windows[fragments, :2].T)]])
