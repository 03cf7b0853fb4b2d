"""Running a predictor over image files, folders and video, into pictures and one results file."""

import logging
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from softer_iou.data import IMAGE_SUFFIXES, read_image
from softer_iou.errors import UserError
from softer_iou.evaluation.results import result_entries, results_writer
from softer_iou.files import atomic_write
from softer_iou.inference.drawing import draw_detections
from softer_iou.inference.predictor import Predictor
from softer_iou.progress import progress_bar

logger = logging.getLogger(__name__)

RESULTS = "predictions.json"
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The named files, and the images and videos under the named folders, but not earlier output."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        for file in sorted(path.rglob("*")):
            inner = file.relative_to(path)
            hidden = any(part.startswith(".") for part in inner.parts)
            drawn = file.parent != path and (file.parent / RESULTS).exists()
            if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not (
                hidden or drawn or file.is_dir()
            ):
                files.append(file)
    if not files:
        raise UserError(f"no images or videos in {', '.join(map(str, paths))}")
    return list(dict.fromkeys(files))


def fresh_folder(wanted: Path | None, default: Path) -> Path:
    """An empty folder: `wanted`, or else `default` with the first number that is free."""
    if wanted is None:
        choices = (default if n == 1 else default.with_name(f"{default.name}-{n}") for n in count(1))
        wanted = next(folder for folder in choices if not folder.exists())
    elif wanted.exists() and any(wanted.iterdir()):
        raise UserError(f"{wanted} is not empty, and nothing is overwritten: choose another --output")
    return wanted


def predict_files(
    predictor: Predictor, files: Sequence[Path], output: Path, pictures: bool = True
) -> list[Path]:
    """Write the results and a picture or video per file. Returns the files that could not be read."""
    failed, taken = [], set[str]()
    with results_writer(output / RESULTS) as write, progress_bar() as bar:
        task = bar.add_task("predicting", total=len(files), note="")
        for file in files:
            names = (file.stem if n == 1 else f"{file.stem}-{n}" for n in count(1))
            name = next(name for name in names if name.casefold() not in taken)
            taken.add(name.casefold())
            handle = _video if file.suffix.lower() in VIDEO_SUFFIXES else _image
            try:
                for entries in handle(predictor, file, name, output if pictures else None):
                    write(entries)
            except UserError as error:
                logger.error("%s", error)
                failed.append(file)
            except KeyboardInterrupt:
                logger.error("Stopped at %s; the results before it are kept.", file)
                return [*failed, *files[files.index(file) :]]
            bar.advance(task)
    return failed


def _detect(
    predictor: Predictor, rgb: np.ndarray, draw: bool, **keys: Any
) -> tuple[list[dict[str, Any]], Any]:
    found, names = predictor(rgb), predictor.class_names
    entries = result_entries(found, [keys.pop("image_id")], range(len(names)), names)
    return [entry | keys for entry in entries], draw_detections(rgb, found, names) if draw else None


def _image(
    predictor: Predictor, file: Path, name: str, output: Path | None
) -> Iterator[list[dict[str, Any]]]:
    entries, picture = _detect(
        predictor, read_image(file), output is not None, image_id=name, file_name=str(file)
    )
    if output:
        with atomic_write(output / f"{name}.jpg") as target:
            picture.save(target, "JPEG", quality=92, subsampling=0)
    yield entries


def _video(
    predictor: Predictor, file: Path, name: str, output: Path | None
) -> Iterator[list[dict[str, Any]]]:
    if not file.is_file():  # OpenCV would take the name as a URL or a pattern
        raise UserError(f"Cannot use the video {file}: there is no such file")
    capture, writer = cv2.VideoCapture(str(file.resolve())), None
    try:
        for frame in count():
            ok, bgr = capture.read()
            if not ok:
                break
            keys = {"image_id": f"{name}/{frame}", "file_name": str(file), "frame": frame}
            entries, picture = _detect(
                predictor, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), output is not None, **keys
            )
            if output:
                codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), round(capture.get(cv2.CAP_PROP_FPS), 2) or 25
                writer = writer or cv2.VideoWriter(str(output / f"{name}.mp4"), codec, rate, picture.size)
                if not writer.isOpened():
                    raise UserError(f"Cannot write a video for {file}: use --no-pictures")
                writer.write(cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR))
            yield entries
        if frame == 0:
            raise UserError(
                f"Cannot use the video {file}: it is empty, damaged, or in a codec that OpenCV lacks"
            )
        if frame < 0.9 * (stated := capture.get(cv2.CAP_PROP_FRAME_COUNT)):  # containers only estimate it
            logger.warning("%s states %d frames, and only the first %d could be read.", file, stated, frame)
    finally:
        capture.release()
        if writer is not None:
            writer.release()
