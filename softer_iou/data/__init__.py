"""COCO, VOC and YOLO datasets, read into one record type and checked. Imports no torch."""

from softer_iou.data.images import IMAGE_SUFFIXES, read_image
from softer_iou.data.loading import list_splits, load_dataset
from softer_iou.data.policy import load_training_splits
from softer_iou.data.records import Dataset, ImageRecord
from softer_iou.data.scenes import generate_scenes

__all__ = [
    "IMAGE_SUFFIXES",
    "Dataset",
    "ImageRecord",
    "generate_scenes",
    "list_splits",
    "load_dataset",
    "load_training_splits",
    "read_image",
]
