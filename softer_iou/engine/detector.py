"""A trained model, run up to its candidates. Evaluation, ablation and prediction all go through it."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import ImageList, Instances
from torch import Tensor

from softer_iou.data import ImageRecord, read_image
from softer_iou.engine.hardware import autocast, choose_dtype
from softer_iou.engine.inputs import Input, inference_input, prefetch
from softer_iou.engine.model import (
    Model,
    build,
    is_backbone_only,
    load_detector,
    read_weights,
    stored_class_count,
)
from softer_iou.engine.progress import progress_bar
from softer_iou.errors import UserError
from softer_iou.modeling import SofterRetinaNet
from softer_iou.modeling.candidates import NetworkContext, to_instances
from softer_iou.modeling.config import class_head
from softer_iou.modeling.pooler import size_tensor
from softer_iou.ops.geometry import clip
from softer_iou.postprocess import Detections


@dataclass
class Pass:
    """One image's way through the network. Candidates are in original-image pixels."""

    candidates: Detections
    context: NetworkContext | None
    features: dict[str, Tensor]
    input_size: tuple[int, int]
    image_size: tuple[int, int]
    network_seconds: float
    iou_head_seconds: float


class Detector:
    """Images go through one at a time, so that no result depends on its neighbours' padding."""

    def __init__(self, cfg: CfgNode, model: Model, class_names: Sequence[str]) -> None:
        self.cfg, self.model, self.class_names = cfg, model.eval(), tuple(class_names)
        self.heads = model if isinstance(model, SofterRetinaNet) else model.roi_heads
        self.device = next(model.parameters()).device
        self.dtype = choose_dtype(cfg, self.device)

    @classmethod
    def load(cls, cfg: CfgNode, weights: str, dataset_classes: Sequence[str] | None = None) -> "Detector":
        """Load every tensor. A checkpoint without class names takes the dataset's, or else their numbers."""
        checkpoint = read_weights(weights)
        if is_backbone_only(checkpoint):
            raise UserError(f"{weights} is an ImageNet backbone, not a trained detector: give --weights FILE")
        count = stored_class_count(cfg, checkpoint)
        names = checkpoint.class_names or dataset_classes or [str(index) for index in range(count)]
        if len(names) != count:
            raise UserError(
                f"{weights} has {count} classes and no names for them, and the dataset has {len(names)}: "
                "use a dataset that declares the classes it was trained on"
            )
        cfg = cfg.clone()
        class_head(cfg).NUM_CLASSES, cfg.MODEL.WEIGHTS = count, weights
        model = build(cfg)
        load_detector(model, checkpoint.model, weights)
        return cls(cfg, model, names)

    def run(self, records: Sequence[ImageRecord], given: Sequence[Detections] = ()) -> Iterator[Pass]:
        """Each image's pass, in order, with a progress bar. `given` is as in `forward`, one for each."""

        def load(record: ImageRecord) -> Input:
            return inference_input(self.cfg, read_image(record.path, record.apply_exif))

        with progress_bar() as bar:
            task = bar.add_task("detecting", total=len(records), note="")
            for index, image in enumerate(prefetch(load, records, self.cfg.DATALOADER.NUM_WORKERS)):
                yield self.forward(image, given[index] if given else None)
                bar.advance(task)

    def __call__(self, rgb: np.ndarray, given: Detections | None = None) -> Pass:
        return self.forward(inference_input(self.cfg, rgb), given)

    @torch.no_grad()  # inference_mode would block the gradients that `refine` takes
    def forward(self, image: Input, given: Detections | None = None) -> Pass:
        """`given` boxes, in original-image pixels, take the place of the model's own candidates."""
        model, started = self.model, self._clock()
        with autocast(self.device, self.dtype):
            images = model.preprocess_image([image])
            features = model.backbone(images.tensor)
        input_size, image_size = tuple(images.image_sizes[0]), (image["height"], image["width"])
        sizes = size_tensor([image_size], self.device)
        input_scale = size_tensor([input_size], self.device) / sizes
        if given is None:
            found = _rescale(self._candidates(images, features), 1 / input_scale)
            found = found.replace(boxes=clip(found.boxes, sizes))
        else:
            found = given[given.boxes.isfinite().all(1)].replace(voters=None).to(self.device)
            found = found.replace(boxes=found.boxes.float(), images=torch.zeros_like(found.images))
        context, before_head = None, self._clock()
        if self.heads.iou_branch is not None:
            context = NetworkContext(self.heads.iou_branch, features, input_scale, sizes, self.dtype)
            found = context.describe(found)
        seconds = before_head - started, self._clock() - before_head if context else 0.0
        return Pass(found, context, features, input_size, image_size, *seconds)

    def _candidates(self, images: ImageList, features: dict[str, Tensor]) -> Detections:
        model = self.model
        with autocast(self.device, self.dtype):
            if isinstance(model, SofterRetinaNet):
                maps = [features[name] for name in model.head_in_features]
                return model.candidates(maps, model.head(maps), images.image_sizes)
            return self.heads.candidates(features, model.proposal_generator(images, features)[0])

    @torch.no_grad()
    def masks_and_keypoints(self, seen: Pass, final: Detections) -> Instances:
        """`final` with the output of the mask and keypoint heads on its boxes, in original-image pixels."""
        scale = size_tensor([seen.input_size], self.device) / size_tensor([seen.image_size], self.device)
        with autocast(self.device, self.dtype):
            given = to_instances(_rescale(final, scale), [seen.input_size])
            instances = self.heads.forward_with_given_boxes(seen.features, given)[0]
        if instances.has("pred_masks"):
            instances.pred_masks = instances.pred_masks.float()
        return detector_postprocess(instances, *seen.image_size)

    def weights_digest(self) -> str:
        """A hash of every tensor."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _rescale(detections: Detections, scale: Tensor) -> Detections:
    names = {"boxes", "box_std"} & detections.columns().keys()
    return detections.replace(**{name: getattr(detections, name) * scale.repeat(1, 2) for name in names})
