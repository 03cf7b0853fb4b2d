"""Choosing the device and the precision."""

import ctypes
import platform

import torch
from llvmlite.binding import get_host_cpu_name

from softer_iou.errors import UserError

# Parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def choose_device(name: str = "auto") -> torch.device:
    """The named device, where "auto" is CUDA if the machine has it and the CPU otherwise."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"the device is {name}, and torch finds no GPU: choose auto or cpu")
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise UserError(f"the device is {name!r}; choose auto, cpu or cuda") from error


def choose_dtype(precision: str, device: torch.device, amp: bool = False) -> torch.dtype:
    """The named precision, where "auto" is bfloat16 if `device` is faster in it, else float32.

    With `amp`, which is for training, "float32" counts as "auto", and a GPU without bfloat16 takes float16.
    """
    if precision not in ("auto", "float32", "bfloat16", "float16"):
        raise UserError(f"the precision is {precision!r}; choose from auto, float32, bfloat16, float16")
    if precision == "auto" or (amp and precision == "float32"):
        on_gpu = device.type == "cuda"
        native = torch.cuda.is_bf16_supported(False) if on_gpu else _cpu_gains_by_bfloat16()
        precision = "bfloat16" if native else "float16" if amp and on_gpu else "float32"
    return getattr(torch, precision)


def _cpu_gains_by_bfloat16() -> bool:
    # Without AMX, Intel's instructions for it are no faster than those for float32.
    is_amd = get_host_cpu_name().startswith("znver")
    return torch.cpu._is_avx512_bf16_supported() and (is_amd or torch.cpu._is_amx_tile_supported())


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """A block in which convolutions and matrix products run in `dtype`."""
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half)


def prepare_process() -> None:
    """Keep freed memory for reuse. This holds for the whole process, so only our commands call it."""
    # By default glibc unmaps large freed blocks, and each pass faults its activations in anew. Keeping them
    # saves an R50-FPN at 800 pixels 17% of its CPU time in float32 and 9% in bfloat16.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
