"""GossipNet, from the description in "Learning non-maximum suppression" (Hosang et al. 2017)."""

import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.nn.removers.scene import THRESHOLDS, Scene, own_width, pair_width

_STATE, _CODE, _BLOCKS = 128, 32, 4


class _Block(nn.Module):
    """Each box hears from its neighbours, and keeps the loudest of each message."""

    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.Linear(_STATE, _CODE)
        # One layer on the two codes and the pair's, split so that each code is multiplied only once.
        self.as_listener, self.as_speaker, self.pair = (nn.Linear(_CODE, _CODE) for _ in range(3))
        self.message = nn.Linear(_CODE, _CODE)
        self.expand = nn.Linear(_CODE, _STATE)

    def forward(self, state: Tensor, pairs: Tensor, neighbours: Tensor) -> Tensor:
        code = F.relu(self.reduce(state))
        joined = (
            self.pair(pairs)
            + self.as_listener(code)[:, None]
            + F.embedding(neighbours, self.as_speaker(code))
        )
        # An empty place repeats the box itself, which leaves the maximum as it is.
        return state + self.expand(F.relu(self.message(F.relu(joined)).max(1).values))


class GossipNet(nn.Module):
    def __init__(self, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self.start = nn.Linear(own_width(inputs), _STATE)
        self.pair = nn.Sequential(nn.Linear(pair_width(inputs), _CODE), nn.ReLU())
        self.blocks = nn.ModuleList(_Block() for _ in range(_BLOCKS))
        self.out = nn.Sequential(
            nn.ReLU(), nn.Linear(_STATE, _STATE), nn.ReLU(), nn.Linear(_STATE, THRESHOLDS)
        )

    def forward(self, scene: Scene) -> Tensor:
        pairs = scene.pairs.where(scene.present[..., None], scene.pairs[:, :1])
        state, pairs = self.start(scene.own), self.pair(pairs)
        for block in self.blocks:
            state = block(state, pairs, scene.neighbours)
        return self.out(state)
