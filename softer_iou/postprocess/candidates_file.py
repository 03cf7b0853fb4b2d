"""Detections of many images with the names of those images and classes, and their `.npz` file."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.postprocess.detections import Detections

VERSION = 1
# The fields of Detections that a file holds, with the shape of one row. `features` would be too large.
ROW_SHAPES = {
    "boxes": (4,),
    "scores": (),
    "classes": (),
    "images": (),
    "box_std": (4,),
    "pred_iou": (),
    "next_boxes": (4,),
    "next_std": (4,),
    "next_iou": (),
    "next_scores": (),
}
_INDICES = ("classes", "images")
_LABELS = ("image_ids", "image_splits", "class_names", "category_ids")


@dataclass
class Candidates:
    """Boxes that stand apart from any dataset object.

    `detections.images` index `image_ids`, and `image_splits` where that is given. `detections.classes` index
    `class_names` or, where the names are not known, `category_ids`.
    """

    detections: Detections
    image_ids: list[str]
    class_names: list[str] = field(default_factory=list)
    category_ids: list[str] = field(default_factory=list)
    image_splits: list[str] = field(default_factory=list)
    key: str = ""  # a hash of the weights, settings and images that made them
    network_ms: float = 0.0  # per image
    iou_head_ms: float = 0.0

    def save(self, path: str | Path) -> None:
        """Write the file, atomically."""
        columns = {name: getattr(self.detections, name) for name in ROW_SHAPES}
        arrays = {name: column.numpy(force=True) for name, column in columns.items() if column is not None}
        arrays |= {name: np.array(getattr(self, name), dtype=str) for name in _LABELS}
        arrays |= {"key": self.key, "network_ms": self.network_ms, "iou_head_ms": self.iou_head_ms}
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, version=VERSION, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Candidates":
        """Read a file, without running any code. Raises UserError if it is not a whole, valid one."""
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                return cls._from_arrays(arrays)
        except (zipfile.BadZipFile, EOFError, ValueError, TypeError) as error:
            raise UserError(
                f"{path} is not a usable candidates file: {error}. docs/formats.md gives the format."
            ) from error

    @classmethod
    def _from_arrays(cls, arrays: np.lib.npyio.NpzFile) -> "Candidates":
        if missing := [n for n in ("version", "boxes", "scores", *_INDICES, "image_ids") if n not in arrays]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        if (version := arrays["version"].item()) != VERSION:
            raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
        labels = {name: [str(label) for label in arrays.get(name, ())] for name in _LABELS}
        if len(labels["image_splits"]) not in (0, len(labels["image_ids"])):
            raise ValueError("image_splits must be as long as image_ids")
        columns, count = {}, len(arrays["scores"])
        for name in ROW_SHAPES.keys() & arrays.keys():
            array = arrays[name]
            if array.shape != (count, *ROW_SHAPES[name]):
                raise ValueError(f"{name} has shape {array.shape}, not {(count, *ROW_SHAPES[name])}")
            dtype = np.int64 if name in _INDICES else np.float32
            columns[name] = torch.from_numpy(array.astype(dtype, casting="same_kind", copy=False))
        for name, table in [
            ("images", "image_ids"),
            ("classes", "class_names" if labels["class_names"] else "category_ids"),
        ]:
            if count and not 0 <= columns[name].min() <= columns[name].max() < len(labels[table]):
                raise ValueError(
                    f"{name} must be positions in {table}, which has {len(labels[table])} entries"
                )
        return cls(
            Detections(**columns),
            **labels,
            key=str(arrays.get("key", "")),
            network_ms=float(arrays.get("network_ms", 0.0)),
            iou_head_ms=float(arrays.get("iou_head_ms", 0.0)),
        )
