"""Masks and keypoints: checking their labels, and their COCO results and AP."""

import contextlib
import io
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from softer_iou.data import Dataset, ImageRecord
from softer_iou.errors import UserError
from softer_iou.evaluation import max_detections
from softer_iou.files import write_text

logger = logging.getLogger(__name__)

Entry = dict[str, Any]
_COCO_KEYPOINTS = 17
_MEAN_OKS_SIGMA = 0.067  # over COCO's keypoints


def check_shapes(cfg: CfgNode, training: Dataset | None, to_score: Sequence[Dataset]) -> None:
    """Refuse masks and keypoints that do not fit the model or their images, and their lack in `training`."""
    count, sigmas = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, cfg.TEST.KEYPOINT_OKS_SIGMAS
    has_views = cfg.MODEL.SOFTER_IOU.TILE or cfg.MODEL.SOFTER_IOU.FLIP
    if has_views and to_score and (cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON):
        raise UserError("tiles and flips merge boxes only: add MODEL.MASK_ON False MODEL.KEYPOINT_ON False")
    if cfg.MODEL.KEYPOINT_ON and to_score and len(sigmas) not in (0, count):
        raise UserError(f"TEST.KEYPOINT_OKS_SIGMAS has {len(sigmas)} values for {count} keypoints")
    for on, field in ((cfg.MODEL.MASK_ON, "segmentations"), (cfg.MODEL.KEYPOINT_ON, "keypoints")):
        if on and training and (image := _first_lacking(training, field)):
            raise UserError(f"the model learns {field}, and an object in {image.path} has none")
    for image in (image for dataset in (training, *to_score) if dataset for image in dataset.images):
        for points in filter(None, image.keypoints or () if cfg.MODEL.KEYPOINT_ON else ()):
            if len(points) != 3 * count:
                raise UserError(
                    f"an object in {image.path} has {len(points) // 3} keypoints, and "
                    f"MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS is {count}"
                )
        for shape in filter(None, image.segmentations or () if cfg.MODEL.MASK_ON else ()):
            if not _is_mask_for(shape, image):
                raise UserError(f"a mask in {image.path} is neither polygons nor an RLE of the image's size")


def _first_lacking(dataset: Dataset, field: str) -> ImageRecord | None:
    """An image with an object, other than a crowd, that has no value for `field`."""
    for image in dataset.images:
        values = getattr(image, field) or [None] * len(image.crowd)
        if not all(value or crowd for value, crowd in zip(values, image.crowd, strict=True)):
            return image
    return None


def _is_mask_for(shape: Any, image: ImageRecord) -> bool:
    if not isinstance(shape, dict):
        return all(hasattr(xy, "__len__") and len(xy) >= 6 and len(xy) % 2 == 0 for xy in shape)
    counts = shape.get("counts")
    covers = sum(counts) == image.height * image.width if isinstance(counts, list) else bool(counts)
    return covers and list(shape.get("size", ())) == [image.height, image.width]


def encode_shapes(instances: Instances) -> list[Entry]:
    """One image's masks and keypoints in COCO's form, with `category_id` as the class index."""
    instances = instances.to("cpu")
    pairs = zip(instances.pred_classes.tolist(), instances.scores.tolist(), strict=True)
    entries: list[Entry] = [{"category_id": index, "score": score} for index, score in pairs]
    for row, entry in enumerate(entries):
        if instances.has("pred_masks"):
            encoded = rle.encode(np.asfortranarray(instances.pred_masks[row].numpy().astype(np.uint8)))
            entry["segmentation"] = {"size": encoded["size"], "counts": encoded["counts"].decode()}
        if instances.has("pred_keypoints"):
            entry["keypoints"] = (instances.pred_keypoints[row].numpy() - (0.5, 0.5, 0)).ravel().tolist()
    return entries


def score_shapes(
    per_image: list[list[Entry]], dataset: Dataset, folder: Path, oks_sigmas: Sequence[float] = ()
) -> dict[str, float]:
    """Write the results under the dataset's own ids, and return AP for each kind that the labels have."""
    entries = [entry | {"image_id": index} for index, own in enumerate(per_image) for entry in own]
    named = [
        e
        | {
            "image_id": dataset.images[e["image_id"]].id,
            "category_id": dataset.category_ids[e["category_id"]],
        }
        for e in entries
    ]
    write_text(folder / "coco_shapes_results.json", json.dumps(named))
    metrics: dict[str, float] = {}
    for key, field, kind in (
        ("segmentation", "segmentations", "segm"),
        ("keypoints", "keypoints", "keypoints"),
    ):
        if not entries or key not in entries[0]:
            continue
        if image := _first_lacking(dataset, field):
            logger.info("There is no %s AP, since an object in %s has no %s.", kind, image.path, key)
        else:
            results = [{name: e[name] for name in ("image_id", "category_id", "score", key)} for e in entries]
            ap, ap50, ap75 = _coco_ap(dataset, _labels(dataset, key), results, kind, oks_sigmas)
            metrics |= {f"{kind}_AP": ap, f"{kind}_AP50": ap50, f"{kind}_AP75": ap75}
            logger.info("%s: AP %.1f, AP50 %.1f, AP75 %.1f", kind, ap, ap50, ap75)
    return metrics


def _labels(dataset: Dataset, key: str) -> list[Entry]:
    labels: list[Entry] = []
    for index, image in enumerate(dataset.images):
        for row, shape in enumerate(
            (image.segmentations if key == "segmentation" else image.keypoints) or ()
        ):
            x1, y1, x2, y2 = image.boxes[row].tolist()
            if shape:
                labels.append({
                    "id": len(labels) + 1, "image_id": index, "category_id": int(image.classes[row]),
                    "bbox": [x1, y1, x2 - x1, y2 - y1], "area": float(image.areas[row]),
                    "iscrowd": int(image.crowd[row]), key: shape,
                    "num_keypoints": int(np.count_nonzero(shape[2::3])) if key == "keypoints" else 0,
                })  # fmt: skip
    return labels


def _coco_ap(
    dataset: Dataset, labels: list[Entry], results: list[Entry], kind: str, oks_sigmas: Sequence[float]
) -> list[float]:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": i, "height": x.height, "width": x.width} for i, x in enumerate(dataset.images)],
            "categories": [{"id": index} for index in range(len(dataset.class_names))],
            "annotations": labels,
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), kind)
        count = len(results[0].get("keypoints", ())) // 3
        if not oks_sigmas and count not in (0, _COCO_KEYPOINTS):
            oks_sigmas = [_MEAN_OKS_SIGMA] * count
            logger.info(
                "TEST.KEYPOINT_OKS_SIGMAS is empty, so each keypoint has COCO's mean, %s.", oks_sigmas[0]
            )
        if (cap := max_detections(dataset)) > 100 or kind == "segm":
            evaluation.params.maxDets = [cap]
        if oks_sigmas:
            evaluation.params.kpt_oks_sigmas = np.array(oks_sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, :, 0, -1]  # by IoU threshold, recall and class
    parts = precision, precision[0], precision[5]  # all thresholds, 0.5 and 0.75
    return [100 * float(part[part >= 0].mean()) if (part >= 0).any() else 0.0 for part in parts]
