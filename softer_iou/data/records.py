"""The one form that COCO, VOC and YOLO datasets are read into."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np

from softer_iou.errors import UserError

Format = Literal["coco", "voc", "yolo"]


@dataclass(eq=False)
class ImageRecord:
    """An image and its n objects.

    `width`, `height` and `boxes` describe the pixels that `read_image(path, apply_exif)` returns. Boxes
    have a positive size and overlap the image, but are not clipped to it.
    """

    id: int | str  # the dataset's own; in VOC and YOLO the file stem, with its folders if it is not unique
    path: Path
    width: int
    height: int
    boxes: np.ndarray  # (n, 4) float64, continuous (x1, y1, x2, y2)
    classes: np.ndarray  # (n,) int64, indices into Dataset.class_names
    crowd: np.ndarray  # (n,) bool
    difficult: np.ndarray  # (n,) bool
    areas: np.ndarray  # (n,) float64: COCO's `area`, else the box's
    segmentations: list[Any] | None = None  # COCO's value per object (None where it has none), or None
    keypoints: list[Any] | None = None  # likewise
    apply_exif: bool = True  # the labels were drawn on the upright image
    label_file: Path | None = None
    places: Sequence[str] = ()  # where in that file each object is, as `Label.where`


@dataclass(eq=False)
class Dataset:
    """One split. All splits of a folder have the same `class_names`."""

    images: list[ImageRecord]
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # the dataset's own id per class; in VOC and YOLO its own index
    format: Format
    split: str
    white_level: int = 65535  # for `read_image`: the 16-bit value that is white, the same in all splits

    @property
    def usual_side(self) -> int:
        """The long side, in pixels, that nine in ten of the images do not exceed."""
        return int(np.quantile([max(image.width, image.height) for image in self.images], 0.9))

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """The images at `indices`, in that order."""
        return replace(self, images=[self.images[index] for index in indices])

    def with_classes(self, names: Sequence[str]) -> "Dataset":
        """The same labels with classes indexed as in `names`, which must hold every labelled class.

        Each class keeps its category id; a name that the dataset lacks gets an id that it does not use.
        """
        names = tuple(names)
        if names == self.class_names:
            return self
        position = {name: index for index, name in enumerate(names)}
        new_index = np.array([position.get(name, -1) for name in self.class_names], dtype=np.int64)
        labelled = {index for image in self.images for index in image.classes.tolist()}
        if unknown := [self.class_names[index] for index in sorted(labelled) if new_index[index] < 0]:
            raise UserError(
                f"The dataset has objects of classes that the model does not know: {', '.join(unknown)}. "
                f"The model's classes are: {', '.join(names)}. Classes match by name: rename them in the "
                "labels, or train on this dataset."
            )
        return replace(
            self,
            images=[replace(image, classes=new_index[image.classes]) for image in self.images],
            class_names=names,
            category_ids=complete_ids(names, dict(zip(self.class_names, self.category_ids, strict=True))),
        )


def complete_ids(names: Sequence[str], known: dict[str, int | str]) -> tuple[int | str, ...]:
    """An id per name: the known one, or else a whole number above all that are known."""
    spare = count(max((int(id_) for id_ in known.values() if str(id_).isdecimal()), default=-1) + 1)
    return tuple(known[name] if name in known else next(spare) for name in names)
