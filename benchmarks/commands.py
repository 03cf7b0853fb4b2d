"""What a user waits for: `predict` beside its network alone, and the first pipeline call ever."""

import os
import shutil
import subprocess
import sys
import tempfile
from fractions import Fraction
from functools import partial
from pathlib import Path

import cv2
from subjects import pictures
from timing import best_times, markdown_table, milliseconds

from softer_iou import Predictor
from softer_iou.data import read_image
from softer_iou.detectors import InputImage
from softer_iou.inference.media import find_files, predict_files
from softer_iou.inference.video import video_writer
from softer_iou.training.hardware import prepare_process

IMAGES = 48
_FIRST_CALL = """
import time
from softer_iou import Detections, Pipeline
boxes = Detections([[0, 0, 9, 9], [0, 0, 9, 8]], [0.9, 0.8], [0, 0], box_std=[[1] * 4] * 2)
start = time.perf_counter()
Pipeline("soft_nms | variance_vote | top(100)")(boxes)
print(time.perf_counter() - start)
"""


def _predict(predictor: Predictor, source: Path, draws: bool) -> None:
    with tempfile.TemporaryDirectory() as output:
        assert not predict_files(predictor, find_files([source]), Path(output), draws)


def run(path: Path, data: Path | None) -> str:
    """A Markdown table for one run, and a sentence."""
    prepare_process()
    predictor, rows = Predictor(path), []
    detector = predictor.run.detector_for(predictor.pipeline)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        records = pictures(data, folder, IMAGES)
        photos = [read_image(record.path) for record in records]
        frames = [cv2.resize(photo, (1280, 720)) for photo in photos]
        (folder / "photos").mkdir()
        for record in records:
            shutil.copy(record.path, folder / "photos")
        with video_writer(folder / "clip.mp4", Fraction(25)) as write:
            for frame in frames:
                write(frame)
        for name, source, arrays in [("A folder", "photos", photos), ("A 720p video", "clip.mp4", frames)]:
            works = [lambda arrays=arrays: [detector([InputImage(rgb)]) and None for rgb in arrays]]
            works += [partial(_predict, predictor, folder / source, draws) for draws in (False, True)]
            network, *whole = best_times(works, 0)
            rows.append(
                [name, milliseconds(network / len(arrays)), *(f"{t / network - 1:+.0%}" for t in whole)]
            )
        environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "numba")}
        first, later = (
            float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))
            for _ in range(2)
        )
    table = markdown_table(["Input", "The network, ms", "`predict --no-pictures`", "With pictures"], rows)
    return (
        f"{table}\n\nThe first pipeline call ever takes {first:.1f} s, and a later process's {later:.1f} s."
    )
