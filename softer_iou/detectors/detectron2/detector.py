"""A Detectron2 model as a `Detector`. Evaluation, ablation and prediction all go through it."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import ImageList, Instances

from softer_iou.data.class_map import listed
from softer_iou.data.images import FULL_RANGE
from softer_iou.detectors.detectron2.classes import ClassMap, name_classes
from softer_iou.detectors.detectron2.model import (
    Model,
    build,
    is_backbone_only,
    load_detector,
    read_weights,
)
from softer_iou.detectors.detectron2.transforms import Input, inference_input
from softer_iou.detectors.protocol import Detector, InputImage, Output, batch_size, clock, in_batches
from softer_iou.detectors.views import Views
from softer_iou.detectors.with_branch import WithBranch
from softer_iou.errors import UserError
from softer_iou.modeling import SofterRetinaNet
from softer_iou.modeling.candidates import split_images, to_instances, wh_tensor
from softer_iou.nn.weights import weights_digest
from softer_iou.ops.geometry import clip
from softer_iou.postprocess import Detections
from softer_iou.postprocess.branch_context import FeatureMaps
from softer_iou.training.hardware import autocast, choose_dtype
from softer_iou.training.run_folder import flatten

logger = logging.getLogger(__name__)

# Settings that act after the candidates, or in training only.
_NOT_SHAPING = (
    "MODEL.WEIGHTS",
    *(
        f"MODEL.SOFTER_IOU.{key}"
        for key in "PIPELINE SCORE_THRESHOLD TUNED_ON DATA SPLITS SOLVER TILE FLIP IMAGE_SIDE".split()  # noqa: SIM905
    ),
)


class Detectron2Detector:
    """The model up to its candidates, before its IoU branch; `with_branch` adds that.

    Attributes:
        batch_size: the most images that go through at once. Only those of one size do, so none is padded.
        heads: the module that holds the model's `iou_branch` and `pipeline`.
        white_level: the value of a 16-bit image that is white to this model, for `read_image`.
        views: the tiles and flips that the config asks for. This detector itself takes one look.
        left_out: indices of the `class_names` that it never gives, and that its IoU branch has not learned.
    """

    def __init__(self, cfg: CfgNode, model: Model, class_names: Sequence[str]) -> None:
        self.cfg, self.model, self.class_names = cfg, model.eval(), tuple(class_names)
        self.heads = model if isinstance(model, SofterRetinaNet) else model.roi_heads
        self.device = next(model.parameters()).device
        self.dtype = choose_dtype(cfg.MODEL.SOFTER_IOU.PRECISION, self.device)
        self.batch_size = batch_size(self.device)
        self.white_level: int = cfg.MODEL.SOFTER_IOU.WHITE_LEVEL or FULL_RANGE
        self.views = Views(cfg.MODEL.SOFTER_IOU.TILE, cfg.MODEL.SOFTER_IOU.FLIP)
        self.left_out = frozenset(cfg.MODEL.SOFTER_IOU.LEFT_OUT_CLASSES)
        self.fields: frozenset[str] = self.heads.available & {"box_std", "features"}

    @classmethod
    def load(
        cls,
        cfg: CfgNode,
        weights: str,
        dataset_classes: Sequence[str] | None = None,
        class_map: ClassMap | None = None,
        white_level: int = FULL_RANGE,
    ) -> "Detectron2Detector":
        """Load every tensor. The detector's `cfg` names the weights and the classes, so a dump carries them.

        Args:
            weights: a path, a URL or a `detectron2://` name.
            dataset_classes: the classes of the dataset at hand, whose spelling the model's then take.
            class_map: from `read_class_map`; the dataset's name for each class that it spells otherwise.
            white_level: that dataset's, for a model that has none of its own.
        """
        checkpoint = read_weights(weights)
        if is_backbone_only(checkpoint):
            raise UserError(f"{weights} is an ImageNet backbone, not a trained detector: give --weights FILE")
        cfg = cfg.clone()
        cfg.MODEL.WEIGHTS, added = weights, cfg.MODEL.SOFTER_IOU
        name_classes(cfg, checkpoint, dataset_classes, class_map or {})
        if not added.WHITE_LEVEL or (added.WHITE_LEVEL == FULL_RANGE and checkpoint.class_names is None):
            added.WHITE_LEVEL = 0 if white_level == FULL_RANGE else white_level
        if left_out := [added.CLASS_NAMES[index] for index in added.LEFT_OUT_CLASSES]:
            logger.info("This model leaves out the classes %s.", listed(left_out))
        model = build(cfg)
        load_detector(model, checkpoint.model, weights)
        return cls(cfg, model, added.CLASS_NAMES)

    def with_branch(self) -> Detector:
        """The whole model: this detector with its IoU branch, if it has one."""
        branch = self.heads.iou_branch
        return self if branch is None else WithBranch(self, branch, self.dtype)

    @cached_property
    def weights_digest(self) -> str:
        return weights_digest(self.model)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.weights_digest} {self.dtype}".encode())
        for key, value in sorted(flatten(self.cfg)):
            if key.startswith(("MODEL.", "INPUT.")) and not key.startswith(_NOT_SHAPING):
                digest.update(f"{key}={value}".encode())
        return digest.hexdigest()

    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        inputs = [inference_input(self.cfg, image.rgb) for image in images]
        return in_batches(self.forward, inputs, [each["image"].shape for each in inputs], self.batch_size)

    def feature_maps(self, image: InputImage) -> FeatureMaps:
        return self._backbone([inference_input(self.cfg, image.rgb)])[1]

    @torch.no_grad()
    def forward(self, batch: list[Input]) -> list[Output]:
        """The outputs for resized images of one size, each a dict of `image`, `height` and `width`."""
        started = clock(self.device)
        images, maps = self._backbone(batch)
        outputs = []
        for index, found in enumerate(split_images(self._candidates(images, maps), len(batch))):
            own = maps.of_image(index) if len(batch) > 1 else maps
            found = found.scale(1 / own.input_scale)
            found = found.replace(
                boxes=clip(found.boxes, own.image_wh), images=torch.zeros_like(found.images)
            )
            outputs.append(Output(found, own))
        seconds = (clock(self.device) - started) / len(batch)
        return [replace(output, network_seconds=seconds) for output in outputs]

    @torch.no_grad()
    def masks_and_keypoints(self, output: Output, final: Detections) -> Instances:
        """`final` with the output of the mask and keypoint heads on its boxes, in original-image pixels."""
        maps = cast(FeatureMaps, output.maps)
        input_size, image_size = (wh[0].flip(0).int().tolist() for wh in (maps.input_wh, maps.image_wh))
        with autocast(self.device, self.dtype):
            given = to_instances(final.scale(maps.input_scale), [tuple(input_size)])
            instances = self.heads.forward_with_given_boxes(maps.by_name, given)[0]
        if instances.has("pred_masks"):
            instances.pred_masks = instances.pred_masks.float()
        return detector_postprocess(instances, *image_size)

    @torch.no_grad()
    def _backbone(self, batch: list[Input]) -> tuple[ImageList, FeatureMaps]:
        with autocast(self.device, self.dtype):
            images = self.model.preprocess_image(batch)
            features = self.model.backbone(images.tensor)
        originals = [(each["height"], each["width"]) for each in batch]
        return images, FeatureMaps(
            features, *(wh_tensor(each, self.device) for each in (images.image_sizes, originals))
        )

    def _candidates(self, images: ImageList, maps: FeatureMaps) -> Detections:
        """In input pixels."""
        model, features = self.model, maps.by_name
        with autocast(self.device, self.dtype):
            if isinstance(model, SofterRetinaNet):
                levels = [features[name] for name in model.head_in_features]
                return model.candidates(levels, model.head(levels), images.image_sizes)
            return self.heads.candidates(features, model.proposal_generator(images, features)[0])
