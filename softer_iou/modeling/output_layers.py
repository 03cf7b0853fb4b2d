"""The box predictor: class scores, boxes, and the variance branch with its KL loss."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.ops.geometry import CornerTransform, pixels_per_delta
from softer_iou.ops.kl_loss import FORMS, kl_loss, precision


def of_class(per_class: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
    """Pick (len(rows), 4) values from (N, K·4), where K is 1 for a class-agnostic layer."""
    choices = per_class.shape[1] // 4
    return per_class.unflatten(1, (choices, 4))[rows, classes.clamp(max=choices - 1)]


class SofterOutputLayers(FastRCNNOutputLayers):
    """`FastRCNNOutputLayers` in float32, with corner deltas and a variance for each edge.

    Args:
        box_encoding: "corners", or "center" for a stock regressor. The state dict records it.
        variance_form: "absval" or "log_var" (see `ops.kl_loss`); None for no variance branch.
        variance_floor: added to |z| in the "absval" form.
        kl_weight: weight of the KL loss, which takes the place of the box regression loss, and its
            weight too.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        box_encoding: str = "corners",
        variance_form: str | None = "absval",
        variance_floor: float = 0.25,
        kl_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        if box_encoding not in ("corners", "center"):
            raise UserError(f"BOX_ENCODING is {box_encoding!r}; choose from corners, center")
        if variance_form not in (*FORMS, None):
            raise UserError(f"VARIANCE.FORM is {variance_form!r}; choose from {', '.join(FORMS)}")
        if box_encoding == "corners":
            kwargs["box2box_transform"] = CornerTransform()
        super().__init__(input_shape, **kwargs)
        self.box_encoding, self.variance_form = box_encoding, variance_form
        self.variance_floor, self.kl_weight = variance_floor, kl_weight
        # Both encodings have weights of one shape, and AbsVal and log-variance too. These buffers tell
        # them apart in any trainer's checkpoint.
        if box_encoding == "corners":
            self.register_buffer("corner_deltas", torch.ones(()))
        if variance_form:
            self.variance = nn.Linear(self.bbox_pred.in_features, self.bbox_pred.out_features)
            nn.init.normal_(self.variance.weight, std=1e-4)
            nn.init.constant_(self.variance.bias, 1.0 if variance_form == "absval" else 0.0)
            self.variance.register_buffer("form", torch.tensor(FORMS.index(variance_form)))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        variance = cfg.MODEL.SOFTER_IOU.VARIANCE
        return super().from_config(cfg, input_shape) | {
            "box_encoding": cfg.MODEL.SOFTER_IOU.BOX_ENCODING,
            "variance_form": variance.FORM if variance.ENABLED else None,
            "variance_floor": variance.FLOOR,
            "kl_weight": variance.LOSS_WEIGHT,
        }

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Class logits, box deltas and the variance branch's raw output."""
        with torch.autocast(x.device.type, enabled=False):  # half-precision scores are full of ties
            x = x.flatten(1).float()
            return self.cls_score(x), self.bbox_pred(x), self.variance(x) if self.variance_form else None

    def losses(
        self, predictions: tuple[Tensor, Tensor, Any], proposals: list[Instances]
    ) -> dict[str, Tensor]:
        logits, deltas, z = predictions
        losses = super().losses((logits, deltas), proposals) if self.cls_score.weight.requires_grad else {}
        if not self.variance_form:
            return losses
        boxes = torch.cat([p.proposal_boxes.tensor for p in proposals])
        gt_boxes = torch.cat(
            [(p.gt_boxes if p.has("gt_boxes") else p.proposal_boxes).tensor for p in proposals]
        )
        gt_classes = torch.cat([p.gt_classes for p in proposals])
        rows = ((gt_classes >= 0) & (gt_classes < self.num_classes)).nonzero()[:, 0]
        classes = gt_classes[rows]
        pred_boxes = self.box2box_transform.apply_deltas(of_class(deltas, rows, classes), boxes[rows])
        error = (pred_boxes - gt_boxes[rows]) / pixels_per_delta(boxes[rows])
        loss = kl_loss(error, of_class(z, rows, classes), self.variance_form, self.variance_floor).sum()
        losses.pop("loss_box_reg", None)
        weight = self.kl_weight * self.loss_weight.get("loss_box_reg", 1.0)
        return losses | {"loss_kl": weight * loss / max(len(gt_classes), 1)}

    def box_std(self, z: Tensor, proposal_boxes: Tensor) -> Tensor:
        """σ of each edge in the proposals' pixels, from (N, 4) raw outputs."""
        delta_std = precision(z, str(self.variance_form), self.variance_floor).rsqrt()
        return delta_std * pixels_per_delta(proposal_boxes)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored = "corners" if f"{prefix}corner_deltas" in state else "center"
        if f"{prefix}bbox_pred.weight" in state and stored != self.box_encoding:
            raise UserError(
                f"the checkpoint's box regressor predicts {stored} deltas, and this model reads them as "
                f"{self.box_encoding}: set MODEL.SOFTER_IOU.BOX_ENCODING to {stored}"
            )
        if self.variance_form and f"{prefix}variance.form" in state:
            form = FORMS[int(state[f"{prefix}variance.form"])]
            if form != self.variance_form:
                raise UserError(
                    f"the checkpoint's variance branch is {form}, and this model's is {self.variance_form}: "
                    f"set MODEL.SOFTER_IOU.VARIANCE.FORM to {form}"
                )
        super()._load_from_state_dict(state, prefix, *args)
