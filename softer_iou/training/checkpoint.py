"""Checkpoint files: ours, Detectron2's `.pth` and its model zoo's `.pkl`. Reading one never runs code."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.files import atomic_write

FORMAT_VERSION = 1
_NUMPY_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    **{
        (f"numpy.{core}.{module}", function.__name__): function
        for core in ("core", "_core")
        for module, function in (
            ("multiarray", np.zeros(1).__reduce__()[0]),
            ("multiarray", np.float64(0).__reduce__()[0]),
            ("numeric", np.zeros(1).__reduce_ex__(5)[0]),
        )
        if callable(function)
    },
}


@dataclass
class Checkpoint:
    """What a checkpoint file holds.

    Attributes:
        model: the state dict.
        class_names: None for a file that is not ours.
        training: what resuming needs.
        left_out_classes: indices of the classes that heads on a frozen detector did not learn.
        caffe2_names: whether these are ImageNet weights that need renaming.
    """

    model: dict[str, Tensor]
    class_names: tuple[str, ...] | None = None
    training: dict[str, Any] = field(default_factory=dict)
    left_out_classes: tuple[int, ...] = ()
    caffe2_names: bool = False


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write atomically. Detectron2's own checkpointer reads the result's weights too."""
    corners = any(key.endswith(".corner_deltas") for key in checkpoint.model)
    about = {
        "version": FORMAT_VERSION,
        "class_names": checkpoint.class_names,
        "box_encoding": "corners" if corners else "center",
    } | ({"left_out_classes": checkpoint.left_out_classes} if checkpoint.left_out_classes else {})
    buffer = io.BytesIO()  # writing to a full disk, torch.save would hide the cause
    torch.save({"model": checkpoint.model, "softer_iou": about, "training": checkpoint.training}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint onto the CPU."""
    if not path.is_file():
        raise UserError(f"no weights at {path}")
    try:
        data = _read_pickle(path) if path.suffix == ".pkl" else _read_torch(path)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError, OSError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values and so is not safe to load"
        ) from error
    if not isinstance(data, dict):
        raise UserError(f"{path} holds a {type(data).__name__}, not a checkpoint")
    about = data.get("softer_iou", {})
    if about.get("version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
    state = data.get("model", data.get("blobs", data))
    if not isinstance(state, dict):
        raise UserError(f"{path} holds no state dict")
    tensors = {k: torch.as_tensor(v) for k, v in state.items() if isinstance(v, Tensor | np.ndarray)}
    caffe2 = path.suffix == ".pkl" and "__author__" not in data
    return Checkpoint(
        {k.removeprefix("module."): v for k, v in tensors.items() if not k.endswith("_momentum")},
        about.get("class_names"),
        data.get("training", {}),
        about.get("left_out_classes", ()),
        caffe2_names=caffe2 or data.get("__author__") == "Caffe2",
    )


def _read_torch(path: Path) -> Any:
    # Trainers leave NumPy scalars, such as a best metric, beside the weights.
    allowed = [(value, f"{module}.{name}") for (module, name), value in _NUMPY_GLOBALS.items()]
    dtypes = [type(np.dtype(code)) for code in "?bBhilefd"]
    with torch.serialization.safe_globals([*allowed, *dtypes]):
        return torch.load(path, map_location="cpu", weights_only=True)


class _NumpyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("collections", "OrderedDict"), ("_codecs", "encode")):
            return super().find_class(module, name)
        if (module, name) not in _NUMPY_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return _NUMPY_GLOBALS[module, name]


def _read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _NumpyUnpickler(file, encoding="latin1").load()
