import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from softer_iou import Detections, UserError
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.model import build
from softer_iou.modeling import IoUBranch, PyramidPooler, SofterOutputLayers
from softer_iou.modeling.candidates import select
from softer_iou.modeling.iou_branch import branch_losses
from softer_iou.nn.iou_heads import EdgeHead, FcHead
from softer_iou.nn.iou_samples import TrainingImage, boxes_to_classify, boxes_to_judge, jitter_boxes
from softer_iou.ops.geometry import CornerTransform, paired_iou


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


def test_jitter_is_balanced_over_iou_and_stays_in_the_image():
    torch.manual_seed(0)
    truth = torch.tensor([[0.0, 0, 300, 200], [100, 50, 110, 150], [250, 150, 300, 200]])
    boxes, source = jitter_boxes(truth, torch.tensor([300.0, 200]), 6000, 0.4)
    shares = paired_iou(boxes, truth[source]).histc(6, 0.4, 1) / 6000
    assert (shares - 1 / 6).abs().max() < 0.035
    assert boxes.min() >= 0 and boxes[:, 2].max() <= 300 and boxes[:, 3].max() <= 200


OBJECTS = Instances(
    (100, 100),
    gt_boxes=Boxes(torch.tensor([[0.0, 0, 40, 40], [50, 50, 90, 90]])),
    gt_classes=torch.tensor([1, 0]),
)
# On the first object; on it with the wrong class; at IoU 0.45 with the second; on nothing.
FOUND = Detections(
    [[0, 0, 40, 30], [0, 0, 40, 36], [50, 50, 90, 68], [60, 0, 90, 30]], [0.5] * 4, [1, 0, 0, 1]
)


def training_image(target):
    wh = torch.tensor(target.image_size[::-1], dtype=torch.float32)
    return TrainingImage(
        wh, target.gt_boxes.tensor, target.gt_classes, FOUND.boxes, FOUND.scores, FOUND.classes
    )


def test_the_head_trains_on_the_candidates_that_are_near_an_object_of_their_class():
    boxes, classes, truth = boxes_to_judge(training_image(OBJECTS), jittered=0, own=9, min_iou=0.4)
    rows = sorted(zip(boxes[:, 3].tolist(), classes.tolist(), truth[:, 3].tolist(), strict=True))
    assert rows == [(30, 1, 40), (68, 0, 90)]
    assert len(boxes_to_judge(training_image(OBJECTS), jittered=5, own=1, min_iou=0.4)[0]) == 6


def test_the_classifier_trains_on_what_each_candidate_really_covers():
    boxes, classes = boxes_to_classify(training_image(OBJECTS), background=2)
    rows = sorted(zip(boxes[:, 0].tolist(), classes.tolist(), strict=True))
    assert rows == [(0, 1), (0, 1), (50, 2), (60, 2)]
    assert boxes_to_classify(training_image(OBJECTS[:0]), background=2)[1].tolist() == [2] * 4


@pytest.mark.parametrize("head", [FcHead, EdgeHead])
def test_a_heads_loss_is_least_where_it_reports_the_true_iou(head):
    raw = torch.linspace(-3, 3, 601)
    losses = torch.stack([head.iou_loss(value, torch.tensor(0.85)) for value in raw])
    assert head.iou(raw[losses.argmin()]).item() == pytest.approx(0.85, abs=0.005)


def test_the_edge_head_learns_to_move_boxes_onto_a_square():
    torch.manual_seed(0)
    branch = IoUBranch(in_features=["map"], in_channels=2, pooler=PyramidPooler(10, [1.0]), num_classes=1)
    features = {"map": torch.zeros(1, 2, 100, 100)}
    features["map"][0, 0, 30:70, 20:80] = features["map"][0, 1] = 1
    square = torch.tensor([[20.0, 30, 80, 70]])
    target = Instances((100, 100), gt_boxes=Boxes(square), gt_classes=torch.tensor([0]))
    optimizer = torch.optim.AdamW(branch.parameters(), 2e-3)
    for _ in range(80):
        optimizer.zero_grad()
        sum(branch_losses(branch, features, [target], Detections.cat([])).values()).backward()
        optimizer.step()
    boxes, zeros = jitter_boxes(square, torch.tensor([100.0, 100]), 200, 0.6)
    fields = branch.describe(features, boxes, zeros, zeros, torch.tensor([[100.0, 100]]))
    before, after = paired_iou(boxes, square), paired_iou(fields["next_boxes"], square)
    assert after.mean() > 0.9 > 0.82 > before.mean()
    assert torch.stack([fields["pred_iou"], before]).corrcoef()[0, 1] > 0.8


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
    assert torch.equal(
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
