"""A detector that looks at an image several times: tile by tile, and in a mirror."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import cast

import numpy as np
import torch

from softer_iou.detectors.protocol import Detector, InputImage, Output, in_calls
from softer_iou.errors import UserError
from softer_iou.ops.geometry import sides
from softer_iou.postprocess import Detections
from softer_iou.postprocess.fields import SOURCE_FIELDS

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

MIN_TILE, MAX_TILES = 32, 20_000
_OVERLAP = 0.25  # the least, as a share of a tile's side
_LARGE = 0.75  # of a tile's side: only larger boxes are taken from the pass over the whole image
_WHOLE_SIDE = 2  # in tiles' sides: the size that the whole image is first reduced to, which saves memory


@dataclass(frozen=True)
class Views:
    """How to look at an image.

    Attributes:
        tile: the side of square tiles in the image's pixels, or 0 for none.
        flip: also look at the mirror image.
    """

    tile: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tile, int) or (self.tile and self.tile < MIN_TILE):
            raise UserError(
                f"a tile's side must be {MIN_TILE} pixels or more, or 0 for none, not {self.tile}"
            )

    def __bool__(self) -> bool:
        return bool(self.tile or self.flip)

    def changed(self, tile: int | None, flip: bool | None) -> "Views":
        """These views with each setting that is not None."""
        return Views(self.tile if tile is None else tile, self.flip if flip is None else flip)

    def around(self, detector: Detector) -> Detector:
        return WithViews(detector, self) if self else detector

    def windows(self, width: int, height: int) -> list[Window]:
        """Evenly spread tiles in reading order, and last the whole image."""
        xs, ys = self._spans(width), self._spans(height)
        if len(xs) * len(ys) > MAX_TILES:
            raise UserError(
                f"tiles of {self.tile} pixels cut an image of {width}×{height} into more than {MAX_TILES:,}:"
                " choose larger ones"
            )
        tiles = [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(ys, xs)]
        return list(dict.fromkeys([*tiles, (0, 0, width, height)]))

    def _spans(self, length: int) -> list[tuple[int, int]]:
        side = min(self.tile or length, length)
        count = 1 + math.ceil((length - side) / (side * (1 - _OVERLAP)))
        return [(start, start + side) for start in np.linspace(0, length - side, count, dtype=int).tolist()]


@dataclass(frozen=True)
class WithViews:
    """A `Detector` whose candidates are those of every view, which a pipeline then merges.

    They are on the CPU, and no view's maps outlast its call.
    """

    detector: Detector
    views: Views

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.detector.class_names

    @property
    def fields(self) -> frozenset[str]:
        return (self.detector.fields - {"context", "features"}).union(SOURCE_FIELDS)

    @property
    def fingerprint(self) -> str:
        return f"{self.detector.fingerprint} {self.views}"

    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        return [self._detect(image) for image in images]

    def _detect(self, image: InputImage) -> Output:
        started, branch_seconds, parts = time.perf_counter(), 0.0, []
        windows, mirrors = self.views.windows(*image.wh), (False, True) if self.views.flip else (False,)
        for call in in_calls(self._crops(image.rgb, windows, mirrors), lambda view: view[0].rgb.size):
            outputs = self.detector([crop for crop, _, _ in call])
            for (crop, (x1, y1, x2, y2), is_mirrored), output in zip(call, outputs, strict=True):
                found = output.candidates.replace(features=None).to("cpu")
                found = found.flip(crop.wh[0]) if is_mirrored else found
                if (x2 - x1, y2 - y1) == image.wh and len(windows) > 1:
                    found = found.scale(*np.divide(image.wh, crop.wh).tolist())
                    found = found[sides(found.boxes).amax(1) > _LARGE * self.views.tile]
                parts.append(found)
                branch_seconds += output.branch_seconds
        candidates = Detections.from_tiles(parts, [window for window in windows for _ in mirrors])
        candidates = candidates.replace(share=cast(torch.Tensor, candidates.share) / len(mirrors))
        seconds = time.perf_counter() - started - branch_seconds
        return Output(candidates, network_seconds=seconds, branch_seconds=branch_seconds)

    def _crops(
        self, rgb: np.ndarray, windows: Sequence[Window], mirrors: Sequence[bool]
    ) -> Iterator[tuple[InputImage, Window, bool]]:
        for window in windows:
            x1, y1, x2, y2 = window
            crop = rgb[y1:y2, x1:x2]
            if self.views.tile:
                crop = _reduced(crop, max(1, max(crop.shape) // (_WHOLE_SIDE * self.views.tile)))
            for is_mirrored in mirrors:
                yield (
                    InputImage(np.ascontiguousarray(crop[:, ::-1] if is_mirrored else crop)),
                    window,
                    is_mirrored,
                )


def _reduced(rgb: np.ndarray, factor: int) -> np.ndarray:
    """The image with sides about `factor` times shorter."""
    if factor == 1:
        return rgb
    import cv2  # unlike Pillow, it needs no copy of the image

    size = [max(1, side // factor) for side in rgb.shape[1::-1]]
    return cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
