"""The detectors of torchvision, with random weights."""

import argparse

import pytest
import torch
from map_checks import assert_maps_line_up, assert_same_detections, noise

from softer_iou.detectors import InputImage
from softer_iou.detectors.models import create_detector
from softer_iou.errors import UserError
from softer_iou.postprocess import Pipeline

models = pytest.importorskip("torchvision.models")

SMALL = "fasterrcnn_mobilenet_v3_large_320_fpn"


@pytest.fixture(autouse=True)
def few_proposals(monkeypatch):
    monkeypatch.setattr(models.detection.rpn.RegionProposalNetwork, "post_nms_top_n", lambda _: 60)


def save_model(path, name, num_classes=3, **arguments):
    """A random model, whose batch norms have seen an image so that its scores differ from each other."""
    torch.manual_seed(0)
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=num_classes, **arguments)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone(torch.randn(2, 3, 128, 128))
        for key, parameter in model.named_parameters():
            if key.endswith("classification_head.cls_logits.bias"):
                parameter.fill_(-3.3)
    torch.save(model.state_dict(), path)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "names", "strides"),
    [
        ("maskrcnn_resnet50_fpn", "12", [4, 8, 16, 32]),
        (SMALL, "12", [4, 8, 16, 32, 32]),
        ("retinanet_resnet50_fpn", "012", [4, 8, 16, 32]),
        ("fcos_resnet50_fpn", "012", [4, 8, 16, 32]),
        ("ssdlite320_mobilenet_v3_large", "12", [4, 8, 16, 32]),
    ],
)
def test_own_pipeline_gives_the_models_results_and_maps_line_up(name, names, strides, tmp_path):
    size = None if name.startswith("ssd") else 140
    sizes = {"min_size": size, "max_size": 1000} if size else {}
    model, rgb = save_model(tmp_path / "w.pth", name, **sizes), noise(170, 130)
    detector = create_detector(f"torchvision:{name}", tmp_path / "w.pth", size, "cpu")
    assert detector.class_names == tuple(names)
    assert [shape.stride for shape in detector.map_shapes.values()] == strides
    if "rcnn" in name:
        model.roi_heads.mask_head = None
    with torch.no_grad():
        (own,) = model.to(memory_format=torch.channels_last)([torch.from_numpy(rgb).permute(2, 0, 1) / 255])
    candidates = detector([InputImage(rgb)])[0].candidates
    final = Pipeline(detector.own_pipeline)(candidates)
    assert len(candidates) > len(final)
    assert_same_detections(final, own["boxes"], own["scores"], own["labels"] - int(names[0]))
    assert_maps_line_up(detector, 170, 130)


def test_coco_names_and_a_trainers_checkpoint(tmp_path):
    state = save_model(tmp_path / "w.pth", SMALL, num_classes=91).state_dict()
    checkpoint = {
        "model": {f"module.{key}": value for key, value in state.items()},
        "args": argparse.Namespace(),
    }
    torch.save(checkpoint, tmp_path / "w.pth")
    detector = create_detector(f"torchvision:{SMALL}", tmp_path / "w.pth", 64)
    assert (detector.class_names[0], detector.class_names[17], len(detector.class_names)) == (
        "person",
        "dog",
        90,
    )


def test_wrong_weights_are_refused(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pth")
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pth")
    torch.save({"roi_heads.box_predictor.cls_score.bias": torch.zeros(3)}, tmp_path / "part.pth")
    for weights, message in [
        (None, "needs --weights"),
        (tmp_path / "absent.pth", "no weights file"),
        (tmp_path / "pickled.pth", "state_dict"),
        (tmp_path / "other.pth", "does not hold the weights"),
        (tmp_path / "part.pth", "does not fit"),
    ]:
        with pytest.raises(UserError, match=message):
            create_detector(f"torchvision:{SMALL}", weights)
    with pytest.raises(UserError, match=r"choose from .*ssd300_vgg16"):
        create_detector("torchvision:resnet50", tmp_path / "other.pth")
