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
    predictor: Predictor, results: Path, files: Sequence[Path], class_map: Mapping[str, str]
) -> Callable[[np.ndarray, Path], Detections]:
    """A function from the pixels and the path of one of `files` to its boxes in `results`, improved.

    Args:
        class_map: added to the one that the run keeps.
    """
    run = predictor.run
    tied = tie_to_files(
        open_results(results), files, run.class_names, {**run.class_map, **class_map}, run.data
    )

    def improve(rgb: np.ndarray, file: Path) -> Detections:
        if file.suffix.lower() in VIDEO_SUFFIXES or count_pages(file) > 1:
            raise UserError(f"{file} has several frames, and a results file is matched to single images.")
        height, width = rgb.shape[:2]
        detections = tied.detections(file, width=width, height=height)
        check_given(detections, predictor.pipeline)
        if run.detector is None:
            return predictor.finish(detections, (width, height))
        output = run.judge_other_boxes(detections, InputImage(rgb))
        return predictor.finish(output.candidates, (width, height), output.context)

    return improve
