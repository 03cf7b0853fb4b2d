"""Detections of many images with the names of those images and classes, and their `.npz` file."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.fields import FIELDS, STORED_FIELDS, Kind, narrowed

VERSION = 2  # a file without `sources` is written as version 1, which it also is
# A file may unpack to this many bytes, or to this many times its own size. Real boxes pack to about a half.
MAX_UNPACKED_BYTES, MAX_PACKING = 2**27, 20
MAX_LABELS = 5_000_000  # of images, and of classes

_REQUIRED = ("version", "boxes", "scores", "classes", "images", "image_ids")
_PER_IMAGE = ("image_splits", "file_names")
_LABELS = ("image_ids", *_PER_IMAGE, "class_names", "category_ids")


@dataclass
class Candidates:
    """Boxes that stand apart from any dataset object.

    `detections.images` index `image_ids`, and `image_splits` and `file_names` where those are given.
    `detections.classes` index `class_names` or, where the names are not known, `category_ids`.
    """

    detections: Detections
    image_ids: list[str]
    class_names: list[str] = field(default_factory=list)
    category_ids: list[str] = field(default_factory=list)
    image_splits: list[str] = field(default_factory=list)
    key: str = ""  # a hash of the weights, settings and images that made them
    network_ms: float = 0.0  # per image
    iou_head_ms: float = 0.0
    file_names: list[str] = field(default_factory=list)

    def save(self, path: str | Path) -> None:
        """Write the file, atomically."""
        columns = {name: getattr(self.detections, name) for name in STORED_FIELDS}
        arrays = {name: column.numpy(force=True) for name, column in columns.items() if column is not None}
        arrays |= {name: np.array(getattr(self, name), dtype=str) for name in _LABELS}
        arrays |= {"key": self.key, "network_ms": self.network_ms, "iou_head_ms": self.iou_head_ms}
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, version=VERSION if "sources" in arrays else 1, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Candidates":
        """Read a file, without running any code. Raises UserError if it is not a whole, valid one."""
        with Path(path).open("rb") as file:
            try:
                with np.lib.npyio.NpzFile(file) as arrays:
                    _check_unpacked_size(arrays, Path(path).stat().st_size)
                    return cls._from_arrays(arrays)
            except Exception as error:  # a damaged archive raises errors of a dozen unrelated types
                raise UserError(
                    f"{path} is not a usable candidates file: {error}. docs/formats.md gives the format."
                ) from error

    @classmethod
    def _from_arrays(cls, arrays: np.lib.npyio.NpzFile) -> "Candidates":
        if missing := [name for name in _REQUIRED if name not in arrays]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        if (version := arrays["version"].item()) not in (1, VERSION):
            raise ValueError(f"it has version {version}, and this release reads up to version {VERSION}")
        labels = {name: _labels(name, arrays[name]) if name in arrays else [] for name in _LABELS}
        for name in _PER_IMAGE:
            if len(labels[name]) not in (0, len(labels["image_ids"])):
                raise ValueError(f"{name} must be as long as image_ids")
        count = len(arrays["scores"])
        columns = {name: _column(name, arrays[name], count) for name in STORED_FIELDS if name in arrays}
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


def _check_unpacked_size(arrays: np.lib.npyio.NpzFile, file_size: int) -> None:
    unpacked = sum(member.file_size for member in arrays.zip.infolist()) if arrays.zip else 0
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_PACKING * file_size):
        raise ValueError(
            f"it unpacks to {unpacked / 2**20:,.0f} MB, over {MAX_PACKING} times its size; if it really holds"
            " that much, write it with np.savez in place of np.savez_compressed"
        )


def _labels(name: str, array: np.ndarray) -> list[str]:
    if array.ndim != 1 or len(array) > MAX_LABELS:
        raise ValueError(f"{name} must be a list of at most {MAX_LABELS:,} names, not of shape {array.shape}")
    return [label.decode() if isinstance(label, bytes) else str(label) for label in array.tolist()]


def _column(name: str, array: np.ndarray, count: int) -> torch.Tensor:
    kind, shape = FIELDS[name].kind, (count, *(FIELDS[name].row_shape or ()))
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, not {shape}")
    is_wide_box = kind is Kind.BOX and array.itemsize == 8
    dtype = np.int64 if kind is Kind.ID else np.float64 if is_wide_box else np.float32
    column = torch.from_numpy(array.astype(dtype, casting="same_kind", copy=False))
    return narrowed(column) if is_wide_box else column
