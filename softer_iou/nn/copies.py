"""Finding the candidates that nearly repeat a better one, so that the IoU branch judges each place once."""

import torch
from torch import Tensor

from softer_iou.ops.geometry import pairwise_iou

MOST_GROUPED = 3000  # grouping compares every pair, which for more boxes costs more than judging them all
_ROUNDS = 3


def group_copies(boxes: Tensor, scores: Tensor, groups: Tensor, min_iou: float) -> tuple[Tensor, Tensor]:
    """Choose leaders among (n, 4) boxes, so that every other box overlaps one by more than `min_iou`.

    In each round, the open boxes that no better open box overlaps become leaders, and close their copies.
    Boxes still open after the last round lead too. This runs on any device, and in ONNX.

    Args:
        groups: (n,) only boxes with equal entries can be copies of each other.

    Returns:
        The rows (k,) of the leaders, and (n,) which of them each box overlaps most.
    """
    rows = torch.arange(boxes.shape[0], device=boxes.device)
    ious = pairwise_iou(boxes, boxes) * (groups[:, None] == groups)
    ious = torch.where(rows[:, None] == rows, 2.0, ious)  # also a box without an area leads itself
    near = (ious > min_iou).float()
    beaten = near * ((scores > scores[:, None]) | ((scores == scores[:, None]) & (rows < rows[:, None])))
    leads, is_open = torch.zeros_like(scores), torch.ones_like(scores)
    for _ in range(_ROUNDS):
        leads = leads + is_open * ((beaten * is_open).sum(1) == 0)
        is_open = ((near * leads).sum(1) == 0).float()
    leaders = (leads + is_open).nonzero()[:, 0]
    # The extra column lets an image without boxes through.
    return leaders, torch.cat([ious[:, leaders], -torch.ones_like(scores)[:, None]], 1).argmax(1)
