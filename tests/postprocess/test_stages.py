"""Single stages, on cases that can be checked by hand."""

from types import SimpleNamespace

import pytest
import torch
from ops.oracles import scene
from torchvision.ops import box_iou

from softer_iou import Detections, Pipeline

PAIR = Detections([(0, 0, 100, 100), (0, 0, 100, 80)], [0.9, 0.8], [0, 0], [[4] * 4, [2] * 4], [0.5, 0.7])


@pytest.mark.parametrize(
    ("spec", "scores", "y2"),
    [
        ("soft_nms(method=linear)", [0.9, 0.16], [100, 80]),
        ("soft_nms(sigma=0.5)", [0.9, 0.2224], [100, 80]),
        ("soft_nms(method=gompertz)", [0.9, 0.1485], [100, 80]),
        ("matrix_nms", [0.9, 0.2224], [100, 80]),
        ("softer_nms", [0.9, 0.2224], [84, 84]),
        ("softer_nms(vote_threshold=0.85, method=linear)", [0.9, 0.16], [100, 80]),
        ("nms | variance_vote(sigma_t=0.02)", [0.9], [92.98]),
        ("nms | variance_vote(score_power=1)", [0.9], [93.50]),
        ("nms | score_vote", [0.9], [96.96]),
        ("soft_nms | nms | threshold(0.85) | score_vote", [0.9], [96.96]),
        ("threshold(0.85) | nms | score_vote", [0.9], [100]),
        ("nms(0.797)", [0.9], [100]),
        ("nms(0.797, overlap=diou)", [0.9, 0.8], [100, 80]),
        ("iou_guided_nms", [0.9], [80]),
        ("rescore", [0.392, 0.225], [80, 100]),
        ("rescore(iou_power=1) | nms", [0.56], [80]),
        ("threshold(0.8)", [0.9, 0.8], [100, 80]),
        ("top(1)", [0.9], [100]),
    ],
)
def test_a_pair_of_boxes(spec, scores, y2):
    result = Pipeline(spec)(PAIR)
    assert result.scores.tolist() == pytest.approx(scores, abs=1e-4)
    assert result.boxes[:, 3].tolist() == pytest.approx(y2, abs=0.01)


@pytest.mark.parametrize("name", ["threshold", "soft_nms", "softer_nms", "matrix_nms"])
def test_a_lone_box_under_the_floor_is_dropped(name):
    assert len(Pipeline(f"{name}(min_score=0.3)")(PAIR[0].replace(scores=[0.2988]))) == 0


@pytest.mark.parametrize(("weight", "threshold"), [(0.5, 0.5), (1, 0.7), (0, 0.5)])
def test_consensus_is_its_formula_and_changes_only_the_predicted_iou(weight, threshold):
    torch.manual_seed(0)
    d = Pipeline("top(200)")(Detections(*scene(200, num_classes=3)))
    moved = d.boxes + 30 * torch.rand(200, 1)
    d = d.replace(pred_iou=torch.rand(200), next_iou=torch.rand(200), next_boxes=moved)
    votes = (box_iou(d.boxes, moved) > threshold) * (d.classes[:, None] == d.classes) * d.scores
    total = votes.sum(1, keepdim=True)
    assert total.any() and not total.all()
    means = torch.where(total > 0, votes @ moved / total, moved)
    q = (1 - weight) * d.pred_iou + weight * d.next_iou * box_iou(d.boxes, means).diagonal()
    result = Pipeline(f"consensus({weight}, {threshold})")(d)
    torch.testing.assert_close(result.columns(), d.replace(pred_iou=q).columns(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("agnostic", "y2"), [(False, 100), (True, 92.98)])
def test_other_classes_vote_only_after_agnostic_suppression(agnostic, y2):
    result = Pipeline(f"nms(agnostic={agnostic}) | variance_vote")(PAIR.replace(classes=[0, 1]))
    assert result.boxes[0, 3].item() == pytest.approx(y2, abs=0.01)


def test_voters_pass_from_one_pipeline_to_the_next():
    assert Pipeline("variance_vote")(Pipeline("nms")(PAIR)).boxes[0, 3].item() == pytest.approx(
        92.98, abs=0.01
    )


@pytest.mark.parametrize("name", ["soft_nms", "matrix_nms", "softer_nms"])
def test_a_setting_that_the_method_ignores_is_pointed_out(name, recwarn):
    Pipeline(f"{name}(method=gaussian, sigma=0.4, iou_threshold=0.3, b=5)")(PAIR)
    Pipeline(f"{name}(method=linear, iou_threshold=0.6)")(PAIR)
    assert not [warning for warning in recwarn if "no effect" in str(warning.message)]
    with pytest.warns(UserWarning, match="iou_threshold=0.6 has no effect .* give method='linear'"):
        result = Pipeline(f"{name}(iou_threshold=0.6)")(PAIR)
    assert torch.equal(result.scores, Pipeline(name)(PAIR).scores)


def test_calibrate():
    std = Pipeline("calibrate(scale=2, power=0.5)")(PAIR).box_std
    assert std.flatten().tolist() == pytest.approx([40] * 4 + [2 * 200**0.5, 2 * 160**0.5] * 2)


def test_regress_takes_the_second_regression_with_its_std_and_iou():
    second = PAIR.replace(next_boxes=PAIR.boxes + 1, next_std=PAIR.box_std / 2, next_iou=[1, 1], box_std=None)
    result = Pipeline("regress | calibrate")(second)
    assert torch.equal(result.boxes, PAIR.boxes + 1) and result.pred_iou.tolist() == [1, 1]
    assert torch.equal(result.box_std, PAIR.box_std / 2)


@pytest.mark.parametrize(("strength", "y2", "std", "q"), [(0, 100, 4, 0.5), (0.25, 102, 3.5, 0.6)])
def test_regress_goes_a_share_of_the_way(strength, y2, std, q):
    d = PAIR.replace(next_boxes=PAIR.boxes + 8, next_std=[[2] * 4, [torch.inf] * 4], next_iou=[0.9, 0.9])
    result = Pipeline(f"regress({strength})")(d)
    assert [result.boxes[0, 3], result.box_std[0, 0], result.pred_iou[0]] == pytest.approx([y2, std, q])
    assert not result.box_std.isnan().any()


def test_reclassify_takes_a_geometric_mean_and_keeps_the_class_score():
    both = PAIR.replace(scores=[0.81, 0.25], class_scores=[0.81, 0.25], next_scores=[0.01, 1.0])
    result = Pipeline("reclassify(weight=0.5)")(both)
    assert result.scores.tolist() == pytest.approx([0.5, 0.09])
    assert result.class_scores.tolist() == pytest.approx([0.25, 0.81])
    assert torch.equal(Pipeline("reclassify(weight=0)")(both).scores, both.scores)


def test_refine_moves_the_best_of_each_image_by_its_own_scale():
    context = SimpleNamespace(
        input_scale=torch.tensor([[1.0, 1], [1, 4]]),
        image_sizes=torch.full((2, 2), 500),
        predict_iou=lambda boxes, classes, images, start_boxes: boxes[:, 3] / 200,
    )
    d = Detections.cat([PAIR, PAIR]).replace(images=[0, 0, 1, 1])
    with torch.inference_mode():
        result = Pipeline("refine(steps=1, top=1)")(d, context)
    assert result.boxes[:, 3].tolist() == pytest.approx([101, 80, 100.25, 80])
    assert result.pred_iou.tolist() == pytest.approx([0.505, 0.7, 0.50125, 0.7])


@pytest.mark.parametrize("proposals", [100, 1000])
def test_nms_gives_stock_detectron2s_detections(proposals):
    stock = pytest.importorskip("detectron2.modeling.roi_heads.fast_rcnn").fast_rcnn_inference
    boxes = scene(proposals)[0][:, None] + torch.arange(5.0)[:, None]
    scores = (10 * scene(proposals * 6)[1].reshape(proposals, 6)).softmax(dim=1)
    (expected,), _ = stock([boxes.flatten(1)], [scores], [(9999, 9999)], 0.05, 0.5, 100)
    candidates = Detections(boxes.flatten(0, 1), scores[:, :5].flatten(), torch.arange(5).repeat(proposals))
    result = Pipeline("threshold(0.05) | nms | top(100)")(candidates)
    assert torch.equal(result.boxes, expected.pred_boxes.tensor) and torch.equal(
        result.scores, expected.scores
    )
    assert torch.equal(result.classes, expected.pred_classes)
