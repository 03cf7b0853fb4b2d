import pytest
import torch

from softer_iou.nn.copies import group_copies
from softer_iou.ops.geometry import paired_iou


@pytest.mark.parametrize("seed", range(5))
def test_each_box_has_a_near_leader_in_its_own_image(seed):
    torch.manual_seed(seed)
    boxes = torch.tensor([0.0, 0, 50, 50]) + 40 * torch.randint(3, (200, 1)) + 2 * torch.randn(200, 4)
    scores, images = torch.rand(200), torch.randint(2, (200,))
    leaders, places = group_copies(boxes, scores, images, 0.8)
    assert scores.argmax() in leaders and len(leaders) < 60
    assert torch.equal(images[leaders][places], images)
    assert (paired_iou(boxes[leaders][places], boxes) > 0.8).all()


def test_boxes_without_area_lead_themselves():
    leaders, places = group_copies(torch.zeros(2, 4), torch.ones(2), torch.zeros(2), 0.8)
    assert leaders.tolist() == places.tolist() == [0, 1]
