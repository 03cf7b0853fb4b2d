import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from softer_iou import UserError
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.model import build
from softer_iou.modeling import PyramidPooler, SofterOutputLayers
from softer_iou.modeling.candidates import select
from softer_iou.ops.geometry import CornerTransform


def predictor(**options):
    centre = Box2BoxTransform((10, 10, 5, 5))
    return SofterOutputLayers(ShapeSpec(channels=4), box2box_transform=centre, num_classes=2, **options)


def labelled(boxes):
    boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    truth = Instances((64, 64), gt_boxes=Boxes(boxes), gt_classes=torch.zeros(len(boxes), dtype=torch.long))
    return {"image": torch.rand(3, 64, 64) * 255, "instances": truth}


def test_corner_deltas_are_tenths_of_the_proposal():
    proposal, target = torch.tensor([[0.0, 0, 100, 50]]), torch.tensor([[10.0, -5, 80, 60]])
    deltas = CornerTransform().get_deltas(proposal, target)
    assert deltas.tolist() == [[1, -1, -2, 2]]
    assert torch.equal(CornerTransform().apply_deltas(deltas, proposal), target)


@pytest.mark.parametrize("encoding", ["corners", "center"])
def test_kl_loss_takes_the_true_class_on_foreground_over_all_rois(encoding):
    boxes = torch.tensor([[0.0, 0, 100, 50]] * 2)
    proposals = Instances((99, 99), proposal_boxes=Boxes(boxes), gt_classes=torch.tensor([1, 2]))
    proposals.gt_boxes = Boxes(boxes + torch.tensor([5.0, 0, 0, 10]))  # errors of 0.5, 0, 0 and 2
    z = torch.tensor([[9.0] * 4 + [-0.75] * 4] * 2)
    with EventStorage():
        losses = predictor(box_encoding=encoding).losses(
            (torch.zeros(2, 3), torch.zeros(2, 8), z), [proposals]
        )
    assert losses["loss_kl"].item() == pytest.approx(0.5 * (0.125 + 1.5) / 2, abs=1e-3)


def test_std_is_in_the_proposals_pixels():
    std = predictor().box_std(torch.full((1, 4), 3.75), torch.tensor([[0.0, 0, 100, 50]]))
    assert std.tolist() == [[5, 2.5, 5, 2.5]]


@pytest.mark.parametrize(
    ("stored", "reader", "message"),
    [
        ({"box_encoding": "center"}, {}, "BOX_ENCODING to center"),
        ({}, {"box_encoding": "center"}, "BOX_ENCODING to corners"),
        ({"variance_form": "log_var"}, {}, "FORM to log_var"),
    ],
)
def test_weights_of_the_same_shape_and_another_meaning_are_refused(stored, reader, message):
    with pytest.raises(UserError, match=message):
        predictor(**reader).load_state_dict(predictor(**stored).state_dict(), strict=False)


def test_candidates_keep_their_roi_when_others_are_not_finite():
    boxes = torch.tensor(
        [[0, 0, torch.nan, 5], [0, 0, torch.inf, 5], [5, 5, 1, 1], [1, 2, 30, 4], [0, 0, 5, 5]]
    )
    scores = torch.tensor([[0.9], [0.9], [0.9], [0.8], [0.05]])
    found, rows = select(scores, boxes, torch.zeros(5, dtype=torch.long), [(10, 20)], 0.05)
    assert rows.tolist() == [3] and found.boxes.tolist() == [[1, 2, 20, 4]]


@pytest.mark.parametrize("kind", ["ROIAlignV2", "ROIAlign", "ROIPool"])
def test_stock_poolers_give_stock_values(kind):
    torch.manual_seed(0)
    maps, corner = [torch.randn(2, 3, n, n) for n in (64, 32, 16)], torch.rand(40, 2) * 100
    boxes = [Boxes(b) for b in torch.cat([corner, corner + 4 + torch.rand(40, 1) * 600], 1).split([25, 15])]
    scales = [1 / 8, 1 / 16, 1 / 32]
    torch.testing.assert_close(
        PyramidPooler(3, scales, kind)(maps, boxes), ROIPooler(3, scales, 0, kind)(maps, boxes)
    )


@pytest.mark.parametrize("boxes", [[], [8, 8, 40, 40]])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("overrides", "losses"),
    [
        ("", "kl iou next_box next_iou next_cls"),
        (
            "MODEL.ROI_HEADS.NUM_CLASSES 1 MODEL.SOFTER_IOU.VARIANCE.FORM log_var",
            "kl iou next_box next_iou next_cls",
        ),
        ("MODEL.SOFTER_IOU.IOU.ENABLED False MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIPool", "kl"),
        ("MODEL.SOFTER_IOU.VARIANCE.ENABLED False MODEL.SOFTER_IOU.IOU.HEAD fc", "box_reg iou next_cls"),
        ("MODEL.SOFTER_IOU.IOU.RECLASSIFY False", "kl iou next_box next_iou"),
        ("MODEL.SOFTER_IOU.IOU.HEAD edges", "kl iou next_box next_iou next_cls"),
    ],
)
def test_every_parameter_gets_a_finite_gradient(overrides, losses, half, boxes):
    torch.manual_seed(0)
    model = build(load_config("demo", ["MODEL.DEVICE", "cpu", *overrides.split()]))
    with EventStorage(), torch.autocast("cpu", enabled=half):
        found = model([labelled(boxes), labelled([])])
    sum(found.values()).backward()
    assert found.keys() == {f"loss_{name}" for name in f"cls rpn_cls rpn_loc {losses}".split()}
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_scores_are_float32_under_autocast():
    with torch.autocast("cpu"):
        assert {out.dtype for out in predictor()(torch.randn(3, 4).bfloat16())} == {torch.float32}


def test_a_stage_without_its_head_is_refused_when_the_model_is_built():
    overrides = ["MODEL.SOFTER_IOU.IOU.ENABLED", "False", "MODEL.SOFTER_IOU.PIPELINE", "iou_guided_nms"]
    with pytest.raises(UserError, match=r"iou_guided_nms.*IoU head"):
        build(load_config("demo", overrides))


def test_the_fine_fpn_gives_the_stock_levels_and_the_resnets_first_map():
    torch.manual_seed(0)
    bands = ["MODEL.BACKBONE.NAME", "build_resnet_fine_fpn_backbone", "MODEL.SOFTER_IOU.IOU.HEAD", "bands"]
    fine, stock = (build(load_config("r18_cpu", ["MODEL.DEVICE", "cpu", *more])) for more in (bands, []))
    stock.backbone.load_state_dict(fine.backbone.state_dict())
    image, resnet = torch.randn(1, 3, 64, 96), stock.backbone.bottom_up
    expected = stock.backbone(image) | {"res2": resnet.res2(resnet.stem(image))}
    torch.testing.assert_close(fine.backbone(image), expected, rtol=0, atol=0)
    assert fine.roi_heads.iou_branch.fine_map.in_features == ["res2", "p3", "p4", "p5"]


@pytest.mark.parametrize(
    ("enabled", "head", "backbone"),
    [("true", "edges", "build_resnet_fpn_backbone"), ("false", "bands", "build_resnet_fine_fpn_backbone")],
)
def test_freezing_adds_a_band_head_only_where_the_config_has_no_branch(tmp_path, enabled, head, backbone):
    (tmp_path / "config.yaml").write_text(
        "MODEL: {BACKBONE: {NAME: build_resnet_fpn_backbone}, FPN: {IN_FEATURES: [res3, res4, res5]},"
        " ROI_HEADS: {NAME: SofterROIHeads},"
        f" SOFTER_IOU: {{IOU: {{ENABLED: {enabled}, HEAD: edges}}}}}}"
    )
    model = load_config(tmp_path, training=True, freeze_detector=True).MODEL
    assert [head, backbone] == [model.SOFTER_IOU.IOU.HEAD, model.BACKBONE.NAME]
