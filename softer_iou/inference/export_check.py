"""Holding an exported model against PyTorch, on a few images."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from softer_iou.data import read_image
from softer_iou.errors import UserError

logger = logging.getLogger(__name__)

_SIZES = ((480, 640), (375, 251), (123, 517))
_EMPTY = "empty scene"
_IN_PIXELS = ("boxes", "box_std", "next_boxes", "next_std")


def sample_images(samples: Sequence[Path]) -> dict[str, np.ndarray]:
    """By name: each sample, or else coloured blocks, at several sizes; and an empty scene."""
    blocks = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    sources = [read_image(sample) for sample in samples] or [blocks]
    images = {
        f"scene {width}×{height}": np.array(
            Image.fromarray(sources[i % len(sources)]).resize((width, height))
        )
        for i, (height, width) in enumerate(_SIZES)
    }
    images |= {str(sample): rgb for sample, rgb in zip(samples, sources, strict=False)}
    return images | {_EMPTY: np.full((300, 400, 3), 128, np.uint8)}


def compare(
    content: bytes,
    images: Mapping[str, np.ndarray],
    inputs: Callable[[np.ndarray], dict[str, np.ndarray]],
    expected: Callable[[np.ndarray], Sequence[Tensor]],
    floor: float,
    resizes: bool = False,
) -> None:
    """Raise UserError unless the model in `content` gives, for each image's `inputs`, the `expected` outputs.

    Args:
        floor: the score under which no row is given.
        resizes: the model resizes the image. A few pixels then round otherwise than in Pillow, by one level.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    runtime = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    compared = 0
    for name, rgb in images.items():
        pixels, share = (max(rgb.shape) / 1000, 0.01) if resizes else (0.05, 0.002)
        tolerance = [pixels if output.name in _IN_PIXELS else share for output in runtime.get_outputs()]
        theirs, ours = (
            torch.column_stack(
                [torch.as_tensor(c) / t for c, t in zip(columns, tolerance, strict=True)]
            ).double()
            for columns in (runtime.run(None, inputs(rgb)), expected(rgb))
        )
        # Rounding may move a candidate across the score floor or a proposal across the RPN's cut. In an
        # empty scene all proposals tie, so the survivors are arbitrary, and only the best score counts.
        if name == _EMPTY:
            best = [float(max([floor / tolerance[1], *rows[:, 4]])) * tolerance[1] for rows in (theirs, ours)]
            agreed = abs(best[0] - best[1]) < 0.05
        else:
            same = int((torch.cdist(ours, theirs, torch.inf) <= 1).any(1).sum())
            agreed, compared = same >= 0.95 * max(len(ours), len(theirs)) - 1, compared + same
        if not agreed:
            raise UserError(f"ONNX Runtime and PyTorch disagree on {name}, so nothing was written")
        logger.info("%s: %d boxes in PyTorch, %d in ONNX Runtime; they agree.", name, len(ours), len(theirs))
    if not compared:
        raise UserError(
            "the model finds nothing in the test images, so nothing was checked: give --sample IMAGE"
        )
