"""A detector that ran elsewhere, and left its boxes in a file."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from softer_iou.detectors.protocol import InputImage, Output
from softer_iou.postprocess import Detections


@dataclass(frozen=True)
class ResultsFile:
    """A `Detector` that looks each image's boxes up by its path.

    Attributes:
        by_path: the boxes of every image that will be asked for, with `images` all 0.
    """

    by_path: Mapping[Path, Detections]
    class_names: tuple[str, ...]

    @property
    def fields(self) -> frozenset[str]:
        return next(iter(self.by_path.values())).fields

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for detections in self.by_path.values():
            digest.update(f"{len(detections)} ".encode())
            for _, column in sorted(detections.columns().items()):
                digest.update(column.numpy().tobytes())
        return digest.hexdigest()

    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        return [Output(self.by_path[Path(image.path or "")]) for image in images]
