"""Checking the operators' arguments, handing them to the kernels, and bringing results back."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from softer_iou.ops.host import move

MAX_CANDIDATES = 2_000_000
MAX_ROWS = 2**31 - 1  # of all images together: the kernels index with 32 bits

_CPU = torch.device("cpu")
_NUMPY_TYPES = {torch.float32: np.float32, torch.int64: np.int64}


def check_size(count: int, images: Tensor | None) -> None:
    """Raise ValueError if one image has more than MAX_CANDIDATES rows."""
    if MAX_CANDIDATES < count <= MAX_ROWS and images is not None:
        count = int(images.unique(return_counts=True)[1].max())
    if count > MAX_CANDIDATES:
        raise ValueError(
            f"one image has {count:,} candidates, and the limit is {MAX_CANDIDATES:,}:"
            " drop the lowest scores first, or process the image in tiles"
        )


def precision(first: Tensor, second: Tensor | None = None) -> torch.dtype:
    """Float64 if either is, else float32. What is not a tensor is left for `on_host` to refuse."""
    double = getattr(first, "dtype", None) is torch.float64 or getattr(second, "dtype", None) is torch.float64
    return torch.float64 if double else torch.float32


def on_host(*tensors: Tensor | None) -> tuple[Any, ...]:
    """The tensors on the CPU, after one transfer at most; None stays None."""
    for tensor in tensors:
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.is_cpu):
            break
    else:
        return tensors
    given = [tensor for tensor in tensors if tensor is not None]
    for tensor in given:
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"the operators take torch tensors, not {type(tensor).__name__}: use torch.as_tensor"
            )
    moved = iter(move(given, _CPU))
    return tuple(tensor if tensor is None else next(moved) for tensor in tensors)


def checked_array(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> ndarray:
    """A CPU tensor as a contiguous array, shared where possible; None gives zeros."""
    if tensor is None:
        return np.zeros(shape, _NUMPY_TYPES[dtype])
    if tensor.dtype is not dtype:
        if dtype is torch.int64 and tensor.is_floating_point() and bool(tensor.frac().any()):
            raise ValueError(f"{name} must be whole numbers; check that the arguments are in the right order")
        tensor = tensor.to(dtype)
    values = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    if values.shape != shape:
        if values.size or shape[0]:
            raise ValueError(f"{name} must have shape {shape}, a row for each box, not {values.shape}")
        return values.reshape(shape)
    return np.ascontiguousarray(values)


def candidate_arrays(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    images: Tensor | None,
    dtype: torch.dtype,
    score_dtype: torch.dtype | None = None,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The four arrays that every kernel starts with, checked. Scores are of `dtype` too, by default."""
    host = on_host(boxes, scores, classes, images)
    count = boxes.shape[0] if boxes.ndim else 1
    check_size(count, host[3])
    return (
        checked_array("boxes", host[0], (count, 4), dtype),
        checked_array("scores", host[1], (count,), score_dtype or dtype),
        checked_array("classes", host[2], (count,), torch.int64),
        checked_array("images", host[3], (count,), torch.int64),
    )


def on_device_of(tensor: Tensor, *arrays: ndarray) -> list[Tensor]:
    """The arrays on the device of `tensor`, after one transfer at most."""
    results = list(map(torch.from_numpy, arrays))
    return results if tensor.is_cpu else move(results, tensor.device)
