"""A detector whose boxes an IoU branch judges."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch

from softer_iou.detectors.protocol import Detector, InputImage, MapSource, Output, clock
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.nn.weights import weights_digest
from softer_iou.postprocess import Detections
from softer_iou.postprocess.branch_context import BranchContext, FeatureMaps


@dataclass(frozen=True)
class WithBranch:
    """A `Detector` that adds the branch's fields to the candidates of `detector`.

    Attributes:
        detector: its classes must be the branch's.
        dtype: what the branch computes in.
        map_source: the network whose maps the branch learned on, if that is not `detector` itself.
    """

    detector: Detector
    branch: IoUBranch
    dtype: torch.dtype = torch.float32
    map_source: MapSource | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.detector.class_names

    @property
    def fields(self) -> frozenset[str]:
        return self.detector.fields | self.branch.fields

    @cached_property
    def fingerprint(self) -> str:
        source = self.map_source.fingerprint if self.map_source else ""
        return f"{self.detector.fingerprint} {source} {weights_digest(self.branch)}"

    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        outputs = self.detector(images)
        if source := self.map_source:
            outputs = [
                with_maps(output.candidates, source, image)
                for output, image in zip(outputs, images, strict=True)
            ]
        return [judge(self.branch, output, self.dtype) for output in outputs]


def with_maps(detections: Detections, source: MapSource, image: InputImage) -> Output:
    """Boxes from elsewhere beside the maps of `source`, on their device. Those not finite are dropped."""
    started, maps = time.perf_counter(), source.feature_maps(image)
    device = maps.image_wh.device
    finite = detections[detections.boxes.isfinite().all(1)].replace(voters=None).to(device)
    candidates = finite.replace(boxes=finite.boxes.float(), images=torch.zeros_like(finite.images))
    return Output(candidates, maps, branch_seconds=clock(device) - started)


@torch.no_grad()  # inference_mode would block the gradients that `refine` takes
def judge(branch: IoUBranch, output: Output, dtype: torch.dtype = torch.float32) -> Output:
    """`output`, which must have maps, with the branch's fields and a context."""
    maps = cast(FeatureMaps, output.maps)
    device = maps.image_wh.device
    started, context = clock(device), BranchContext(branch, maps, dtype)
    candidates = context.describe(output.candidates)
    seconds = output.branch_seconds + clock(device) - started
    return replace(output, candidates=candidates, context=context, branch_seconds=seconds)
