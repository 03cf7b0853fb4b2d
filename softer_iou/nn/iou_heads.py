"""The heads that read one grid pooled over the box, and the layers that all heads share.

Shapes: N boxes, C channels, and a grid of S × S cells. `pooled` is (N, C, S, S), `classes` (N,), and
`geometry` (N, 6), from `box_geometry`. Corner deltas move an edge in tenths of the box's side.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.ops.geometry import sides

GEOMETRY = 6  # the width of `box_geometry`
_USUAL_SIDE = 100  # pixels
_BORDER_DECAY = 8  # per side of the box between its edge and the image's
IOU_PRIOR_LOGIT = 0.85  # an untrained head predicts an IoU of 0.7


class IoUOutput(NamedTuple):
    """What a head predicts. All but the first are None where the head does not regress boxes.

    Attributes:
        raw_iou: (N,), which the head's `iou` turns into the box's IoU.
        deltas, log_var: (N, 4) corner deltas to a better box, and the logarithm of their variance.
        next_raw_iou: (N,) likewise for that better box.
        line_log_probs: (N, 4, L) the band head's belief that each edge lies on each of its lines.
    """

    raw_iou: Tensor
    deltas: Tensor | None = None
    log_var: Tensor | None = None
    next_raw_iou: Tensor | None = None
    line_log_probs: Tensor | None = None


def box_geometry(boxes: Tensor, image_wh: Tensor) -> Tensor:
    """(N, 6): each box's log size, and how near each edge is to the border of its (N, 2) image.

    An object that the border cuts off ends there, which the features cannot show.
    """
    size = sides(boxes).clamp(min=1)
    to_border = torch.cat([boxes[:, :2], image_wh - boxes[:, 2:]], 1).clamp(min=0) / size
    return torch.cat([(size[:, :2] / _USUAL_SIDE).log(), 2 * (-_BORDER_DECAY * to_border).exp()], 1)


def normalized(x: Tensor, width: int) -> Tensor:
    """(..., width) with a mean of 0 and a variance of 1 along the last axis."""
    return F.layer_norm(x, (width,))


def hidden_layer(inputs: int, outputs: int) -> nn.Linear:
    """A layer that keeps its input's variance."""
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight, a=1)
    nn.init.zeros_(layer.bias)
    return layer


def output_layer(inputs: int, outputs: int, bias: float = 0.0) -> nn.Linear:
    """A layer that starts by giving nearly `bias`."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=1e-3)
    nn.init.constant_(layer.bias, bias)
    return layer


def per_class(num_classes: int, width: int) -> nn.Embedding:
    """A vector for each class, zero at first. Name it `class_*`, so that new classes reset it."""
    return nn.Embedding.from_pretrained(torch.zeros(num_classes, width), freeze=False)


def with_neighbours(lines: Tensor) -> Tensor:
    """(..., n, width) to (..., n, 3·width): each line beside the one before and the one after."""
    padded = F.pad(lines, (0, 0, 1, 1))
    return torch.cat([padded[..., :-2, :], lines, padded[..., 2:, :]], -1)


class LogitIoU(nn.Module):
    """A head that predicts the logit of an IoU, and learns it by cross-entropy."""

    @staticmethod
    def iou(raw: Tensor) -> Tensor:
        return raw.sigmoid()

    @staticmethod
    def iou_loss(raw: Tensor, true_iou: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(raw, true_iou, reduction="sum")


class FcHead(nn.Module):
    """IoU-Net's head (Jiang et al. 2018): two layers, and smooth L1 on IoU 0.5 to 1 rescaled to -1 to 1."""

    regresses, levels_finer = False, 0

    def __init__(self, channels: int, size: int, num_classes: int, fc_dim: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = hidden_layer(channels * size**2, fc_dim), hidden_layer(fc_dim, fc_dim)
        self.class_iou = output_layer(fc_dim, num_classes)

    def forward(self, pooled: Tensor, classes: Tensor, geometry: Tensor) -> IoUOutput:
        x = F.relu(self.fc2(F.relu(self.fc1(pooled.flatten(1))))).float()
        with torch.autocast(x.device.type, enabled=False):
            return IoUOutput(self.class_iou(x).gather(1, classes[:, None])[:, 0])

    @staticmethod
    def iou(raw: Tensor) -> Tensor:
        return (0.75 + raw / 4).clamp(0, 1)

    @staticmethod
    def iou_loss(raw: Tensor, true_iou: Tensor) -> Tensor:
        return F.smooth_l1_loss(raw, 4 * (true_iou - 0.75), reduction="sum")


class EdgeHead(LogitIoU):
    """Finds each edge among the columns or rows of the pooled grid, then judges the box and the moved box.

    All cells share their weights, and so do all lines, which is why it learns from far fewer boxes than
    `FcHead`. An edge is a distribution over lines: its mean moves the box, and its shape informs σ and IoU.

    Args:
        size, margin: the grid's cells a side, and the share of the box's side that it reaches past each edge.
    """

    regresses, levels_finer = True, 1
    WIDTH = 64
    PRIOR_DECAY = 0.6  # of a line's logit, per corner delta between it and the edge

    def __init__(self, channels: int, size: int, num_classes: int, fc_dim: int, margin: float) -> None:
        super().__init__()
        width = self.WIDTH
        self.cell, self.centre = nn.Linear(channels, width), nn.Linear(channels, 2 * width)
        self.position = nn.Parameter(torch.zeros(size, size, width))
        self.class_cell, self.class_state = per_class(num_classes, width), per_class(num_classes, fc_dim)
        self.columns, self.rows = nn.Linear(6 * width, width), nn.Linear(6 * width, width)
        self.fc1, self.fc2 = hidden_layer(2 * size * width, fc_dim), hidden_layer(fc_dim, fc_dim)
        self.geometry = nn.Linear(GEOMETRY, fc_dim)
        self.line, self.hint = nn.Linear(3 * width, width), nn.Linear(fc_dim, 2 * width)
        self.edge_pred, self.shift_pred = output_layer(width, 4), output_layer(fc_dim, 4)
        self.shape = nn.Linear(12, fc_dim)
        self.log_var_pred, self.iou_pred = output_layer(fc_dim, 4), output_layer(fc_dim, 2, IOU_PRIOR_LOGIT)
        # Each line's distance from x1, y1, x2 and y2, in corner deltas.
        centres = 10 * ((torch.arange(size) + 0.5) / size * (1 + 2 * margin) - margin)
        self.distances: Tensor
        self.register_buffer("distances", centres - torch.tensor([[0.0], [0], [10], [10]]), persistent=False)
        self.prior = nn.Parameter(torch.zeros(4, size))

    def forward(self, pooled: Tensor, classes: Tensor, geometry: Tensor) -> IoUOutput:
        lines = self._lines(pooled, classes)
        state = self.fc1(lines.flatten(1)) + self.class_state(classes) + self.geometry(geometry)
        state = F.relu(self.fc2(F.relu(state)))
        hints = torch.stack(self.hint(state).chunk(2, 1), 1)
        lines, state = F.relu(self.line(with_neighbours(lines)) + hints[:, :, None]).float(), state.float()
        with torch.autocast(state.device.type, enabled=False):
            logits, offsets = torch.cat(self.edge_pred(lines).chunk(2, 3), 1).unbind(3)
            weights = (logits + self.prior - self.PRIOR_DECAY * self.distances.abs()).softmax(2)
            places = self.distances + offsets
            mean = (weights * places).sum(2)
            spread = (weights * (places - mean[..., None]).abs()).sum(2)
            deltas = mean + self.shift_pred(state)
            shape = torch.cat([deltas.detach().abs(), spread, 3 * weights.amax(2)], 1)
            state = F.relu(state + self.shape(shape))
            raw_iou, next_raw_iou = self.iou_pred(state).unbind(1)
            return IoUOutput(raw_iou, deltas, self.log_var_pred(state), next_raw_iou)

    def _lines(self, pooled: Tensor, classes: Tensor) -> Tensor:
        """(N, 2, size, WIDTH): the columns and the rows, seen in the light of the box's class and centre."""
        size = len(self.position)
        x = F.layer_norm(pooled.permute(0, 2, 3, 1), (size, size, self.cell.in_features))
        middle = slice(size // 3, size - size // 3)
        gain, shift = self.centre(x[:, middle, middle].mean((1, 2)))[:, None, None].chunk(2, 3)
        shift = shift + self.class_cell(classes)[:, None, None]
        cells = F.relu(torch.addcmul(shift + self.position, self.cell(x), 1 + gain))
        lines = [
            layer(with_neighbours(torch.cat([cells.mean(axis), cells.amax(axis)], 2)))
            for axis, layer in ((1, self.columns), (2, self.rows))
        ]
        return F.relu(torch.stack(lines, 1))


class Classifier(nn.Module):
    """A second opinion on the class. It learns on the detector's candidates, where the hard cases are.

    Args:
        sees_scene: it also reads the mean feature of the whole image, and the box's geometry.
    """

    SIZE = 3

    def __init__(self, channels: int, num_classes: int, fc_dim: int, sees_scene: bool) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(channels * self.SIZE**2, fc_dim), nn.Linear(fc_dim, fc_dim)
        self.class_logits = output_layer(fc_dim, num_classes + 1)
        self.scene = nn.Linear(channels + GEOMETRY, fc_dim) if sees_scene else None

    def forward(self, pooled: Tensor, scene: Tensor | None) -> Tensor:
        """Logits of each class and, last, of the background. `scene` is (N, C + 6), if it sees one."""
        x = self.fc1(normalized(pooled.flatten(1), self.fc1.in_features))
        if self.scene is not None:
            x = x + self.scene(scene)
        x = F.relu(self.fc2(F.relu(x))).float()
        with torch.autocast(x.device.type, enabled=False):
            return self.class_logits(x)
