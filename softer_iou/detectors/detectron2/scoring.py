"""Evaluating a detector on a dataset, on one process or many."""

import json
import logging
from pathlib import Path
from typing import Any

from softer_iou.data import Dataset
from softer_iou.detectors import Output
from softer_iou.detectors.detectron2.classes import in_model_classes
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.masks import encode_shapes, score_shapes
from softer_iou.detectors.running import map_images
from softer_iou.evaluation import evaluate, print_metrics, write_results
from softer_iou.files import write_text
from softer_iou.modeling.config import stock_pipeline_spec
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.training import launch

logger = logging.getLogger(__name__)


def score_sets(detector: Detectron2Detector, datasets: list[Dataset], output: Path) -> dict[str, Any]:
    """Score each set under `output/inference`, and return the first one's metrics."""
    folder = output / "inference"
    metrics = [
        score(detector, each, folder / each.split if len(datasets) > 1 else folder) for each in datasets
    ]
    return metrics[0] if metrics else {}


def score(detector: Detectron2Detector, dataset: Dataset, folder: Path) -> dict[str, Any]:
    """Print the metrics of the detector's pipeline, beside plain NMS's AP, and write them and the results."""
    own_classes, dataset = dataset.class_names, in_model_classes(dataset, detector.class_names)
    pipeline, baseline = detector.heads.pipeline, Pipeline(stock_pipeline_spec(detector.cfg))
    has_shapes = detector.cfg.MODEL.MASK_ON or detector.cfg.MODEL.KEYPOINT_ON

    def finish(output: Output) -> tuple[Detections, Detections, list[dict[str, Any]]]:
        final = pipeline(output.candidates, output.context)
        shapes = encode_shapes(detector.masks_and_keypoints(output, final)) if has_shapes else []
        return (
            final.replace(voters=None, features=None).to("cpu"),
            baseline(output.candidates).replace(voters=None, features=None).to("cpu"),
            shapes,
        )

    logger.info("Scoring %d images of %s with: %s", len(dataset.images), dataset.split, pipeline)
    results = map_images(detector.views.around(detector.with_branch()), dataset, finish, detector.white_level)
    if not launch.is_first():
        return {}
    final, plain, shapes = (list(column) for column in zip(*results, strict=True))
    detections = Detections.join_images(final)
    write_results(folder / "coco_instances_results.json", detections, dataset)
    metrics = evaluate(detections, dataset)
    metrics["per_class"] = {name: row for name, row in metrics["per_class"].items() if name in own_classes}
    print_metrics(metrics)
    if has_shapes:
        metrics |= score_shapes(shapes, dataset, folder, detector.cfg.TEST.KEYPOINT_OKS_SIGMAS)
    metrics |= {"pipeline": str(pipeline)}
    if str(baseline) != str(pipeline):
        metrics["nms_AP"] = evaluate(Detections.join_images(plain), dataset)["AP"]
        gain = metrics["AP"] - metrics["nms_AP"]
        logger.info("AP %.1f, against %.1f with plain NMS (%+.1f).", metrics["AP"], metrics["nms_AP"], gain)
    write_text(folder / "metrics.json", json.dumps(metrics, indent=2))
    return metrics
