"""Improving the boxes that a results file holds for some images."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from softer_iou.data.images import count_pages
from softer_iou.detectors import InputImage
from softer_iou.errors import UserError
from softer_iou.evaluation import open_results, tie_to_files
from softer_iou.inference.predictor import Predictor, check_given
from softer_iou.inference.video import VIDEO_SUFFIXES
from softer_iou.postprocess import Detections


def improve_stored(
    predictor: Predictor, results: Sequence[Path], files: Sequence[Path], class_map: Mapping[str, str]
) -> Callable[[np.ndarray, Path], Detections]:
    """A function from the pixels and the path of one of `files` to its boxes in `results`, improved.

    Args:
        results: one file, or one for each detector of an ensemble.
        class_map: added to those that the run keeps.
    """
    run = predictor.run
    run.check_sources(len(results))
    _check_order([path.name for path in results], [name for name, _ in run.sources])
    tied = [
        tie_to_files(open_results(path), files, run.class_names, {**own, **class_map}, run.data)
        for path, own in zip(results, run.class_maps, strict=True)
    ]

    def improve(rgb: np.ndarray, file: Path) -> Detections:
        if file.suffix.lower() in VIDEO_SUFFIXES or count_pages(file) > 1:
            raise UserError(f"{file} has several frames, and a results file is matched to single images.")
        height, width = rgb.shape[:2]
        parts = [each.detections(file, width=width, height=height) for each in tied]
        detections = Detections.join_sources(parts) if run.sources else parts[0]
        check_given(detections, predictor.pipeline)
        if run.detector is None:
            return predictor.finish(detections, (width, height))
        output = run.judge_other_boxes(detections, InputImage(rgb))
        return predictor.finish(output.candidates, (width, height), output.context)

    return improve


def _check_order(given: list[str], fitted: list[str]) -> None:
    """Each detector has its own weight and habits, so files that are plainly swapped are refused."""
    if given != fitted and sorted(given) == sorted(fitted):
        raise UserError(f"Give the results files in the order of the fit: {', '.join(fitted)}.")
