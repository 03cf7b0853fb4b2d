"""Files of tensors and plain values."""

import io
from pathlib import Path
from typing import Any

import torch

from softer_iou.errors import UserError
from softer_iou.files import atomic_write


def save_tensors(path: Path, contents: dict[str, Any]) -> None:
    """Write atomically."""
    buffer = io.BytesIO()  # writing to a full disk, torch.save would hide the cause
    torch.save(contents, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read_tensors(path: Path, mmap: bool = False) -> dict[str, Any]:
    """Read onto the CPU, without running any code. With `mmap`, tensors are read when they are used."""
    if not path.is_file():
        raise UserError(f"There is no {path}.")
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=mmap))
    except Exception as error:  # a damaged file raises errors of many unrelated types
        raise UserError(f"{path} is damaged, or holds more than tensors and plain values.") from error
