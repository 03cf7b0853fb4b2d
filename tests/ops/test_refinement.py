import pytest
import torch
from torch import tensor

from softer_iou import ops

START = tensor([[10.0, 10, 30, 50]])


def slope(boxes, rows):
    return boxes[:, 2] / 100


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_one_step_by_hand(mode):
    with mode():
        boxes, q = ops.refine(START.clone(), slope, steps=1, step_size=2)
    assert boxes[0].tolist() == pytest.approx([10, 10, 30.4, 50]) and q.item() == pytest.approx(0.304)
    assert not boxes.requires_grad and not q.requires_grad


def test_steps_are_taken_in_input_pixels():
    def hill(boxes, rows):
        return 1 - (boxes - tensor([24, 35, 70, 160])).square().sum(dim=1) / 1000

    scale = tensor([[2.0, 3.0]])
    on_input, _ = ops.refine(START * scale.repeat(1, 2), hill)
    on_original, _ = ops.refine(
        START, lambda boxes, rows: hill(boxes * scale.repeat(1, 2), rows), scale=scale
    )
    assert not torch.equal(on_original, START)
    torch.testing.assert_close(on_original * scale.repeat(1, 2), on_input)


def test_settled_overshot_and_broken_boxes_stop_at_their_best():
    calls = []

    def mixed(boxes, rows):
        calls.append(rows.tolist())
        x = boxes[:, 2]
        kinds = torch.stack([x / 100, x / 1e5, -(x - 30.1).abs(), x * 0], dim=1)
        return kinds[torch.arange(len(rows)), rows] * torch.where(rows == 3, torch.nan, 1)

    boxes, q = ops.refine(START.repeat(4, 1), mixed, steps=3)
    assert calls == [[0, 1, 2, 3], [0, 1, 2], [0], [0]]
    assert torch.equal(boxes[2:], START.repeat(2, 1)) and q[2].item() == pytest.approx(-0.1, abs=1e-5)


def test_boxes_stay_in_the_image_and_the_right_way_round():
    assert ops.refine(START, slope, step_size=100, bounds=tensor([[40, 60]]))[0].tolist() == [
        [10, 10, 40, 50]
    ]
    assert torch.equal(ops.refine(START, lambda boxes, rows: -boxes[:, 2])[0], START)
