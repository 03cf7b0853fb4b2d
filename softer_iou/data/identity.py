"""Which images are the same picture, within a dataset or between a dataset and a stored record.

Two images are the same picture if their files hold the same bytes, under any names, or if they are Roboflow's
augmented copies of one photograph (`NAME.rf.HASH`). Where a file is absent, its name and boxes stand for it.
"""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from softer_iou.data.labels import LabelledImage
from softer_iou.data.records import Dataset, ImageRecord
from softer_iou.errors import UserError

Image = ImageRecord | LabelledImage

_VERSION = 1
_HEAD_BYTES = 4096  # enough to tell nearly all files of one size apart


def photograph_name(path: Path) -> str:
    """The file's stem, without what Roboflow adds to each copy of a photograph."""
    return path.stem.partition(".rf.")[0]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _file_digest(path: Path, limit: int = -1) -> str:
    with path.open("rb") as file:
        return _digest(file.read(limit))


def _file_sizes(images: Iterable[Image]) -> dict[Path, int]:
    return {image.path: image.path.stat().st_size for image in images if image.path.is_file()}


def _photograph_marks(image: Image) -> list[str]:
    if ".rf." not in image.path.stem:
        return []
    return ["photo:" + _digest(photograph_name(image.path).encode(errors="replace"))]


def _label_digest(image: Image) -> str:
    boxes = sorted(image.boxes.round(1).tolist()) if isinstance(image, ImageRecord) else image.labels
    return _digest(repr((image.path.name, boxes)).encode())


def copy_groups(images: Sequence[Image]) -> np.ndarray:
    """For each image, the lowest index among the images that are the same picture.

    Only files that agree in size are opened, and only those that also begin alike are read whole.
    """
    contents: dict[Path, Hashable] = dict(_file_sizes(images))
    for limit in (_HEAD_BYTES, -1):
        counts = Counter(contents.values())
        contents = {
            path: (key, _file_digest(path, limit)) if counts[key] > 1 else key
            for path, key in contents.items()
        }
    absent_names = {image.path.name for image in images if image.path not in contents}
    parents = list(range(len(images)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[Hashable, int] = {}
    for index, image in enumerate(images):
        marks: list[Hashable] = [*_photograph_marks(image)]
        if image.path in contents:
            marks.append(contents[image.path])
        if image.path.name in absent_names:
            marks.append(_label_digest(image))
        for mark in marks:
            low, high = sorted((root(index), root(first_with.setdefault(mark, index))))
            parents[high] = low
    return np.array([root(index) for index in range(len(images))], dtype=np.int64)


def are_among(images: Sequence[Image], others: Sequence[Image]) -> np.ndarray:
    """Whether each of `images` is the same picture as one of `others`."""
    if not images or not others:
        return np.zeros(len(images), bool)
    return copy_groups([*others, *images])[len(others) :] < len(others)


@dataclass(frozen=True)
class FittedImages:
    """A set of pictures, which is recognised on any machine and under any file names. `|` joins two.

    Attributes:
        marks: Short texts of the form `kind:digest`. An image's file gives `bytes` (with its size) and
            `labels`; an absent file gives `absent`; a Roboflow name gives `photo`.
    """

    marks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, dataset: Dataset) -> "FittedImages":
        """The pictures of `dataset`. Each file is read once."""
        sizes, marks = _file_sizes(dataset.images), set()
        for image in dataset.images:
            marks.update(_photograph_marks(image))
            if image.path in sizes:
                marks.add(f"bytes:{sizes[image.path]}:{_file_digest(image.path)}")
            marks.add(f"{'labels' if image.path in sizes else 'absent'}:{_label_digest(image)}")
        return cls(frozenset(marks))

    def holds(self, dataset: Dataset) -> np.ndarray:
        """Whether each image of `dataset` is one of these pictures. Only files of a known size are read."""
        known_sizes = {mark.split(":")[1] for mark in self.marks if mark.startswith("bytes:")}
        sizes = _file_sizes(dataset.images)

        def is_held(image: ImageRecord) -> bool:
            labels, size = _label_digest(image), sizes.get(image.path)
            marks = [*_photograph_marks(image), f"absent:{labels}"]
            if size is None:
                marks.append(f"labels:{labels}")
            elif str(size) in known_sizes:
                marks.append(f"bytes:{size}:{_file_digest(image.path)}")
            return not self.marks.isdisjoint(marks)

        return np.array([is_held(image) for image in dataset.images], dtype=bool)

    def __or__(self, other: "FittedImages | None") -> "FittedImages":
        return self if other is None else FittedImages(self.marks | other.marks)

    __ror__ = __or__

    def to_plain(self) -> dict[str, Any]:
        """A form that JSON, YAML and `torch.save` can hold."""
        return {"version": _VERSION, "marks": sorted(self.marks)}

    @classmethod
    def from_plain(cls, plain: Any) -> "FittedImages":
        """The inverse of `to_plain`. Raises UserError for anything else."""
        marks = plain.get("marks") if isinstance(plain, dict) and plain.get("version") == _VERSION else None
        if not isinstance(marks, list) or not all(isinstance(mark, str) for mark in marks):
            raise UserError(
                f"The record of the images that were learned on is damaged, or newer than version {_VERSION}."
            )
        return cls(frozenset(marks))
