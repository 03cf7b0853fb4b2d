"""COCO results and AP for masks and keypoints."""

import contextlib
import io
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from softer_iou.data import Dataset
from softer_iou.files import write_text

logger = logging.getLogger(__name__)

Entry = dict[str, Any]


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
    for key, kind in (("segmentation", "segm"), ("keypoints", "keypoints")):
        labels = _labels(dataset, key)
        if labels and entries and key in entries[0]:
            results = [{name: e[name] for name in ("image_id", "category_id", "score", key)} for e in entries]
            ap, ap50, ap75 = _coco_ap(dataset, labels, results, kind, oks_sigmas)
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
        if oks_sigmas:
            evaluation.params.kpt_oks_sigmas = np.array(oks_sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return (100 * evaluation.stats[:3]).tolist()
