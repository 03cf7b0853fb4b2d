"""The neck and the IoU branch of a frozen model, and `heads.pth`, which holds them and none of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from softer_iou.data.policy import FittedImages
from softer_iou.detectors.frozen.settings import HeadSettings
from softer_iou.detectors.frozen.storage import read_tensors, save_tensors
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.protocol import InputImage, Output, clock
from softer_iou.detectors.with_branch import WithBranch
from softer_iou.errors import UserError
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.nn.neck import Neck
from softer_iou.nn.pooler import PyramidPooler
from softer_iou.nn.weights import weights_digest
from softer_iou.postprocess.branch_context import FeatureMaps

HEADS_FILE = "heads.pth"
VERSION = 1
_COPY_IOU = 0.8


class Heads(nn.Module):
    """All that learns on a frozen model. The arguments are plain values, so that a file can hold them.

    Args:
        neck, branch: the keyword arguments of `Neck` and of `IoUBranch`, less those that the neck decides.
        pooled_size: the cells a side of the branch's pooled grid.
    """

    def __init__(self, *, neck: dict[str, Any], branch: dict[str, Any], pooled_size: int) -> None:
        super().__init__()
        self.arguments = {"neck": neck, "branch": branch, "pooled_size": pooled_size}
        self.neck = Neck(**neck)
        levels = self.neck.level_strides
        pooler = PyramidPooler(pooled_size, [1 / stride for stride in levels.values()])
        self.branch = IoUBranch(
            in_features=list(levels), in_channels=neck["out_channels"], pooler=pooler, **branch
        )

    @classmethod
    def for_model(cls, model: FrozenModel, settings: HeadSettings) -> "Heads":
        """Untrained heads, seeded by the schedule."""
        shapes = model.map_shapes.values()
        neck = {
            "strides": [shape.stride for shape in shapes],
            "channels": [shape.channels for shape in shapes],
            "components": [min(settings.components[shape.stride], shape.channels) for shape in shapes],
            "out_channels": settings.neck_channels,
        }
        copies = {"copy_iou": _COPY_IOU} if model.own_pipeline else {}  # only boxes before NMS have any
        branch = {"num_classes": len(model.class_names), **copies, **settings.branch}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.schedule.seed)
            return cls(neck=neck, branch=branch, pooled_size=settings.pooled_size)


@dataclass(frozen=True)
class StoredHeads:
    """The contents of `heads.pth`.

    Attributes:
        spec: the name of the model that they learned on.
        origin: what they were made from: that model's fingerprint as "model", and texts that stand for the
            "data", the "settings" and the "schedule".
        fitted: the images that they learned on.
    """

    heads: Heads
    spec: str
    origin: dict[str, str]
    fitted: FittedImages

    def save(self, folder: Path) -> None:
        """Write the file, atomically."""
        contents = {
            "version": VERSION,
            "arguments": self.heads.arguments,
            "weights": {name: tensor.cpu() for name, tensor in self.heads.state_dict().items()},
            "spec": self.spec,
            "origin": self.origin,
            "fitted": self.fitted.to_plain(),
        }
        save_tensors(folder / HEADS_FILE, contents)


def read_heads(folder: str | Path) -> StoredHeads:
    """The folder's `heads.pth`, on the CPU. Reading it runs no code."""
    path = Path(folder) / HEADS_FILE
    stored = read_tensors(path)
    if (version := stored.get("version")) != VERSION:
        raise UserError(f"{path} has version {version}, and this release reads version {VERSION}.")
    try:
        with torch.random.fork_rng(devices=[]):
            heads = Heads(**stored["arguments"])
        heads.load_state_dict(stored["weights"])
        origin, fitted = dict(stored["origin"]), FittedImages.from_plain(stored["fitted"])
        return StoredHeads(heads.eval().requires_grad_(False), stored["spec"], origin, fitted)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is damaged: {' '.join(str(error).split())[:300]}") from error


def load_heads(folder: str | Path, detector: FrozenModel) -> WithBranch:
    """`detector` with the heads that `train_heads` left in `folder`.

    Raises:
        UserError: the file is absent or damaged, or the heads learned on another model.
    """
    stored = read_heads(folder)
    if stored.origin.get("model") != detector.fingerprint:
        raise UserError(
            f"The heads in {folder} learned on {stored.spec or 'a module'} with other weights, classes or"
            " input size than this model has. Give them that model, or fit this one anew."
        )
    heads = stored.heads.to(detector.device)
    return WithBranch(WithNeck(detector, heads.neck), heads.branch)


def maps_of(output: Output) -> list[Tensor]:
    """The maps in a `FrozenModel`'s output, finest first."""
    return list(cast(FeatureMaps, output.maps).by_name.values())


@dataclass(frozen=True)
class WithNeck:
    """A `Detector` whose maps are the pyramid that `neck` makes from those of `detector`."""

    detector: FrozenModel
    neck: Neck

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.detector.class_names

    @property
    def fields(self) -> frozenset[str]:
        return self.detector.fields

    @cached_property
    def fingerprint(self) -> str:
        return f"{self.detector.fingerprint} {weights_digest(self.neck)}"

    @torch.no_grad()
    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        outputs = []
        for output in self.detector(images):
            started = clock(self.detector.device)
            maps = replace(cast(FeatureMaps, output.maps), by_name=self.neck(maps_of(output)))
            seconds = output.branch_seconds + clock(self.detector.device) - started
            outputs.append(replace(output, maps=maps, branch_seconds=seconds))
        return outputs
