"""Choosing the device and the precision."""

import ctypes
import platform
import warnings

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from softer_iou.errors import UserError


def choose_device(cfg: CfgNode) -> torch.device:
    """`MODEL.DEVICE`, where "auto" is CUDA if the machine has it and the CPU otherwise."""
    name = cfg.MODEL.DEVICE
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"the config asks for {name}, and torch finds no GPU: set MODEL.DEVICE to auto")
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise UserError(f"MODEL.DEVICE is {name!r}; choose auto, cpu or cuda") from error


def choose_dtype(cfg: CfgNode, device: torch.device, training: bool = False) -> torch.dtype:
    """The network's precision. "auto" is bfloat16 where the processor computes in it natively."""
    name = cfg.MODEL.SOFTER_IOU.PRECISION
    if training and cfg.SOLVER.AMP.ENABLED and name == "float32" and not cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR:
        name = "auto"
    if name == "auto":
        on_gpu = device.type == "cuda"
        native = torch.cuda.is_bf16_supported(False) if on_gpu else torch.cpu._is_avx512_bf16_supported()
        name = "bfloat16" if native else "float32"
    if name not in ("float32", "bfloat16"):
        raise UserError(f"MODEL.SOFTER_IOU.PRECISION is {name!r}; choose from auto, float32, bfloat16")
    return getattr(torch, name)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def prepare_process() -> None:
    """Settings that hold for the whole process, so that only our commands make them."""
    PathManager.set_logging(False)  # its telemetry prints a traceback
    warnings.filterwarnings("ignore", "torch.meshgrid", UserWarning)  # from Detectron2's anchors
    # By default glibc unmaps large freed blocks, and each step faults its activations in anew.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
