"""Suppression."""

import torch
from torch import Tensor


def rank(
    boxes: Tensor, scores: Tensor, images: Tensor | None = None, max_output: int | None = None
) -> Tensor:
    """Rows by image, then best first."""
    rows = (boxes.isfinite().all(1) & scores.isfinite()).nonzero()[:, 0]
    rows = rows[scores[rows].argsort(descending=True, stable=True)]
    images = torch.zeros_like(rows) if images is None else images[rows]
    images, order = images.sort(stable=True)
    rows = rows[order]
    if max_output is not None:
        rows = rows[torch.arange(len(rows)) - torch.searchsorted(images, images) < max_output]
    return rows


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
    """Greedy NMS."""
    from torchvision.ops import nms as reference

    zeros = torch.zeros(len(boxes), dtype=torch.int64)
    images = zeros if images is None else images
    groups = images * 2**32 + (zeros if classes is None else classes)
    kept = torch.full((len(boxes),), torch.nan)
    for rows in groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()):
        rows = rows[reference(boxes[rows].float(), scores[rows].float(), iou_threshold)]
        kept[rows] = scores[rows].float()
    return rank(boxes, kept, images, max_output)
