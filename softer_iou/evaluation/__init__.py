"""Scoring detections against a dataset: COCO and VOC metrics, and results files."""

from softer_iou.evaluation.metrics import compare, evaluate, print_metrics
from softer_iou.evaluation.results import Results, open_results, write_results
from softer_iou.evaluation.tie import TiedResults, read_results, tie_results, tie_to_files
from softer_iou.evaluation.truth import max_detections

__all__ = [
    "Results",
    "TiedResults",
    "compare",
    "evaluate",
    "max_detections",
    "open_results",
    "print_metrics",
    "read_results",
    "tie_results",
    "tie_to_files",
    "write_results",
]
