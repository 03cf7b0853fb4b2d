"""The datasets that a config names: a folder given with `--data`, or sets registered with Detectron2."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from softer_iou.data import Dataset, ImageRecord, load_dataset, load_training_splits
from softer_iou.data.images import inspect_image
from softer_iou.errors import UserError


def training_sets(cfg: CfgNode, split: str | None = None) -> tuple[Dataset, list[Dataset]]:
    """The set to train on, and the sets to score."""
    if path := cfg.MODEL.SOFTER_IOU.DATA:
        train, val = load_training_splits(path)
        return train, [val if split in (None, "val") else load_dataset(path, split)]
    parts = [registered(name) for name in _names(cfg.DATASETS.TRAIN, "TRAIN")]
    images = [image for part in parts for image in part.with_classes(parts[0].class_names).images]
    return replace(parts[0], images=images), scoring_sets(cfg, split) if split or cfg.DATASETS.TEST else []


def scoring_sets(cfg: CfgNode, split: str | None = None, trained_on: str = "") -> list[Dataset]:
    """The sets to score. Without `--data`, `split` is the name of a registered set.

    In the dataset that the model was `trained_on`, `val` is what training held out.
    """
    if path := cfg.MODEL.SOFTER_IOU.DATA:
        held_out = path == trained_on and split in (None, "val")
        return [load_training_splits(path)[1] if held_out else load_dataset(path, split)]
    return [registered(name) for name in ([split] if split else _names(cfg.DATASETS.TEST, "TEST"))]


def _names(names: Sequence[str], key: str) -> Sequence[str]:
    if not names:
        raise UserError(f"the config names no DATASETS.{key}: give a dataset with --data PATH")
    return names


def registered(name: str) -> Dataset:
    """A set from Detectron2's catalog."""
    if name not in DatasetCatalog:
        raise UserError(
            f"no dataset is registered as {name}: register it in a --plugin file, or give --data PATH"
        )
    metadata = MetadataCatalog.get(name)
    location = metadata.get("json_file") or metadata.get("dirname")
    if location and "://" not in str(location) and not Path(location).exists():
        raise UserError(f"{name} is expected at {location}: set DETECTRON2_DATASETS, or give --data PATH")
    if metadata.get("dirname") and metadata.get("split"):  # Detectron2's VOC loader fails on current NumPy
        dataset = load_dataset(metadata.dirname, metadata.split)
        return replace(dataset.with_classes(metadata.get("thing_classes", dataset.class_names)), split=name)

    dicts = DatasetCatalog.get(name)  # this fills the metadata in
    class_names = tuple(metadata.get("thing_classes", ()))
    if not class_names:
        raise UserError(f"{name} has no class names: set MetadataCatalog.get({name!r}).thing_classes")
    own_ids = {index: own for own, index in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    areas = _stated_areas(metadata.get("json_file"))
    images = [_record(entry, index, areas) for index, entry in enumerate(dicts)]
    for image in images:
        if not ((image.classes >= 0) & (image.classes < len(class_names))).all():
            raise UserError(f"{image.path} in {name} has a category_id outside 0 to {len(class_names) - 1}")
    return Dataset(
        images, class_names, tuple(own_ids.get(i, i) for i in range(len(class_names))), "coco", name
    )


def _stated_areas(json_file: str | None) -> dict[tuple[Any, ...], float]:
    """COCO's `area` by image id and box. AP by size needs it, and Detectron2's loader drops it."""
    labels = json.loads(Path(PathManager.get_local_path(json_file)).read_bytes()) if json_file else {}
    return {(a["image_id"], *a["bbox"]): a["area"] for a in labels.get("annotations", ()) if "area" in a}


def _record(entry: dict[str, Any], index: int, areas: dict[tuple[Any, ...], float]) -> ImageRecord:
    path, image_id = Path(entry["file_name"]), entry.get("image_id", index)
    width, height = inspect_image(path).upright
    if (entry.get("width", width), entry.get("height", height)) != (width, height):
        raise UserError(
            f"{path} is {width}×{height}, and its dataset states another size: correct the labels"
        )
    labels = entry.get("annotations", [])
    corners = [BoxMode.convert(list(map(float, a["bbox"])), a["bbox_mode"], BoxMode.XYXY_ABS) for a in labels]
    boxes = np.array(corners, np.float64).reshape(-1, 4)
    # Detectron2 has moved keypoints to pixel centres; records hold them as COCO does.
    points = [
        (np.reshape(a["keypoints"], (-1, 3)) - (0.5, 0.5, 0)).ravel().tolist()
        for a in labels
        if "keypoints" in a
    ]
    return ImageRecord(
        id=image_id,
        path=path,
        width=width,
        height=height,
        boxes=boxes,
        classes=np.array([a["category_id"] for a in labels], np.int64),
        crowd=np.array([a.get("iscrowd", 0) for a in labels], bool),
        difficult=np.zeros(len(labels), bool),
        areas=np.array(
            [
                areas.get((image_id, *a["bbox"]), np.prod(box[2:] - box[:2]))
                for a, box in zip(labels, boxes, strict=True)
            ]
        ),
        segmentations=[a.get("segmentation") for a in labels],
        keypoints=points if len(points) == len(labels) else None,
    )


def check_labels(cfg: CfgNode, dataset: Dataset) -> None:
    """Refuse, before training, a set that lacks the masks or keypoints that the model learns."""
    for on, field in ((cfg.MODEL.MASK_ON, "segmentations"), (cfg.MODEL.KEYPOINT_ON, "keypoints")):
        for image in dataset.images if on else ():
            values = getattr(image, field) or [None] * len(image.crowd)
            if not all(value or crowd for value, crowd in zip(values, image.crowd, strict=True)):
                raise UserError(f"the model learns {field}, and an object in {image.path} has none")
