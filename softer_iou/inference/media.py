"""Running a predictor over image files, folders and video, into pictures and one results file."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from softer_iou.data.folders import Folders
from softer_iou.data.images import IMAGE_SUFFIXES, ImageError, count_pages, read_image
from softer_iou.errors import UserError
from softer_iou.evaluation.results import result_entries, results_writer
from softer_iou.files import FolderInUse, claim_folder, is_empty
from softer_iou.inference.album import Album, Names, was_drawn
from softer_iou.inference.drawing import draw_detections
from softer_iou.inference.video import VIDEO_SUFFIXES, read_frames
from softer_iou.postprocess import Detections
from softer_iou.progress import progress_bar

if TYPE_CHECKING:
    from softer_iou.inference.predictor import Predictor

logger = logging.getLogger(__name__)

RESULTS = "predictions.json"

# Pictures that cannot be decoded. They are reported, so that no part of a folder is passed over in silence.
_UNREADABLE_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".jxl", ".nef", ".orf", ".psd", ".raf", ".rw2", ".tga",
})  # fmt: skip


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The named files, and the images and videos under the named folders, but not earlier output."""
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES | _UNREADABLE_SUFFIXES
    files = []
    for path in paths:
        if path.is_dir():
            inside = [file for file in Folders().walk(path) if file.suffix.lower() in suffixes]
            files += [file for file in inside if file.parent == path or not _is_output(file)]
        else:
            files.append(path)
    if not files:
        raise UserError(f"no images or videos in {', '.join(map(str, paths))}")
    return list(dict.fromkeys(files))


@contextmanager
def fresh_folder(wanted: Path | None, default: Path) -> Iterator[Path]:
    """Claim an empty folder: `wanted`, or else `default` with the first number that is free."""
    numbered = (default if n == 1 else default.with_name(f"{default.name}-{n}") for n in count(1))
    for folder in [wanted] if wanted else (each for each in numbered if not each.exists()):
        with ExitStack() as stack:
            try:
                stack.enter_context(claim_folder(folder))
            except FolderInUse:
                if wanted:
                    raise
                continue
            if is_empty(folder):
                yield folder
                return
    raise UserError(f"{wanted} is not empty, and nothing is overwritten: choose another --output")


def predict_files(
    predictor: "Predictor",
    files: Sequence[Path],
    output: Path,
    pictures: bool = True,
    improve: Callable[[np.ndarray, Path], Detections] | None = None,
) -> list[Path]:
    """Write `RESULTS`, and a picture or video for each file, to `output`.

    What was found before a file failed, or before the work was stopped, is kept.

    Args:
        improve: In the predictor's place, a function from a file's pixels and path to its detections.

    Returns:
        The files that were not read to their end, or whose picture could not be written.
    """
    failed, names, crash, classes = [], Names(), None, predictor.class_names
    with results_writer(output / RESULTS) as write, progress_bar() as bar:
        task = bar.add_task("predicting", total=len(files), note="")
        for index, file in enumerate(files):
            name = names.take(file.stem)
            try:
                with Album(file, output, name, names) as album:
                    for frame, rgb in _frames(file, predictor.run.white_level):
                        found = improve(rgb, file) if improve else predictor(rgb)
                        keys = _keys(file, name, frame)
                        entries = result_entries(found, [keys["image_id"]], range(len(classes)), classes)
                        write(entry | keys for entry in entries)
                        if pictures:
                            album.add(frame, draw_detections(rgb, found, classes))
            except UserError as error:
                logger.error("%s", error)
                failed.append(file)
            except (KeyboardInterrupt, RuntimeError, MemoryError) as error:
                logger.error("Stopped at %s; the results before it are kept.", file)
                failed, crash = [*failed, *files[index:]], error
                break
            bar.advance(task)
    if isinstance(crash, Exception):
        raise crash
    return failed


def _frames(file: Path, white_level: int) -> Iterator[tuple[int | None, np.ndarray]]:
    """A file's RGB pixels, with their frame or page number; None for an image's first or only page."""
    if file.suffix.lower() in _UNREADABLE_SUFFIXES:
        raise ImageError(file, f"{file.suffix} files are not read; save it as JPEG, PNG or TIFF")
    if file.suffix.lower() in VIDEO_SUFFIXES:
        yield from enumerate(read_frames(file))
        return
    yield None, read_image(file, white_level=white_level)
    for page in range(1, count_pages(file)):
        yield page, read_image(file, white_level=white_level, page=page)


def _keys(file: Path, name: str, frame: int | None) -> dict[str, Any]:
    """What a results entry says of where it was found."""
    if frame is None:
        return {"image_id": name, "file_name": str(file)}
    return {"image_id": f"{name}/{frame}", "file_name": str(file), "frame": frame}


def _is_output(file: Path) -> bool:
    return (file.parent / RESULTS).exists() and was_drawn(file)
