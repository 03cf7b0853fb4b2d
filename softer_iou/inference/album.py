"""Writing the pictures and videos that show detections."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import av
import numpy as np
from PIL import Image

from softer_iou.data.folders import fold
from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.inference.video import VIDEO_SUFFIXES, frame_rate, read_comment, video_writer

_SIGNATURE = "Drawn by softer-iou"  # the comment in each file
_JPEG_OPENING = 256  # bytes within which Pillow writes a comment


def was_drawn(file: Path) -> bool:
    """Whether an `Album` wrote this file."""
    with suppress(OSError, UserError):
        if file.suffix == ".jpg":
            with file.open("rb") as picture:
                return _SIGNATURE.encode() in picture.read(_JPEG_OPENING)
        return file.suffix == ".mp4" and read_comment(file) == _SIGNATURE
    return False


class Names:
    """Output names that differ on any file system."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def take(self, stem: str) -> str:
        """`stem`, with a number if it is taken."""
        name = stem
        while fold(name) in self._uses:
            self._uses[fold(stem)] += 1
            name = f"{stem}-{self._uses[fold(stem)]}"
        self._uses[fold(name)] = 1
        return name


class Album:
    """One file's pictures or video. A failure to write is raised only at the end, and costs no detection."""

    def __init__(self, file: Path, output: Path, name: str, names: Names) -> None:
        self._file, self._output, self._name, self._names = file, output, name, names
        self._stack = ExitStack()
        self._write_frame: Callable[[np.ndarray], None] | None = None
        self._failure: Exception | None = None

    def add(self, frame: int | None, picture: Image.Image) -> None:
        """Write a video's next frame, an image's later page, or with None its first."""
        if self._failure:
            return
        try:
            with ExitStack() as discard_on_failure:
                discard_on_failure.push(self._stack)
                self._write(frame, picture)
                discard_on_failure.pop_all()
        except (OSError, av.FFmpegError) as error:
            self._failure = error

    def _write(self, frame: int | None, picture: Image.Image) -> None:
        if self._file.suffix.lower() not in VIDEO_SUFFIXES:
            name = self._name if frame is None else self._names.take(f"{self._name}-page{frame}")
            with atomic_write(self._output / f"{name}.jpg") as target:
                picture.save(target, "JPEG", quality=92, subsampling=0, comment=_SIGNATURE)
            return
        if self._write_frame is None:
            writer = video_writer(self._output / f"{self._name}.mp4", frame_rate(self._file), _SIGNATURE)
            self._write_frame = self._stack.enter_context(writer)
        self._write_frame(np.asarray(picture))

    def __enter__(self) -> "Album":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._stack.close()  # also half a video is worth watching
        except (OSError, av.FFmpegError) as error:
            self._failure = error
        if self._failure and kind is None:
            reason = getattr(self._failure, "strerror", None) or self._failure
            raise UserError(f"Cannot write the picture of {self._file}: {reason}. Its detections are kept.")
