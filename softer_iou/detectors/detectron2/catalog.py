"""The datasets that a config names: a folder given with `--data`, or sets registered with Detectron2."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from softer_iou.data import Dataset, ImageRecord, list_splits, load_dataset, load_training_splits
from softer_iou.data.holdout import HELD_OUT_SPLITS, has_objects, select
from softer_iou.data.images import find_white_level, inspect_image
from softer_iou.data.policy import FittedImages, plan_splits, scoring_split
from softer_iou.errors import UserError

logger = logging.getLogger(__name__)


def named_splits(cfg: CfgNode) -> list[str | None]:
    """The splits to train, tune and report on; None where the config leaves one to the split policy."""
    return [cfg.MODEL.SOFTER_IOU.SPLITS[role] or None for role in ("TRAIN", "TUNE", "REPORT")]


def training_sets(
    cfg: CfgNode, split: str | None = None, earlier: FittedImages | None = None
) -> tuple[Dataset, list[Dataset]]:
    """The set to train on, and the sets to score: without its pictures, or those learned on `earlier`."""
    if path := cfg.MODEL.SOFTER_IOU.DATA:
        names, is_frozen = named_splits(cfg), cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR
        if any(names) or (is_frozen and set(list_splits(path)) == set(HELD_OUT_SPLITS)):  # `val` is divided
            plan = plan_splits(path, train=names[0], tune=names[1], report=names[2], learn="required")
            train, val = cast(Dataset, plan.train), plan.tuning
        else:
            train, val = load_training_splits(path)
        if split in (None, "val"):
            return train, [_unseen(val, earlier)]
    else:
        parts = [registered(name) for name in _names(cfg.DATASETS.TRAIN, "TRAIN")]
        images = [image for part in parts for image in part.with_classes(parts[0].class_names).images]
        train = replace(parts[0], images=images)
    scored = split or cfg.DATASETS.TEST
    return train, scoring_sets(cfg, split, FittedImages.of(train) | earlier) if scored else []


def scoring_sets(cfg: CfgNode, split: str | None = None, fitted: FittedImages | None = None) -> list[Dataset]:
    """The sets to score, without the pictures of `fitted` unless `split` asks for the training set itself.

    Without `--data`, `split` is the name of a registered set.
    """
    if path := cfg.MODEL.SOFTER_IOU.DATA:
        return [_unseen(scoring_split(path, split, fitted=fitted), None)]
    if split in cfg.DATASETS.TRAIN:
        logger.warning("These are the model's training images: their scores say nothing of new ones.")
        fitted = None
    names = [split] if split else _names(cfg.DATASETS.TEST, "TEST")
    if not split and (both := [name for name in names if name in cfg.DATASETS.TRAIN]):
        raise UserError(
            f"{both[0]} is in DATASETS.TRAIN and DATASETS.TEST, and scores on training images say nothing of "
            f"new ones: name another set, or ask for this one with --split {both[0]}"
        )
    return [_unseen(registered(name), fitted) for name in names]


def _unseen(dataset: Dataset, fitted: FittedImages | None) -> Dataset:
    """`dataset` without the pictures of `fitted`. It must keep some objects."""
    unseen = dataset if fitted is None else select(dataset, ~fitted.holds(dataset))
    learned = len(dataset.images) - len(unseen.images)
    if not has_objects(unseen):
        cause = f"outside the {learned} images that the model learns on" if learned else "at all"
        raise UserError(
            f"{dataset.split!r} has no labelled object {cause}, so it cannot be scored: name other images "
            "with --split, --data or DATASETS.TEST"
        )
    if learned:
        logger.info("%d images of %r are left out, as the model learns on them.", learned, dataset.split)
    return unseen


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
    ids = tuple(own_ids.get(index, index) for index in range(len(class_names)))
    return Dataset(images, class_names, ids, "coco", name, find_white_level(image.path for image in images))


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
