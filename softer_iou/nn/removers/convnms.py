"""ConvNMS, after "A convnet for non-maximum suppression" (Hosang et al. 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou import ops
from softer_iou.nn.removers.scene import THRESHOLDS, Scene, own_width

_GRID, _CELLS_PER_SIDE, _WIDTH = 11, 8, 64
_NMS_THRESHOLDS = (0.3, 0.5, 0.7, 1.0)


class ConvNMS(nn.Module):
    """Convolutions on maps of the scores that survive greedy NMS, and on a map of IoUs.

    A cell is an eighth of the box's side, so each box has its own grid, computed at its centre only.
    """

    def __init__(self, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self.scores = nn.Linear(_GRID**2 * len(_NMS_THRESHOLDS), _WIDTH)  # 11×11 on the score maps
        self.overlaps = nn.Linear(_GRID**2, _WIDTH)  # 1×1 on the cell's IoU with the 11×11 around it
        self.own = nn.Linear(own_width(inputs) + len(_NMS_THRESHOLDS), _WIDTH)
        self.out = nn.Sequential(
            nn.Linear(3 * _WIDTH, 2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, 2 * _WIDTH), nn.ReLU(),
            nn.Linear(2 * _WIDTH, THRESHOLDS),
        )  # fmt: skip

    def forward(self, scene: Scene) -> Tensor:
        survives = torch.zeros(len(scene.boxes), len(_NMS_THRESHOLDS))
        for column, threshold in enumerate(_NMS_THRESHOLDS):
            survives[ops.nms(scene.boxes, scene.prior, threshold, scene.group), column] = 1
        x, y = (
            ((scene.offsets[..., :2] * _CELLS_PER_SIDE).round() + _GRID // 2)
            .clamp(0, _GRID - 1)
            .long()
            .unbind(2)
        )
        others = scene.present & (scene.neighbours != scene.neighbours[:, :1])
        scores = (survives * scene.prior[:, None])[scene.neighbours]
        values = torch.cat([scores, (scene.overlaps * scene.better)[..., None]], 2) * others[..., None]
        cells = (y * _GRID + x)[..., None].expand_as(values)
        maps = values.new_zeros(len(values), _GRID**2, values.shape[2]).scatter_reduce_(
            1, cells, values, "amax"
        )
        parts = self.scores(maps[..., :-1].flatten(1)), self.overlaps(maps[..., -1])
        return self.out(F.relu(torch.cat([*parts, self.own(torch.cat([scene.own, survives], 1))], 1)))
