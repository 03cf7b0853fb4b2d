"""The duplicate-removal network of "Relation Networks for Object Detection" (Hu et al. 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.nn.removers.scene import THRESHOLDS, Scene, own_width

_WIDTH, _HEADS, _GEOMETRY = 128, 16, 64


def _waves(values: Tensor, width: int) -> Tensor:
    """Each value's sines and cosines at `width / 2` wavelengths, joined along the last axis."""
    angles = values[..., None] / 1000 ** torch.linspace(0, 1, width // 2 + 1)[:-1]
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


class Relation(nn.Module):
    """One layer of attention whose weights depend on the boxes' relative geometry."""

    def __init__(self, inputs: tuple[str, ...], feature_width: int = 0) -> None:
        super().__init__()
        self.rank = nn.Linear(_WIDTH, _WIDTH)
        self.own = nn.Linear(own_width(inputs), _WIDTH)
        self.feature = nn.Linear(feature_width, _WIDTH) if feature_width else None
        self.geometry = nn.Linear(_GEOMETRY, _HEADS)
        self.query_key_value = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.out = nn.Linear(_WIDTH, THRESHOLDS)
        nn.init.constant_(self.geometry.bias, 1.0)

    def forward(self, scene: Scene) -> Tensor:
        x = self.rank(_waves(scene.rank[:, None], _WIDTH)) + self.own(scene.own)
        if self.feature is not None and scene.features is not None:
            features = F.normalize(scene.features.nan_to_num(), dim=1)
            x = x + self.feature(F.dropout(features, 0.5, self.training))
        shift, ratio = scene.offsets.split(2, 2)
        geometry = torch.cat([shift.abs().clamp(min=1e-3).log(), ratio], 2)
        gate = self.geometry(_waves(10 * geometry, _GEOMETRY // 4)).clamp(min=1e-6).log()

        query, key, value = self.query_key_value(x).chunk(3, 1)
        key, value = (F.embedding(scene.neighbours, t).unflatten(2, (-1, _HEADS)) for t in (key, value))
        logits = (query.view_as(key[:, 0])[:, None] * key).sum(2) * (_HEADS / _WIDTH) ** 0.5 + gate
        attention = logits.masked_fill(~scene.present[..., None], -torch.inf).softmax(1)
        return self.out(F.relu(x + (attention[:, :, None] * value).sum(1).flatten(1)))
