"""What every detector is given, and what it gives back.

Terms:
    candidates: a detector's boxes before post-processing, in the pixels of the original image.
    wh: a size as (width, height). Only Detectron2's own types hold sizes as (height, width).
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from softer_iou.data import ImageRecord, read_image
from softer_iou.data.images import FULL_RANGE
from softer_iou.errors import UserError
from softer_iou.postprocess import Context, Detections
from softer_iou.postprocess.branch_context import FeatureMaps
from softer_iou.progress import prefetch, progress_bar

_DECODING_THREADS = 2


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
    """Images in, candidates out. No image's output depends on the others in its call."""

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
        for image in prefetch(load, records, _DECODING_THREADS):
            [output] = detector([image])
            yield replace(output, candidates=with_image_size(output.candidates, image.wh))
            bar.advance(task)


def with_image_size(detections: Detections, wh: tuple[float, float]) -> Detections:
    """One image's `detections` with its size as `image_wh`, which the stage `correct` reads."""
    return detections.replace(image_wh=torch.tensor([wh], dtype=torch.float32).expand(len(detections), 2))


def clock(device: torch.device) -> float:
    """Seconds since some fixed time, once `device` has done its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
