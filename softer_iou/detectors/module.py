"""Any torch module as a detector with feature maps. The detectors of other libraries are built on it."""

import hashlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from softer_iou.detectors.alignment import Placement, align, aligned_stride
from softer_iou.detectors.layers import maps_in, recording
from softer_iou.detectors.protocol import Detector, InputImage, Output, clock
from softer_iou.errors import UserError
from softer_iou.nn.weights import weights_digest
from softer_iou.postprocess import Detections
from softer_iou.postprocess.branch_context import FeatureMaps

MIN_SCORE = 0.05  # candidates score above this
FINEST_STRIDE, COARSEST_STRIDE = 4, 32  # maps outside this range are left out
_PROBE_SHAPE = (480, 640, 3)  # of the grey image that shows which maps a model has

Run = Callable[[np.ndarray], tuple[Detections, Placement]]
ReadMaps = Callable[[dict[str, Any], Placement], dict[str, Tensor]]


class MapShape(NamedTuple):
    stride: int
    channels: int


class FrozenModel(Detector, Protocol):
    """A detector whose outputs have aligned maps, so that an IoU branch can learn on them."""

    @property
    def spec(self) -> str:
        """What `create_detector` takes to build it; empty for a module from Python."""

    @property
    def own_pipeline(self) -> str:
        """The stages that make the model's own results from its candidates; empty if none are needed."""

    @property
    def map_shapes(self) -> Mapping[str, MapShape]:
        """Its maps by name, finest first."""

    @property
    def device(self) -> torch.device: ...


class ModuleDetector:
    """A `FrozenModel` made of a torch module. It runs once on a grey image here, to learn its maps.

    Args:
        module: it is put in evaluation mode and stays on its device. Its weights must not change afterwards.
        layers: names from `module.named_modules()`. Each gives a (1, C, H, W) map, or a list or dict of them.
            Those with strides from 4 to 32 are used.
        class_names: what the classes that `run` returns index.
        run: runs `module` on one (H, W, 3) RGB uint8 array. It returns the detections, in that array's
            pixels, and where the image lay in the network's input.
        own_pipeline: the model's own post-processing, if `run` leaves it out.
        spec: the model's name, for messages and for a run's record.
        settings: anything besides the weights that shapes the results, as text for the fingerprint.
        read_maps: makes named maps from the layers' outputs, for layers that give tokens.

    Raises:
        UserError: a layer does not exist, does not run or gives no usable map.
    """

    fields: frozenset[str] = frozenset()

    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[str],
        class_names: Sequence[str],
        run: Run,
        *,
        own_pipeline: str = "",
        spec: str = "",
        settings: str = "",
        read_maps: ReadMaps = lambda outputs, _: maps_in(outputs),
    ) -> None:
        self.module, self.class_names = module.eval(), tuple(class_names)
        self.own_pipeline, self.spec = own_pipeline, spec
        self.device = next(module.parameters(), torch.empty(0)).device
        self._run, self._read_maps, self._settings = run, read_maps, settings
        self._name = spec or type(module).__name__
        known = dict(module.named_modules(remove_duplicate=False))
        if unknown := [name for name in layers if name not in known]:
            raise UserError(f"{self._name} has no layer {unknown[0]!r}; named_modules() lists its layers.")
        self._layers = {name: known[name] for name in layers}

        _, self._probe_placement, maps = self._forward(np.full(_PROBE_SHAPE, 128, np.uint8))
        self._strides = self._usable_strides(maps, self._probe_placement)
        self.map_shapes = {
            name: MapShape(aligned_stride(stride), maps[name].shape[1])
            for name, stride in self._strides.items()
        }

    @cached_property
    def fingerprint(self) -> str:
        shapes = [tuple(shape) for shape in self.map_shapes.values()]
        settings = self.class_names, shapes, self._probe_placement.input_wh, self._settings
        return hashlib.sha256(f"{weights_digest(self.module)} {settings}".encode()).hexdigest()

    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        return [self._detect(image) for image in images]

    def _detect(self, image: InputImage) -> Output:
        started = clock(self.device)
        detections, placement, maps = self._forward(image.rgb)
        is_candidate = (detections.scores > MIN_SCORE) & detections.boxes.isfinite().all(1)
        candidates = detections[is_candidate].to(self.device)
        candidates = Detections(candidates.boxes.float(), candidates.scores.float(), candidates.classes)
        if ((candidates.classes < 0) | (candidates.classes >= len(self.class_names))).any():
            raise UserError(f"{self._name} gave a class outside its {len(self.class_names)} class names.")
        detected = clock(self.device)

        aligned = {}
        for name, stride in self._strides.items():
            if not placement.is_covered(maps[name], stride):
                raise self._misplaced(name, maps[name], placement)
            aligned[name] = align(maps[name].float(), stride, placement)
        sizes = torch.tensor([[placement.input_wh], [image.wh]], dtype=torch.float32, device=self.device)
        return Output(
            candidates,
            FeatureMaps(aligned, sizes[0], sizes[1]),
            network_seconds=detected - started,
            branch_seconds=clock(self.device) - detected,
        )

    @torch.no_grad()
    def _forward(self, rgb: np.ndarray) -> tuple[Detections, Placement, dict[str, Tensor]]:
        with recording(self._layers) as outputs:
            detections, placement = self._run(rgb)
        if idle := [name for name in self._layers if name not in outputs]:
            raise UserError(f"The layer {idle[0]!r} of {self._name} did not run, so it gives no map.")
        return detections, placement, self._read_maps(outputs, placement)

    def _usable_strides(self, maps: dict[str, Tensor], placement: Placement) -> dict[str, int]:
        strides = {}
        for name, feature_map in maps.items():
            if (stride := placement.stride_of(feature_map)) is None:
                raise self._misplaced(name, feature_map, placement)
            if FINEST_STRIDE <= aligned_stride(stride) <= COARSEST_STRIDE:
                strides[name] = stride
        if not strides:
            raise UserError(
                f"The layers {list(self._layers)} of {self._name} give no (1, C, H, W) map with a stride"
                f" from {FINEST_STRIDE} to {COARSEST_STRIDE}."
            )
        return dict(sorted(strides.items(), key=lambda item: item[1]))

    def _misplaced(self, name: str, feature_map: Tensor, placement: Placement) -> UserError:
        (width, height), (rows, columns) = placement.tensor_wh, feature_map.shape[2:]
        return UserError(
            f"The map {name!r} of {self._name} has {columns}×{rows} cells, which do not span an input of"
            f" {width}×{height} pixels. The Placement must give the size after resizing and after padding."
        )


def import_library(name: str, how_to_install: str) -> ModuleType:
    """An optional library, or a UserError that says what to give to `pip install`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"This model needs {name} ({error}): pip install {how_to_install}") from error
