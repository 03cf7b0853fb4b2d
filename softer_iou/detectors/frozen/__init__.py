"""An IoU branch on the feature maps of a frozen model: its training, its file and its use."""

from softer_iou.detectors.frozen.heads import HEADS_FILE, load_heads, read_heads
from softer_iou.detectors.frozen.settings import HeadSettings
from softer_iou.detectors.frozen.training import CANDIDATES_FILE, train_heads

__all__ = ["CANDIDATES_FILE", "HEADS_FILE", "HeadSettings", "load_heads", "read_heads", "train_heads"]
