"""Running a predictor over image files, folders and video, into pictures and one results file."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, count, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from softer_iou.data.folders import Folders
from softer_iou.data.images import IMAGE_SUFFIXES, ImageError, count_pages, read_image
from softer_iou.data.records import Format
from softer_iou.data.writing import DatasetWriter
from softer_iou.detectors.protocol import in_calls
from softer_iou.errors import UserError
from softer_iou.evaluation.results import result_entries, results_writer
from softer_iou.files import FolderInUse, claim_folder, is_empty
from softer_iou.inference.album import Album, Names, was_drawn
from softer_iou.inference.drawing import draw_detections
from softer_iou.inference.video import VIDEO_SUFFIXES, read_frames
from softer_iou.postprocess import Detections
from softer_iou.progress import in_background, progress_bar

if TYPE_CHECKING:
    from softer_iou.inference.predictor import Predictor

logger = logging.getLogger(__name__)

RESULTS, DATASET = "predictions.json", "dataset"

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
            files += [file for file in inside if _is_named(file, path) or not _is_output(file)]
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


class _Frame(NamedTuple):
    """An image, page or frame on its way. With a `failure` it has no pixels, and ends its file."""

    file: Path
    number: int | None = None
    rgb: Any = None
    found: Any = None
    failure: UserError | None = None


def predict_files(
    predictor: "Predictor",
    files: Sequence[Path],
    output: Path,
    pictures: bool = True,
    improve: Callable[[np.ndarray, Path], Detections] | None = None,
    dataset_format: Format | None = None,
) -> list[Path]:
    """Write `RESULTS`, and a picture or video for each file, to `output`.

    Reading, detecting and writing each have a thread. What was found before a file failed, or before the work
    was stopped, is kept.

    Args:
        improve: In the predictor's place, a function from a file's pixels and path to its detections.
        dataset_format: also write the images, labelled with their detections, as a dataset in `DATASET`.

    Returns:
        The files that were not read to their end, or whose picture could not be written.
    """

    def detect(frames: list[_Frame]) -> list[Detections]:
        return [improve(f.rgb, f.file) for f in frames] if improve else predictor([f.rgb for f in frames])

    failed, names, crash, classes, done = [], Names(), None, predictor.class_names, 0
    with ExitStack() as stack:
        write, bar = (
            stack.enter_context(results_writer(output / RESULTS)),
            stack.enter_context(progress_bar()),
        )
        task, dataset = bar.add_task("predicting", total=len(files), note=""), None
        if dataset_format:
            dataset = stack.enter_context(closing(DatasetWriter(output / DATASET, dataset_format, classes)))
        calls = in_calls(_read(files, predictor.run.white_level), lambda frame: getattr(frame.rgb, "size", 0))
        read = stack.enter_context(closing(in_background(calls)))
        detected = stack.enter_context(closing(in_background(_detected(call, detect) for call in read)))

        def write_file(file: Path, frames: Iterable[_Frame]) -> None:
            name = names.take(file.stem)
            with Album(file, output, name, names) as album:
                for _, number, rgb, found, failure in frames:
                    if failure:
                        raise failure
                    keys = _keys(file, name, number)
                    entries = result_entries(found, [keys["image_id"]], range(len(classes)), classes)
                    write(entry | keys for entry in entries)
                    if dataset:
                        stem, own = (
                            (name, file) if number is None else (names.take(f"{name}-{number:06d}"), None)
                        )
                        dataset.add(stem, rgb, own, found.boxes.numpy(), found.classes.numpy())
                    if pictures:
                        album.add(number, draw_detections(rgb, found, classes))

        try:
            for file, frames in groupby(chain.from_iterable(detected), lambda frame: frame.file):
                try:
                    write_file(file, frames)
                except UserError as error:
                    logger.error("%s", error)
                    failed.append(file)
                done += 1
                bar.advance(task)
        except (KeyboardInterrupt, RuntimeError, MemoryError, OSError) as error:
            logger.error("Stopped after %d whole files; the results so far are kept.", done)
            failed, crash = [*failed, *files[done:]], error
    if isinstance(crash, Exception):
        raise crash
    return failed


def _read(files: Sequence[Path], white_level: int) -> Iterator[_Frame]:
    for file in files:
        try:
            yield from (_Frame(file, *frame) for frame in _frames(file, white_level))
        except UserError as error:
            yield _Frame(file, failure=error)


def _detected(call: list[_Frame], detect: Callable[[list[_Frame]], list[Detections]]) -> list[_Frame]:
    """The frames with what was found in them. One that is refused fails alone."""
    try:
        found = iter(detect([frame for frame in call if not frame.failure]))
        return [frame if frame.failure else frame._replace(found=next(found)) for frame in call]
    except UserError as error:
        if len(call) == 1:
            return [_Frame(call[0].file, failure=error)]
        return [each for frame in call for each in _detected([frame], detect)]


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


def _is_named(file: Path, folder: Path) -> bool:
    """Whether the user asked for this file's own folder, or for the dataset that it is in."""
    return file.parent == folder or folder.name == DATASET


def _is_output(file: Path) -> bool:
    is_in_dataset = file.parent.parent.name == DATASET and (file.parent.parent.parent / RESULTS).exists()
    return is_in_dataset or ((file.parent / RESULTS).exists() and was_drawn(file))
