"""The corrector: a small network that learns a detector's habits from its boxes alone.

Shapes:
    n boxes, M members, F features, P proposed moves.

It is an ensemble. Each member learns without one fold of the images, so it can be judged on that fold, and
their mean is what is used afterwards. All lengths are shares of the box or of the image, so resizing an image
does not change its correction.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.ops.geometry import paired_iou, sides
from softer_iou.ops.neighbours import summarize_neighbours

# The optional fields that it can read.
INPUTS = ("box_std", "pred_iou", "next_boxes", "next_std", "next_iou", "next_scores", "sources")
MAX_SOURCES = 16

_OUTWARD, _FAR_BORDER = torch.tensor([-1.0, -1, 1, 1]), torch.tensor([0.0, 0, 1, 1])  # of each edge
_TYPICAL_LOG_STD = -2.7  # of an edge, in sides of its box
_SHARE_UNIT, _IMAGE_UNIT, _MOVE_UNIT = 0.03, 0.006, 0.5  # what an output of 1 does to an edge
_SECOND_SCORE_WEIGHT = 0.3
_BOX_LOSS_WEIGHT, _STD_LOSS_WEIGHT = 15.0, 0.1
_TIGHTNESS = 4  # the power of the IoU in the box's loss, which favours boxes that can become exact


class Evidence(NamedTuple):
    """All that the corrector knows of each box. Every tensor has the same leading axes, (n,) or (M, n)."""

    features: Tensor  # (F,), each within a few units of 0
    classes: Tensor
    start: Tensor  # (4,) the best box so far: the second regression, or else the detector's own
    moves: Tensor  # (4, P) pixels: into the image, and back to the detector's box
    prior: Tensor  # the best score so far
    image_sides: Tensor  # (4,) the image's width, height, width and height

    def select(self, rows: Tensor) -> "Evidence":
        return Evidence(*(column[rows] for column in self))


class Correction(NamedTuple):
    """What the corrector makes of each box."""

    boxes: Tensor
    log_std: Tensor  # of each edge, in sides of the box
    iou_logit: Tensor  # of the corrected box's IoU with its object, if it has one
    score_logit: Tensor  # of the share of IoU thresholds from 0.5 to 0.95 at which it is a hit


def gather_evidence(columns: Mapping[str, Tensor], inputs: tuple[str, ...]) -> Evidence:
    """The evidence on the boxes in `columns`, which are those of `Detections`, with `image_wh`.

    `inputs` names the optional fields to read.
    """
    boxes, scores = columns["boxes"].float(), columns["scores"].float().clamp(1e-4, 1)
    given = {name: columns[name].float() for name in inputs}
    image_sides = torch.cat([columns["image_wh"].float()] * 2, 1)
    size = sides(boxes).clamp(min=1e-3)
    gaps = _FAR_BORDER - boxes * _OUTWARD / image_sides
    start, prior = given.get("next_boxes", boxes), scores
    features = [_logit(scores) / 3, 2 * scores[:, None], (size / image_sides)[:, :2].log()]
    features += [(size[:, :1] / size[:, 1:2]).log(), 2 * gaps]
    features += [2 * (-sharpness * gaps.clamp(min=0)).exp() for sharpness in (100, 15)]
    features += [(given[name] / size).log() for name in ("box_std", "next_std") if name in given]
    features += [_logit(given[name]) for name in ("pred_iou", "next_iou") if name in given]
    moves = [gaps.clamp(max=0) * _OUTWARD * image_sides]
    if "next_scores" in given:
        second = given["next_scores"].clamp(1e-4, 1)
        prior = prior ** (1 - _SECOND_SCORE_WEIGHT) * second**_SECOND_SCORE_WEIGHT
        features.append(_logit(second) / 3)
    if (iou := given.get("next_iou", given.get("pred_iou"))) is not None:
        prior = prior * iou.clamp(0.01, 1).square()
    if "next_boxes" in given:
        moves.append(boxes - start)
        features += [10 * moves[-1] / size * _OUTWARD, 10 * moves[-1].abs() / size]
    images = columns["images"]
    if "sources" in given:  # each detector has habits of its own, and its own boxes as neighbours
        images = images * MAX_SOURCES + columns["sources"]
        features.append(3.0 * (given["sources"][:, None] == torch.arange(MAX_SOURCES)))
    neighbours = summarize_neighbours(start, prior, columns["classes"], images)
    features += [5 * neighbours[:, :4], 2 * (1 + neighbours[:, 4:]).log()]
    table = torch.cat(features, 1).nan_to_num().clamp(-8, 8)
    return Evidence(table, columns["classes"], start, torch.stack(moves, 2), prior, image_sides)


def _logit(probabilities: Tensor) -> Tensor:
    safe = probabilities.clamp(1e-4, 1 - 1e-4)
    return (safe / (1 - safe)).log()[..., None]


class Corrector(nn.Module):
    """M two-layer networks, computed together. Untrained, it changes no box and no score.

    Args:
        num_features, num_moves: F and P of the evidence.
        num_classes: other class ids count as one more class.
        members: M.
        width: of each member's layers.
    """

    def __init__(self, num_features: int, num_moves: int, num_classes: int, members: int, width: int) -> None:
        super().__init__()
        outputs = 4 + 4 + 2 + 4 * num_moves

        def weights(inputs: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(members, inputs, width).uniform_(-1, 1) / inputs**0.5)

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(members, *shape))

        self.first, self.class_bias = weights(num_features), zeros(num_classes + 1, width)
        self.second, self.first_bias, self.second_bias = weights(width), zeros(1, width), zeros(1, width)
        self.output, self.output_bias, self.image_shift = (
            zeros(width, outputs),
            zeros(1, outputs),
            zeros(1, 4),
        )
        self.mean_features: Tensor
        self.register_buffer("mean_features", torch.zeros(num_features))

    def forward(self, evidence: Evidence) -> Correction:
        """Each member's correction, (M, n, ...), of the same n boxes or of n boxes of its own."""
        members, unknown = len(self.first), self.class_bias.shape[1] - 1
        classes = evidence.classes.clamp(-1, unknown) % (unknown + 1)
        class_bias = F.embedding(
            classes + (unknown + 1) * torch.arange(members)[:, None], self.class_bias.flatten(0, 1)
        )
        hidden = F.silu((evidence.features - self.mean_features) @ self.first + self.first_bias + class_bias)
        hidden = hidden + F.silu(torch.baddbmm(self.second_bias, hidden, self.second))
        outputs = torch.baddbmm(self.output_bias, hidden, self.output)
        shares, log_std, logits, gates = outputs.split([4, 4, 2, outputs.shape[2] - 10], 2)
        start, limits = evidence.start, evidence.image_sides
        moved = (
            start
            + _SHARE_UNIT * shares * sides(start)
            + _IMAGE_UNIT * self.image_shift * limits
            + _MOVE_UNIT * (gates.unflatten(2, (4, gates.shape[2] // 4)) * evidence.moves).sum(3)
        )
        if not self.training:  # no edge is moved out of the image, or further out
            moved = moved.maximum(start.clamp(max=0)).minimum(start.maximum(limits))
        score_logit = logits[..., 1] + _logit(evidence.prior)[..., 0]
        return Correction(moved, log_std + _TYPICAL_LOG_STD, logits[..., 0] + 1, score_logit)


def correction_losses(
    correction: Correction, gt_boxes: Tensor, is_near: Tensor, confidence: Tensor
) -> Tensor:
    """Each box's loss.

    Args:
        gt_boxes: the objects that the boxes fit best. They count only where `is_near` is 1.
        confidence: from 0 to 1. AP is decided by the confident boxes, so their edges count most.
    """
    iou = paired_iou(correction.boxes, gt_boxes)
    true_iou, boxes = iou.detach(), correction.boxes.detach()
    error = (boxes - gt_boxes).abs() / sides(boxes).clamp(min=1e-3)
    # The likelihood of a Laplace distribution, whose scale is σ / √2.
    loss_std = (2**0.5 * error.clamp(max=1) * (-correction.log_std).exp() + correction.log_std).sum(-1)
    loss_iou = F.binary_cross_entropy_with_logits(correction.iou_logit, true_iou, reduction="none")
    hit_share = (2 * true_iou - 0.9).clamp(0, 1) * is_near
    loss_score = F.binary_cross_entropy_with_logits(correction.score_logit, hit_share, reduction="none")
    loss_box = confidence * (1 - iou**_TIGHTNESS)
    return is_near * (_BOX_LOSS_WEIGHT * loss_box + _STD_LOSS_WEIGHT * loss_std + loss_iou) + loss_score
