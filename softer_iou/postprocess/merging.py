"""The stages that merge sources, and the running of earlier stages on each source alone.

A *view* is the rows that one source gave for one image.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.ops import fusion
from softer_iou.ops.settings import check_settings
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.fields import SECOND_REGRESSION, SOURCE_FIELDS
from softer_iou.postprocess.registry import register_stage

MERGING = ("fuse", "wbf")
_merging = partial(register_stage, needs=["sources", "share"], multiplies_scores=True, check=check_settings)


@register_stage(needs=["sources"], check=check_settings)
def source(d: Detections, index: int = 0) -> Detections:
    """Keep the rows of one source."""
    return d[cast(Tensor, d.sources) == index]


@_merging()
def fuse(
    d: Detections, iou_threshold: float = 0.5, source_weights: Sequence[float] | None = None
) -> Detections:
    """Merge one box from each source into each object, edge by edge by σ, and join what tiles have cut."""
    tiles = None if d.tile is None else (d.tile, d.tile_overlap)
    return _merge(d, iou_threshold, source_weights, box_std=d.box_std, tiles=tiles)


@_merging()
def wbf(
    d: Detections, iou_threshold: float = 0.55, source_weights: Sequence[float] | None = None
) -> Detections:
    """Plain weighted box fusion, which knows neither σ nor tiles."""
    count = sum(map(bool, source_weights)) if source_weights else (1 / cast(Tensor, d.share)).round()
    return _merge(d, iou_threshold, source_weights, plain_count=count)


def _merge(d: Detections, iou_threshold: float, weights: Sequence[float] | None, **more: Any) -> Detections:
    sources = cast(Tensor, d.sources)
    try:
        shares = cast(Tensor, d.share) if weights is None else fusion.source_shares(sources, weights)
        rows, boxes, scores, std = fusion.fuse(
            d.boxes, d.scores, sources, shares, iou_threshold, d.classes, images=d.images, **more
        )
    except ValueError as error:
        raise UserError(f"cannot merge these boxes: {error}") from error
    kept = d.replace(**dict.fromkeys([*SOURCE_FIELDS, *SECOND_REGRESSION]))[rows]
    return kept.replace(boxes=boxes, scores=scores, box_std=kept.box_std if std is None else std)


def in_each_view(d: Detections, run: Callable[[Detections], Detections]) -> Detections:
    """`run` on every view as on an image of its own: a tile's rows are in its pixels, with its size."""
    places, views = _views(d)
    local = d.replace(images=places, tile=None, tile_overlap=None, share=None)
    if (tile := d.tile) is not None:
        local = local.shift(-tile[:, :2]).replace(image_wh=tile[:, 2:] - tile[:, :2])
    result = run(local).replace(voters=None)
    own = views[result.images]
    result = result if own.tile is None else result.shift(own.tile[:, :2])
    return result.replace(**{name: getattr(own, name) for name in ("images", "image_wh", *SOURCE_FIELDS)})


def capped_by_area(merged: Detections, given: Detections, cap: int) -> Detections:
    """`merged`, which is by image and best first, with at most `cap` rows for each tile of `given`."""
    views, (images, places) = _views(given)[1], merged.images.unique(return_inverse=True)
    views = views[torch.isin(views.images, images)]
    tiles = torch.searchsorted(images, views.images).bincount(cast(Tensor, views.share), len(images)).ceil()
    ranks = torch.arange(len(merged)) - torch.searchsorted(merged.images, merged.images)
    return merged[ranks < cap * tiles[places]]


def _views(d: Detections) -> tuple[Tensor, Detections]:
    """Each row's view, numbered from 0, and one row of each view."""
    images, sources = (ids.unique(return_inverse=True)[1] for ids in (d.images, cast(Tensor, d.sources)))
    keys, places = (images * len(d) + sources).unique(return_inverse=True)
    return places, d[torch.zeros_like(keys).scatter(0, places, torch.arange(len(d)))]
