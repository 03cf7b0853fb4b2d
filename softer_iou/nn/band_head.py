"""The band head, which looks for each edge of an object among fine lines around the box's edge.

Shapes: N boxes, C channels of the pyramid, and L lines in each of the bands that `bands.py` describes.
Edges come in the order x1, y1, x2, y2, and distances are in corner deltas.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.nn.bands import CELLS, FINE_CHANNELS, LINES, REACH
from softer_iou.nn.iou_heads import (
    GEOMETRY,
    IOU_PRIOR_LOGIT,
    IoUOutput,
    LogitIoU,
    hidden_layer,
    normalized,
    output_layer,
    per_class,
    with_neighbours,
)
from softer_iou.ops.host import constant

_LINE_WIDTH = 48
_SPACING = 2 * REACH / LINES
_INWARD = (1.0, 1.0, -1.0, -1.0)  # the sign of a move of each edge into the box
_LOGIT_GAIN, _SHIFT_GAIN = 3.0, 0.3  # how fast these two outputs learn, beside the others
_ORIGIN, _SUMMARY = 4, 14  # the widths of `_describe_origins` and `_summarize`


def line_targets(deltas: Tensor) -> Tensor:
    """(N, 4, L) weights that share each of (N, 4) moves between its two nearest lines."""
    places = _line_places(deltas.device)
    inward = (deltas * constant(_INWARD, deltas)).clamp(places[:1], places[-1:])
    return (1 - (inward[..., None] - places).abs() / _SPACING).clamp(min=0)


def _line_places(device: torch.device) -> Tensor:
    """(L,): how far inside the box's edge each line is."""
    return (torch.arange(LINES, device=device) + 0.5) * _SPACING - REACH


class BandHead(LogitIoU):
    """Finds each edge in its band, then judges the box and the moved box.

    An edge is a distribution over lines: its mean moves the box, and its shape informs σ and both IoUs.
    All cells of a band share their weights, and so do all lines of all bands.
    """

    regresses, levels_finer = True, 1

    def __init__(self, channels: int, num_classes: int, fc_dim: int) -> None:
        super().__init__()
        fine, width, quarter = FINE_CHANNELS, _LINE_WIDTH, -(-fc_dim // 4)
        self.inside, self.facts = nn.Linear(2 * channels, fc_dim), nn.Linear(GEOMETRY + _ORIGIN, fc_dim)
        self.class_state = per_class(num_classes, fc_dim)
        self.modulation = nn.Linear(fc_dim, 2 * fine)
        self.cell = nn.Parameter(torch.randn(4 * fine, fine) / fine**0.5)  # a matrix for each edge
        self.position = nn.Parameter(torch.zeros(4, LINES * CELLS * fine))
        self.line1, self.line2 = nn.Linear(6 * fine, width), nn.Linear(3 * width, width)
        self.edge = nn.Linear(LINES * width, quarter)
        self.fc1, self.fc2 = hidden_layer(fc_dim, fc_dim), nn.Linear(fc_dim, fc_dim)
        self.hint = nn.Linear(fc_dim, 4 * width)
        self.line_pred, self.shift_pred = output_layer(width, 2), output_layer(fc_dim, 4)
        self.prior = nn.Parameter(torch.zeros(4, LINES))
        self.summary, self.fc3 = nn.Linear(_SUMMARY, fc_dim), hidden_layer(fc_dim, 2 * quarter)
        self.log_var_pred = output_layer(2 * quarter, 4)
        self.iou_pred = output_layer(2 * quarter, 2, IOU_PRIOR_LOGIT)

    def forward(
        self, bands: Tensor, inside: Tensor, classes: Tensor, geometry: Tensor, origins: Tensor
    ) -> IoUOutput:
        """Judge N boxes.

        Args:
            bands: from `FineMap.pool_bands`.
            inside: (N, C, 3, 3) the pyramid, pooled over the box.
            geometry, origins: (N, 6) from `box_geometry`, and (N, 2) as in `Samples`.
        """
        fc_dim = self.fc1.in_features
        inside = torch.cat([inside.mean((2, 3)), inside[:, :, 1, 1]], 1)
        state = self.inside(normalized(inside, self.inside.in_features)) + self.class_state(classes)
        state = state + self.facts(torch.cat([geometry, _describe_origins(origins)], 1))
        lines = self._lines(bands, state)
        state = state + self.edge(lines.flatten(2)).flatten(1)[:, :fc_dim]
        state = normalized(state + self.fc2(F.relu(self.fc1(normalized(state, fc_dim)))), fc_dim)
        hints = torch.stack(self.hint(state).chunk(4, 1), 1)
        lines = F.relu(self.line2(with_neighbours(lines)) + hints[:, :, None])
        with torch.autocast(state.device.type, enabled=False):
            return self._predict(lines.float(), state.float())

    def _lines(self, bands: Tensor, state: Tensor) -> Tensor:
        """(N, 4, L, width): the lines, seen in the light of what the box holds."""
        gain, shift = self.modulation(F.relu(state))[:, None, None].chunk(2, 3)
        cells = (bands.flatten(1, 3) @ self.cell.view(4, FINE_CHANNELS, FINE_CHANNELS)).view_as(bands)
        position = self.position.view(4, 1, LINES, CELLS, FINE_CHANNELS).to(cells.dtype)
        cells = torch.addcmul(shift, cells, 1 + gain).add_(position).relu_()
        lines = torch.cat([cells.mean(3), cells.amax(3)], 3).transpose(0, 1)
        return F.relu(normalized(self.line1(with_neighbours(lines)), _LINE_WIDTH))

    def _predict(self, lines: Tensor, state: Tensor) -> IoUOutput:
        logits, offsets = self.line_pred(lines).unbind(3)
        places = _line_places(lines.device)
        log_probs = (_LOGIT_GAIN * logits + self.prior - places.abs()).log_softmax(2)
        weights, places = log_probs.exp(), places + offsets
        mean = (weights * places).sum(2)
        spread = (weights * (places - mean[..., None]).abs()).sum(2)
        inward = mean + _SHIFT_GAIN * self.shift_pred(state)
        summary = _summarize(inward.detach().abs(), spread, weights.amax(2))
        state = F.relu(self.fc3(F.relu(state + self.summary(summary))))
        raw_iou, next_raw_iou = self.iou_pred(state).unbind(1)
        deltas = inward * constant(_INWARD, inward)
        return IoUOutput(raw_iou, deltas, self.log_var_pred(state), next_raw_iou, log_probs)


def _describe_origins(origins: Tensor) -> Tensor:
    """(N, 4), each of about unit size: the origin is known, the score, the shake, and there is no shake."""
    scores, shakes = origins.unbind(1)
    scores = scores.clamp(0.01, 0.999)
    columns = [torch.ones_like(scores), (scores / (1 - scores)).log() / 3, 15 * shakes, (-40 * shakes).exp()]
    return torch.where(shakes[:, None] >= 0, torch.stack(columns, 1), 0.0)


def _summarize(moves: Tensor, spreads: Tensor, peaks: Tensor) -> Tensor:
    """(N, 14), from (N, 4) each. The logit of an IoU is nearly linear in the log of the summed errors."""
    totals = torch.stack([moves.sum(1) + 0.3, spreads.sum(1) + 0.1], 1)
    return torch.cat([moves, spreads, 3 * peaks, totals.log()], 1)
