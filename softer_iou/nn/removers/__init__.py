"""Networks that remove duplicates: each rescores candidates so that one per object keeps a high score.

Each takes a `Scene` of n candidates and gives (n, THRESHOLDS) logits.
"""

from torch import nn

from softer_iou.nn.removers.convnms import ConvNMS
from softer_iou.nn.removers.gossipnet import GossipNet
from softer_iou.nn.removers.relation import Relation
from softer_iou.nn.removers.scene import Scene
from softer_iou.nn.removers.yesnet import YesNet

NETWORKS: dict[str, type[nn.Module]] = {
    "relation": Relation,
    "gossipnet": GossipNet,
    "convnms": ConvNMS,
    "yesnet": YesNet,
}

__all__ = ["NETWORKS", "Scene"]
