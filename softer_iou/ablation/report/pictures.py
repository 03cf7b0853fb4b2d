"""The images where the tuned pipeline helped and hurt most, ready to be drawn before and after."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from softer_iou.ablation.search.choice import Outcome
from softer_iou.data import Dataset, ImageRecord, read_image
from softer_iou.evaluation.matching import FALSE

_EACH_WAY = 2
_LONGEST_SIDE = 640


@dataclass(frozen=True)
class Box:
    """A detection to draw."""

    corners: list[float]
    label: str
    false: bool  # at IoU 0.5


@dataclass(frozen=True)
class Picture:
    """One image, with the detections above each pipeline's own score threshold."""

    record: ImageRecord
    jpeg: bytes | None  # None where the labels came without their images
    before: list[Box]
    after: list[Box]


def choose_pictures(dataset: Dataset, before: Outcome, after: Outcome) -> dict[str, list[Picture]]:
    """Under `helped` and `hurt`, the images whose hits less false detections changed most."""
    changes = after.matches.net_hits(after.thresholds) - before.matches.net_hits(before.thresholds)
    return {
        name: [
            Picture(
                dataset.images[index],
                _thumbnail(dataset.images[index], dataset.white_level),
                *(_boxes(outcome, index, dataset) for outcome in (before, after)),
            )
            for index in np.argsort(-sign * changes, kind="stable")[:_EACH_WAY]
            if sign * changes[index] > 1e-6
        ]
        for name, sign in [("helped", 1), ("hurt", -1)]
    }


def _thumbnail(record: ImageRecord, white_level: int) -> bytes | None:
    if not record.path.is_file():
        return None
    image, file = Image.fromarray(read_image(record.path, record.apply_exif, white_level)), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def _boxes(outcome: Outcome, image: int, dataset: Dataset) -> list[Box]:
    ranked = outcome.matches.ranked
    return [
        Box(
            ranked.boxes[row].tolist(),
            f"{dataset.class_names[ranked.classes[row]]} {ranked.scores[row]:.2f}",
            outcome.matches.objects[0, row] == FALSE,
        )
        for row in np.flatnonzero((ranked.images == image) & (ranked.scores > outcome.thresholds))
    ]
