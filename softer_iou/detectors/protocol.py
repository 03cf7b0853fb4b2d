"""What every detector is given, and what it gives back.

Terms:
    candidates: a detector's boxes before post-processing, in the pixels of the original image.
    wh: a size as (width, height). Only Detectron2's own types hold sizes as (height, width).
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from softer_iou.data import ImageRecord, read_image
from softer_iou.data.images import FULL_RANGE
from softer_iou.errors import UserError
from softer_iou.ops.host import constant
from softer_iou.postprocess import Context, Detections
from softer_iou.postprocess.branch_context import FeatureMaps
from softer_iou.progress import prefetch, progress_bar

_DECODING_THREADS = 2
_IMAGES_PER_CALL, _BYTES_PER_CALL, _GPU_BATCH = 16, 2**27, 8
_IS_TIMING = ContextVar("is_timing", default=False)


@dataclass(frozen=True)
class InputImage:
    """One image for a detector.

    Attributes:
        rgb: (H, W, 3) uint8.
        path: the file that it came from, by which a results file finds its boxes.
    """

    rgb: np.ndarray
    path: Path | None = None

    def __post_init__(self) -> None:
        rgb = self.rgb
        if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
            raise UserError(
                f"an image must be a path or RGB uint8 of shape (H, W, 3), not {rgb.dtype} {rgb.shape}"
            )

    @property
    def wh(self) -> tuple[int, int]:
        return self.rgb.shape[1], self.rgb.shape[0]


@dataclass(frozen=True)
class Output:
    """What a detector made of one image.

    Attributes:
        candidates: on any device, with `images` all 0.
        maps: the feature maps behind them, where the detector has any.
        context: the IoU branch bound to those maps, for stages such as `refine`.
        network_seconds: the time that every pipeline pays for this image.
        branch_seconds: the time that only pipelines which use the IoU branch pay.
    """

    candidates: Detections
    maps: FeatureMaps | None = None
    context: Context | None = None
    network_seconds: float = 0.0
    branch_seconds: float = 0.0


class Detector(Protocol):
    """Images in, candidates out. Rounding aside, no image's output depends on the others in its call."""

    @property
    def class_names(self) -> tuple[str, ...]:
        """What the candidates' `classes` index."""

    @property
    def fields(self) -> frozenset[str]:
        """The optional fields that candidates have, and "context" if outputs have one."""

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and of every setting that shapes the candidates."""

    def __call__(self, images: Sequence[InputImage]) -> list[Output]: ...


class MapSource(Protocol):
    """A network that can stop at its feature maps, to judge boxes that came from elsewhere."""

    @property
    def fingerprint(self) -> str: ...

    def feature_maps(self, image: InputImage) -> FeatureMaps: ...


def detect(
    detector: Detector, records: Sequence[ImageRecord], white_level: int = FULL_RANGE
) -> Iterator[Output]:
    """Each image's output, in order, with `image_wh`, under a progress bar. Threads decode ahead.

    `white_level` is the value of a 16-bit image that becomes white.
    """

    def load(record: ImageRecord) -> InputImage:
        return InputImage(read_image(record.path, record.apply_exif, white_level), record.path)

    with progress_bar() as bar:
        task = bar.add_task("detecting", total=len(records), note="")
        for images in in_calls(prefetch(load, records, _DECODING_THREADS), lambda image: image.rgb.size):
            for image, output in zip(images, detector(images), strict=True):
                yield replace(output, candidates=with_image_size(output.candidates, image.wh))
                bar.advance(task)


def in_calls[T](items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """As many images at a time as a detector should get in one call: on a GPU, enough to form batches.

    `size` gives the bytes of an item's pixels.
    """
    most, call = _IMAGES_PER_CALL if torch.cuda.is_available() else 1, []
    for item in items:
        call.append(item)
        if len(call) == most or sum(map(size, call)) >= _BYTES_PER_CALL:
            yield call
            call = []
    if call:
        yield call


def in_batches[T](
    function: Callable[[list[T]], list[Output]], items: Sequence[T], sizes: Sequence[Hashable], most: int
) -> list[Output]:
    """`function` on batches of at most `most` items of one size, so that none is padded for another's sake.

    The outputs are in the order of `items`.
    """
    outputs: dict[int, Output] = {}
    for size in dict.fromkeys(sizes):
        alike = [index for index, own in enumerate(sizes) if own == size]
        for start in range(0, len(alike), most):
            batch = alike[start : start + most]
            outputs |= zip(batch, function([items[index] for index in batch]), strict=True)
    return [outputs[index] for index in range(len(items))]


def batch_size(device: torch.device) -> int:
    """How many images a network takes at once. A CPU gains nothing from more than one."""
    return 1 if device.type == "cpu" else _GPU_BATCH


def with_image_size(detections: Detections, wh: tuple[float, float]) -> Detections:
    """One image's `detections` with its size as `image_wh`, which the stage `correct` reads."""
    size = constant(tuple(wh), detections.scores.float())
    return detections.replace(image_wh=size.expand(len(detections), 2))


@contextmanager
def timing() -> Iterator[None]:
    """A block in which the seconds of each `Output` are right on a GPU too, because the host waits."""
    token = _IS_TIMING.set(True)
    try:
        yield
    finally:
        _IS_TIMING.reset(token)


def clock(device: torch.device) -> float:
    """Seconds since some fixed time. Under `timing`, `device` first does its queued work."""
    if device.type == "cuda" and _IS_TIMING.get():
        torch.cuda.synchronize(device)
    return time.perf_counter()
