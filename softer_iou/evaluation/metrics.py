"""All the metrics of one result, and their table."""

from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import paired_change, resample
from softer_iou.evaluation.coco import METRICS, CocoEvaluator, mean_percent, summarize
from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.truth import Truth
from softer_iou.evaluation.voc import VOC_METRICS, voc_ap
from softer_iou.postprocess import Detections

_HEADINGS = {"VOC_AP_11point": "VOC 11-pt", "VOC_AP_area": "VOC area"}
_MOST_ROWS = 100  # with more classes, the table leaves out those without labels


def evaluate(detections: Detections, dataset: Dataset) -> dict[str, Any]:
    """Score `detections`, whose `images` index `dataset.images` and whose `classes` index its classes.

    Returns AP, AP50, AP75, AP90, APs, APm and APl from 0 to 100, and on VOC data the devkit's
    VOC_AP_11point and VOC_AP_area; `per_class`, the same by class name; the `split` and its number of
    `images`; and `max_detections`, the cap per image and class of the COCO metrics. A metric is None where
    there is no labelled object to find.
    """
    truth = Truth(dataset)
    labelled = np.unique(truth.classes)
    precision = CocoEvaluator(truth).precision(detections, labelled)
    overall = summarize(precision)
    per_class: list[dict[str, Any]] = [dict.fromkeys(METRICS) for _ in range(truth.num_classes)]
    for column, index in enumerate(labelled):
        per_class[index] = summarize(precision[:, :, column])
    if dataset.format == "voc":
        for name, by_class in zip(VOC_METRICS, voc_ap(detections, truth).T, strict=True):
            overall[name] = mean_percent(by_class)
            for metrics, value in zip(per_class, by_class, strict=True):
                metrics[name] = mean_percent(np.array([value]))
    return {
        **overall,
        "split": dataset.split,
        "images": len(dataset.images),
        "max_detections": truth.cap,
        "per_class": dict(zip(dataset.class_names, per_class, strict=True)),
    }


def compare(baseline: Detections, detections: Detections, dataset: Dataset) -> dict[str, Any]:
    """The `baseline_AP`, the `change` in AP from it, and that change's paired 95% `interval`."""
    truth, weights = Truth(dataset), resample(len(dataset.images))
    before, after = (Matches.of(each, truth).ap(weights) for each in (baseline, detections))
    if np.isnan(before[0]):
        raise UserError(f"The split {dataset.split!r} has no labelled object to compare two results on.")
    change, interval = paired_change(before, after)
    return {"baseline_AP": float(before[0]), "change": change, "interval": interval}


def format_ap(value: float | None) -> str:
    """A metric to one decimal, or a dash where it does not exist."""
    return "-" if value is None else f"{value:.1f}"


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print the result of `evaluate` as a table, with the mean over classes last, and what was scored."""
    names = [name for name in (*METRICS, *VOC_METRICS) if name in metrics]
    table = Table(box=None, pad_edge=False)
    table.add_column("class", overflow="fold")
    for name in names:
        table.add_column(_HEADINGS.get(name, name), justify="right", no_wrap=True)
    for label, values in metrics["per_class"].items():
        if values["AP"] is not None or len(metrics["per_class"]) <= _MOST_ROWS:
            table.add_row(Text(label), *(format_ap(values[name]) for name in names))
    table.add_row("all classes", *(format_ap(metrics[name]) for name in names), style="bold")
    Console().print(table)
    print(
        f"On {metrics['images']} images of the split {metrics['split']!r}, counting at most "
        f"{metrics['max_detections']} detections per image and class."
    )
