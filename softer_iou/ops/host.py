"""Moving tensors between their device and the host, where the sequential loops run."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor


def constant(values: Hashable, like: Tensor) -> Tensor:
    """`like.new_tensor(values)` for tuples of numbers. It is shared, so do not change it.

    A GPU gets each constant once, because the host waits for every copy.
    """
    return like.new_tensor(values) if like.is_cpu else _on_device(values, like.dtype, like.device)


@lru_cache(maxsize=4096)
def _on_device(values: Hashable, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def move(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return `tensors` on `device`. Those that live elsewhere travel together, in one transfer, detached."""
    moved = list(tensors)
    away = [i for i, tensor in enumerate(tensors) if tensor.device != device]
    if away:
        for i, tensor in zip(away, transfer([tensors[i] for i in away], device), strict=True):
            moved[i] = tensor
    return moved


def transfer(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors of any shapes and types to `device` as one block of bytes."""
    # The widest types go first, so that every tensor starts on a multiple of its own element size.
    order = sorted(range(len(tensors)), key=lambda i: -tensors[i].element_size())
    flat = [tensors[i].detach().contiguous().view(-1) for i in order]
    parts = [part.as_strided(part.shape, (1,)).view(torch.uint8) for part in flat]
    arrived = dict(zip(order, torch.cat(parts).to(device).split([len(part) for part in parts]), strict=True))
    # Views of one block, each of its own type, could not be saved, and each would pickle the whole block.
    return [arrived[i].view(tensor.dtype).view(tensor.shape).clone() for i, tensor in enumerate(tensors)]
