import pytest
import torch

from softer_iou.nn.iou_samples import (
    UNKNOWN_SHAKE,
    TrainingImage,
    boxes_to_classify,
    boxes_to_judge,
    jitter_boxes,
)
from softer_iou.ops.geometry import paired_iou, sides

IMAGE = TrainingImage(
    wh=torch.tensor([100.0, 100]),
    gt_boxes=torch.tensor([[0.0, 0, 40, 40], [50, 50, 90, 90]]),
    gt_classes=torch.tensor([1, 0]),
    # On the first object; on it with the wrong class; at IoU 0.45 with the second; on nothing.
    pred_boxes=torch.tensor([[0.0, 0, 40, 30], [0, 0, 40, 36], [50, 50, 90, 68], [60, 0, 90, 30]]),
    pred_scores=torch.full((4,), 0.5),
    pred_classes=torch.tensor([1, 0, 0, 1]),
)


def test_jitter_is_balanced_over_iou_and_stays_in_the_image():
    torch.manual_seed(0)
    truth = torch.tensor([[0.0, 0, 300, 200], [100, 50, 110, 150], [250, 150, 300, 200]])
    boxes, source = jitter_boxes(truth, torch.tensor([300.0, 200]), 6000, 0.4)
    shares = paired_iou(boxes, truth[source]).histc(6, 0.4, 1) / 6000
    assert (shares - 1 / 6).abs().max() < 0.035
    assert boxes.min() >= 0 and boxes[:, 2].max() <= 300 and boxes[:, 3].max() <= 200


def test_the_head_trains_on_the_candidates_that_are_near_an_object_of_their_class():
    boxes, classes, truth, _ = boxes_to_judge(IMAGE, jittered=0, own=9, min_iou=0.4, shake=False)
    rows = sorted(zip(boxes[:, 3].tolist(), classes.tolist(), truth[:, 3].tolist(), strict=True))
    assert rows == [(30, 1, 40), (68, 0, 90)]
    assert len(boxes_to_judge(IMAGE, jittered=5, own=1, min_iou=0.4, shake=False).boxes) == 6


def test_an_object_with_many_candidates_is_drawn_no_more_often_and_shakes_are_told_truly():
    torch.manual_seed(0)
    objects = torch.tensor([[20.0, 20, 40, 40], [55, 55, 80, 80]])
    rows = torch.tensor([0] * 9 + [1])
    image = TrainingImage(
        IMAGE.wh, objects, IMAGE.gt_classes, objects[rows], 0.2 + 0.5 * rows, IMAGE.gt_classes[rows]
    )
    boxes, classes, truth, origins = boxes_to_judge(image, jittered=0, own=6000, min_iou=0.4, shake=True)
    scores, shakes = origins.unbind(1)
    assert classes.float().mean().item() == pytest.approx(0.5, abs=0.03)
    torch.testing.assert_close(scores, 0.7 - 0.5 * classes)
    errors = (boxes - truth) / sides(truth)
    assert (shakes == 0).float().mean() > 0.2 and not errors[shakes == 0].any()
    assert (errors / shakes[:, None])[shakes > 0.01].std().item() == pytest.approx(1, abs=0.05)


def test_a_box_made_from_the_truth_has_no_origin():
    origins = boxes_to_judge(IMAGE, jittered=5, own=0, min_iou=0.4, shake=True).origins
    assert origins[:, 1].tolist() == [UNKNOWN_SHAKE] * 5


def test_the_classifier_trains_on_what_each_candidate_really_covers():
    boxes, classes = boxes_to_classify(IMAGE, background=2)
    rows = sorted(zip(boxes[:, 0].tolist(), classes.tolist(), strict=True))
    assert rows == [(0, 1), (0, 1), (50, 2), (60, 2)]
    empty = IMAGE._replace(gt_boxes=IMAGE.gt_boxes[:0], gt_classes=IMAGE.gt_classes[:0])
    assert boxes_to_classify(empty, background=2)[1].tolist() == [2] * 4
