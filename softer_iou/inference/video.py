"""Reading a video's frames upright, and writing a video that browsers play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video import VideoStream

from softer_iou.data.images import MAX_PIXELS
from softer_iou.errors import UserError
from softer_iou.files import atomic_write

VIDEO_SUFFIXES = frozenset({
    ".3gp", ".asf", ".avi", ".flv", ".h264", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4",
    ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv",
})  # fmt: skip

_USUAL_RATE = Fraction(25)
_SPARE_FRAMES = 2  # by which a whole video may fall short of its stated length
_ESTIMATE_ERROR = 0.1  # of a stated duration, which some formats only estimate


def read_frames(file: Path) -> Iterator[np.ndarray]:
    """Each frame as RGB uint8 (H, W, 3), turned as a player shows it.

    Raises:
        UserError: The file is no video, or is damaged or cut off. What can be decoded is yielded first.
    """
    count, is_damaged = 0, False
    with _opened(file) as (container, video):
        end, packets = 0.0, 0
        for packet in container.demux():  # every stream's, since the sound may last longer
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not video:
                continue
            packets += packet.size > 0
            is_damaged |= packet.is_corrupt
            try:
                frames = video.decode(packet)
            except av.InvalidDataError:
                frames, is_damaged = [], True
            for frame in frames:
                is_damaged |= frame.is_corrupt
                quarter_turns = round(frame.rotation / 90)
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), quarter_turns))
                count += 1
        if count == 0:
            raise ValueError("it has no frames")
        if _is_cut_off(container, video, packets, end):
            raise ValueError(f"it is cut off after {count} frames")
        if is_damaged:
            raise ValueError(f"it is damaged; {count} frames were read")


def frame_rate(file: Path) -> Fraction:
    """A video's frames per second."""
    with _opened(file) as (_, video):
        return _rate(video)


def read_comment(file: Path) -> str:
    """The comment that `video_writer` stored."""
    with _opened(file) as (container, _):
        return container.metadata.get("comment", "")


@contextmanager
def video_writer(path: Path, rate: Fraction, comment: str = "") -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB frame. The file, H.264 in MP4, appears when the block ends."""
    with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        stream = container.add_stream(
            "libx264", rate=rate.limit_denominator(1001), options={"preset": "superfast"}
        )
        assert isinstance(stream, VideoStream)
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"

        def write(rgb: np.ndarray) -> None:
            even = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)])  # as yuv420p needs
            if not codec.is_open:
                codec.height, codec.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))

        yield write
        container.mux(stream.encode())


@contextmanager
def _opened(file: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open a file on disk, never a URL, and turn whatever goes wrong while it is open into a `UserError`."""
    try:
        options = {"protocol_whitelist": "file"}
        with av.open(f"file:{file.resolve()}", options=options) as container:
            video = container.streams.best("video")
            if not isinstance(video, VideoStream) or video.codec_context is None:
                raise ValueError("it has no pictures in a known codec")
            if video.codec_context.width * video.codec_context.height > MAX_PIXELS:
                raise ValueError(f"its frames have more than {MAX_PIXELS // 10**6} megapixels")
            yield container, video
    except (av.FFmpegError, ValueError) as error:
        raise UserError(f"Cannot use the video {file}: {getattr(error, 'strerror', error)}") from None


def _rate(video: VideoStream) -> Fraction:
    rate = video.average_rate if video.frames else video.guessed_rate
    return Fraction(rate.numerator, rate.denominator) if rate else Fraction(_USUAL_RATE)


def _is_cut_off(container: InputContainer, video: VideoStream, packets: int, end: float) -> bool:
    """Whether a file whose last packet ends at `end` seconds is shorter than its header states."""
    rate = float(_rate(video))
    if not video.frames:
        stated = (container.duration or 0) / av.time_base
        slack = _ESTIMATE_ERROR * stated
        if "matroska" in container.format.name:  # it measures, but for the delay of its sound
            slack = min(slack, 1)
        return end + _SPARE_FRAMES / rate + slack < stated
    reached = end + 0.5 / rate
    # The count also holds frames that a camera dropped or an editor trimmed, so the time must be short too.
    if container.format.name == "avi" or not video.duration or not video.time_base:
        return packets < video.frames and reached < video.frames / rate
    return packets < video.frames and reached < video.duration * video.time_base
