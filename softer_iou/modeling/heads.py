"""What our three detector families share: the IoU branch, the pipeline, and the classes that they leave out.

`image_sizes` is Detectron2's (height, width) of each image.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.structures import Instances
from torch import Tensor, nn

from softer_iou.modeling.candidates import ImageSizes, to_instances, wh_tensor
from softer_iou.modeling.config import SCORE_FLOOR
from softer_iou.modeling.iou_branch import branch_losses
from softer_iou.modeling.matching import MAX_PAIRS, match
from softer_iou.nn.iou_branch import Features, IoUBranch
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.branch_context import BranchContext, FeatureMaps

_StockModule: Any = nn.Module  # stands for the Detectron2 class that follows among the bases


def is_frozen(module: nn.Module) -> bool:
    """Whether none of the module's parameters learns. Its losses are then not computed."""
    return not any(parameter.requires_grad for parameter in module.parameters())


class WithPipeline(_StockModule):
    """A first base class for a stock module that makes boxes, whose own arguments it passes on.

    Args:
        iou_branch: judges the candidates before the pipeline.
        pipeline: the post-processing, in place of the stock NMS.
        left_out: indices of classes that never become candidates.

    Attributes:
        available: the optional fields that the pipeline may use.
        keep_features: whether candidates carry the box head's features. They are large, so only on demand.
    """

    @configurable
    def __init__(
        self,
        *,
        iou_branch: IoUBranch | None = None,
        pipeline: str = "nms | top(100)",
        left_out: Collection[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.iou_branch, self.pipeline = iou_branch, Pipeline(pipeline)
        self.available = self.own_fields().union(iou_branch.fields if iou_branch else (), ["image_wh"])
        self.keep_features = "features" in self.pipeline.needs
        self.pipeline.check(self.available)
        kept = torch.tensor([index not in left_out for index in range(self.num_classes)])
        self.register_buffer("class_is_kept", kept, persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode, *args: Any) -> dict[str, Any]:
        stock = super().from_config(cfg, *args)
        return stock | {"left_out": cfg.MODEL.SOFTER_IOU.LEFT_OUT_CLASSES}

    def own_fields(self) -> frozenset[str]:
        """The optional fields that candidates have before the IoU branch."""
        return frozenset()

    def score_floor(self, configured: float) -> float:
        """The score that a candidate must exceed. The IoU branch learns on weak candidates too."""
        return min(configured, SCORE_FLOOR) if self.training else configured

    def finish(self, candidates: Detections, features: Features, image_sizes: ImageSizes) -> list[Instances]:
        """Run the IoU branch and the pipeline in input pixels, as a model does in anyone's own evaluation."""
        wh, context = wh_tensor(image_sizes, candidates.boxes.device), None
        candidates = candidates.replace(image_wh=wh[candidates.images])
        if self.iou_branch is not None:
            context = BranchContext(self.iou_branch, FeatureMaps(features, wh, wh))
            candidates = context.describe(candidates)
        return to_instances(self.pipeline(candidates, context), image_sizes)

    def iou_losses(
        self, candidates: Detections, features: Features, targets: Sequence[Instances]
    ) -> dict[str, Tensor]:
        """The IoU branch's losses. Among very many objects it sees a random share of the candidates."""
        most = MAX_PAIRS * len(targets) // max(1, *map(len, targets))
        if len(candidates) > most:
            candidates = candidates[
                torch.randperm(len(candidates), device=candidates.boxes.device)[:most].sort().values
            ]
        return (
            {} if self.iou_branch is None else branch_losses(self.iou_branch, features, targets, candidates)
        )


class RoiHeadsWithPipeline(WithPipeline):
    """`WithPipeline` for `StandardROIHeads` and its subclasses. Masks and keypoints are placed in float32."""

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.keypoint_on:
            list(self.keypoint_head.children())[-1].register_forward_hook(_plain_float32)

    def class_scores(self, predictor: nn.Module, logits: Tensor) -> Tensor:
        """(N, K) scores from a box predictor's (N, K + 1) logits, with zeros for the classes left out."""
        scores = logits.sigmoid() if getattr(predictor, "use_sigmoid_ce", False) else logits.softmax(1)
        return scores[:, :-1] * self.class_is_kept

    def label_and_sample_proposals(self, proposals: list[Instances], targets: list[Instances]) -> Any:
        """The stock samples, in bounded memory however many objects there are."""
        if all(len(t) * (len(t) + len(p)) <= MAX_PAIRS for p, t in zip(proposals, targets, strict=True)):
            return super().label_and_sample_proposals(proposals, targets)
        if self.proposal_append_gt:
            proposals = add_ground_truth_to_proposals(targets, proposals)
        samples = []
        for proposal, target in zip(proposals, targets, strict=True):
            matched, labels = match(self.proposal_matcher, target.gt_boxes, proposal.proposal_boxes)
            rows, gt_classes = self._sample_proposals(matched, labels, target.gt_classes)
            fields = proposal[rows].get_fields() | (target[matched[rows]].get_fields() if len(target) else {})
            samples.append(Instances(proposal.image_size, **fields | {"gt_classes": gt_classes}))
        return samples

    def _forward_mask(self, features: Features, instances: list[Instances]) -> Any:
        if not self.mask_on or (self.training and is_frozen(self.mask_head)):
            return {} if self.training else instances
        return super()._forward_mask(_float32(features), instances)

    def _forward_keypoint(self, features: Features, instances: list[Instances]) -> Any:
        if not self.keypoint_on or (self.training and is_frozen(self.keypoint_head)):
            return {} if self.training else instances
        return super()._forward_keypoint(_float32(features), instances)


def _float32(features: Features) -> Features:
    """Detectron2's poolers round the boxes to the precision of the maps."""
    return {name: level.float() for name, level in features.items()}


def _plain_float32(_layer: nn.Module, _inputs: object, heatmaps: Tensor) -> Tensor:
    """Detectron2 decodes heatmaps in their own precision, and only in the default memory layout."""
    return heatmaps.float().contiguous()
