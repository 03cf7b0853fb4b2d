"""What every remover sees: each candidate, and its few most telling neighbours."""

from functools import cached_property

import torch
from torch import Tensor

from softer_iou import ops
from softer_iou.ops.geometry import paired_iou, sides

MAX_CANDIDATES = 2000  # per image; the worst are dropped
NEIGHBOURS = 16  # per candidate, itself included
THRESHOLDS = 10  # a remover answers for each of COCO's IoU thresholds
_MIN_OVERLAP = 0.2
_EMPTY_SIDE = 1e-3  # stands for the side of a box that has none


def own_width(inputs: tuple[str, ...]) -> int:
    """The width of `Scene.own` with these optional fields."""
    return 5 + 2 * ("pred_iou" in inputs) + 2 * ("box_std" in inputs)


def pair_width(inputs: tuple[str, ...]) -> int:
    """The width of `Scene.pairs`."""
    return 8 + own_width(inputs)


class Scene:
    """The candidates of one image or several, by image, class and then `prior`.

    Args:
        boxes: (n, 4) x1, y1, x2, y2 in pixels.
        scores, classes, images: (n,) each.
        box_std, pred_iou, features: (n, 4), (n,) and (n, width); give those that the network reads.

    Attributes:
        rows: each candidate's row in the arguments. Rows that are not finite are left out.
        prior: the score that a remover corrects: s·q² where it reads the predicted IoU, else s.
        group_sizes: the lengths of the runs that share an image and a class.
        neighbours, present: (n, NEIGHBOURS) indices of boxes in the same group, and which places are filled.
            The first is the box itself; the others overlap it by more than 0.2 and have the largest
            IoU·√prior, so that the boxes that could suppress it are among them.
    """

    def __init__(
        self,
        boxes: Tensor,
        scores: Tensor,
        classes: Tensor,
        images: Tensor,
        box_std: Tensor | None = None,
        pred_iou: Tensor | None = None,
        features: Tensor | None = None,
    ) -> None:
        prior = scores.float().clamp(1e-6, 1)
        if pred_iou is not None:
            prior = prior * pred_iou.float().nan_to_num().clamp(0.01, 1).square()
        rows = ops.rank(boxes, prior.where(scores.isfinite(), torch.nan), images, MAX_CANDIDATES)
        rows = rows[classes[rows].argsort(stable=True)]
        self.rows = rows = rows[images[rows].argsort(stable=True)]
        self.scores, self.prior = scores[rows].float(), prior[rows]
        self.box_std, self.pred_iou, self.features = (
            None if column is None else column[rows].float() for column in (box_std, pred_iou, features)
        )
        # Places keep their precision, for boxes far from the origin; only differences become float32.
        self.boxes = boxes[rows]
        self.centre, size = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2, sides(self.boxes)[:, :2].float()
        self.size = size.where(size > 0, _EMPTY_SIDE)
        keys = torch.stack([images[rows], classes[rows]], 1)
        self.group = (keys != torch.cat([keys[:1], keys[:-1]])).any(1).cumsum(0)
        self.group_sizes = self.group.bincount()
        self.rank = torch.arange(len(keys)) - (self.group_sizes.cumsum(0) - self.group_sizes)[self.group]
        self.neighbours, self.present = self._find_neighbours()

    def _find_neighbours(self) -> tuple[Tensor, Tensor]:
        own = torch.arange(len(self.rows))
        neighbours, present = (
            own[:, None].repeat(1, NEIGHBOURS),
            torch.zeros(len(own), NEIGHBOURS, dtype=torch.bool),
        )
        start = 0
        for size in self.group_sizes.tolist():
            span, count = slice(start, start + size), min(size, NEIGHBOURS)
            overlap = paired_iou(self.boxes[span, None], self.boxes[span]).float()
            best = (
                (overlap * (overlap > _MIN_OVERLAP) * self.prior[span].sqrt()).fill_diagonal_(2).topk(count)
            )
            neighbours[span, :count], present[span, :count] = best.indices + start, best.values > 0
            start += size
        return neighbours.where(present, own[:, None]), present

    @cached_property
    def own(self) -> Tensor:
        """(n, own_width): score, rank and shape, then what σ and the predicted IoU say. All are near ±1."""
        columns = [self.prior * 2 - 1, self.scores.logit(1e-4) / 3, self.rank.log1p() / 2 - 1]
        columns += [self.size.log().mean(1) - 4.5, (self.size[:, 0] / self.size[:, 1]).log()]
        if self.pred_iou is not None:
            columns += [self.pred_iou * 6 - 4, self.pred_iou.logit(1e-3) - 1]
        if self.box_std is not None:
            relative = (self.box_std / self.size.repeat(1, 2)).log() + 2.5
            columns += [relative.mean(1), relative.amax(1)]
        return torch.stack(columns, 1).nan_to_num().clamp(-8, 8)

    @cached_property
    def overlaps(self) -> Tensor:
        """(n, NEIGHBOURS) IoU, 0 in empty places."""
        return paired_iou(self.boxes[:, None], self.boxes[self.neighbours]).float() * self.present

    @cached_property
    def better(self) -> Tensor:
        """(n, NEIGHBOURS): whether the neighbour comes before the box."""
        return self.neighbours < self.neighbours[:, :1]

    @cached_property
    def offsets(self) -> Tensor:
        """(n, NEIGHBOURS, 4): the neighbour's centre in widths and heights, and its log size ratios."""
        size = self.size[:, None]
        shift = (self.centre[self.neighbours] - self.centre[:, None]).float() / size
        return torch.cat([shift, (self.size[self.neighbours] / size).log()], 2)

    @cached_property
    def pairs(self) -> Tensor:
        """(n, NEIGHBOURS, pair_width): the geometry of each pair, and how the two candidates differ."""
        shift, ratio = self.offsets.split(2, 2)
        columns = [
            self.overlaps * 4 - 2,
            self.better * 2.0 - 1,
            self.prior[self.neighbours] * 2 - 1,
            shift.norm(dim=2) * 4,
        ]
        difference = self.own[self.neighbours] - self.own[:, None]
        return torch.cat([torch.stack(columns, 2), shift.abs() * 4, ratio * 2, difference * 2], 2)
