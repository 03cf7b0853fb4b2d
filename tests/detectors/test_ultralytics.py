"""Ultralytics' models with random weights. The library is no dependency, so these skip without it."""

import os

import pytest
import torch
from map_checks import assert_maps_line_up, assert_same_detections, noise

from softer_iou.detectors import InputImage
from softer_iou.detectors.models import create_detector
from softer_iou.errors import UserError
from softer_iou.postprocess import Pipeline

os.environ["YOLO_OFFLINE"] = "1"
ultralytics = pytest.importorskip("ultralytics")


def save_model(path, config, end2end=False):
    """A random model that finds a few hundred boxes, as if trained at a size of 224."""
    torch.manual_seed(0)
    network = ultralytics.YOLO(config).model
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    head = network.model[-1]
    with torch.no_grad():
        network.train()(torch.from_numpy(noise(224, 448)).view(2, 224, 224, 3).permute(0, 3, 1, 2) / 255)
        for branch in (*head.cv3, *getattr(head, "one2one_cv3", ())):
            branch[-1].bias.fill_(-3.6)
        for branch in head.cv4 if network.task == "segment" else ():
            branch[-1].bias.fill_(9.0)  # the library drops a box whose mask is empty
    if end2end:
        network.end2end = True
    torch.save({"model": network.eval(), "train_args": {"imgsz": 224, "task": network.task}}, path)
    return str(path)


@pytest.mark.parametrize(
    ("config", "end2end"), [("yolov8n.yaml", False), ("yolo11n-seg.yaml", False), ("yolov10n.yaml", True)]
)
def test_candidates_are_the_librarys_own_and_maps_line_up(config, end2end, tmp_path):
    path, rgb = save_model(tmp_path / "best.pt", config, end2end), noise(200, 147)
    detector = create_detector(path, device="cpu")
    settings = {"nms": False} if end2end else {"iou": 1.0, "max_det": 10_000}
    (own,) = ultralytics.YOLO(path).predict(
        rgb[..., ::-1], conf=0.05, device="cpu", verbose=False, **settings
    )
    candidates = detector([InputImage(rgb)])[0].candidates
    assert_same_detections(candidates, own.boxes.xyxy, own.boxes.conf, own.boxes.cls, atol=0.1)
    assert Pipeline(detector.own_pipeline or []) == Pipeline([] if end2end else "nms(0.7) | top(300)")
    assert [shape.stride for shape in detector.map_shapes.values()] == [4, 8, 16, 32]
    assert_maps_line_up(detector, 200, 147)
    assert_maps_line_up(detector, 147, 200)


def test_input_size_is_the_short_edge_and_a_config_is_seeded():
    first, second = (create_detector("ultralytics:yolov8n.yaml", input_size=90) for _ in range(2))
    assert first([InputImage(noise(40, 30))])[0].maps.input_wh.tolist() == [[120, 90]]
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize("config", ["yolov8n-cls.yaml", "yolov8n-obb.yaml"])
def test_other_tasks_are_refused(config):
    with pytest.raises(UserError, match="fit --detections"):
        create_detector(f"ultralytics:{config}")
