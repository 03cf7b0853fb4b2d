"""Matching in chunks, against Detectron2's own."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from stock_models import stock_config
from torch.utils._python_dispatch import TorchDispatchMode

from softer_iou.detectors.detectron2.config import load_config, raise_detection_cap
from softer_iou.detectors.detectron2.model import build
from softer_iou.modeling import heads, matching


def random_boxes(count):
    corners = torch.randint(0, 16, (count, 2)) * 4.0  # on a grid, so that overlaps tie
    return Boxes(torch.cat([corners, corners + torch.randint(2, 9, (count, 2)) * 4], 1))


def image(objects):
    truth = Instances((96, 96), gt_boxes=random_boxes(objects), gt_classes=torch.arange(objects) % 3)
    return {"image": torch.rand(3, 96, 96) * 255, "instances": truth}


def our_config(kind, folder, **options):
    (folder / "config.yaml").write_text(stock_config(kind).dump())
    return load_config(folder, **options)


@pytest.mark.parametrize("objects", [0, 1, 40])
@pytest.mark.parametrize("low_quality", [False, True])
def test_matches_are_detectron2s(objects, low_quality, monkeypatch):
    monkeypatch.setattr(matching, "MAX_PAIRS", 1000)
    torch.manual_seed(0)
    matcher, gt_boxes, boxes = (
        Matcher([0.25, 0.5], [0, -1, 1], low_quality),
        random_boxes(objects),
        random_boxes(300),
    )
    torch.testing.assert_close(
        matching.match(matcher, gt_boxes, boxes), matcher(pairwise_iou(gt_boxes, boxes))
    )


@pytest.mark.parametrize("kind", ["faster", "cascade", "retinanet"])
def test_losses_are_detectron2s(kind, tmp_path, monkeypatch):
    for module in (matching, heads):
        monkeypatch.setattr(module, "MAX_PAIRS", 1000)
    torch.manual_seed(0)
    stock, ours, batch = (
        build_model(stock_config(kind)),
        build(our_config(kind, tmp_path)),
        [image(9), image(0)],
    )
    ours.load_state_dict(stock.state_dict())
    losses = []
    for model in (stock, ours):
        torch.manual_seed(0)
        with EventStorage():
            losses.append(model(batch))
    torch.testing.assert_close(*losses)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", ["faster", "retinanet"])
def test_a_step_among_many_objects_holds_no_table_of_all_pairs(kind, tmp_path, monkeypatch):
    for module in (matching, heads):
        monkeypatch.setattr(module, "MAX_PAIRS", 100_000)
    torch.manual_seed(0)
    cfg = our_config(kind, tmp_path, training=True)
    raise_detection_cap(cfg, 3000)
    model = build(cfg)
    with EventStorage(), LargestTensor() as largest:
        losses = model([image(3000)])
    assert all(loss.isfinite() for loss in losses.values()) and largest.size < 3000 * 540  # the anchors
