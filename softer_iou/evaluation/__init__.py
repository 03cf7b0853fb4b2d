"""Scoring detections against a dataset: COCO and VOC metrics, and the COCO results file."""

from softer_iou.evaluation.metrics import compare, evaluate, print_metrics
from softer_iou.evaluation.results import read_results, write_results
from softer_iou.evaluation.truth import max_detections

__all__ = ["compare", "evaluate", "max_detections", "print_metrics", "read_results", "write_results"]
