"""A recurrent filter after Yes-Net (Ma et al. 2017), whose paper gives no layer sizes."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence

from softer_iou.nn.removers.scene import THRESHOLDS, Scene, own_width, pair_width

_WIDTH = 64


class YesNet(nn.Module):
    """A GRU reads each class's boxes from the best down, each with its overlap with the better ones."""

    def __init__(self, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(own_width(inputs) + pair_width(inputs) + 3, _WIDTH), nn.ReLU())
        self.gru = nn.GRU(_WIDTH, _WIDTH)
        self.out = nn.Sequential(
            nn.Linear(2 * _WIDTH, 2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, THRESHOLDS)
        )

    def forward(self, scene: Scene) -> Tensor:
        above = scene.overlaps * scene.better
        most, nearest = above.max(1)
        rows = torch.arange(len(above))
        pressure = torch.stack(
            [most * 4 - 2, above.square().sum(1).log1p(), scene.overlaps.square().sum(1).log1p()], 1
        )
        x = self.embed(torch.cat([scene.own, scene.pairs[rows, nearest], pressure], 1))
        order = pack_sequence(list(rows.split(scene.group_sizes.tolist())), enforce_sorted=False)
        read = self.gru(order._replace(data=x[order.data]))[0].data
        return self.out(torch.cat([x, read[order.data.argsort()]], 1))
