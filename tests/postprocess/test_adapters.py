"""Other tools' types: the real ones where they are installed, and stand-ins for the two that seldom are."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from softer_iou import Detections, Pipeline, UserError

PLAIN = Detections([[1, 2, 30, 40], [5, 6, 70, 80]], [0.75, 0.5], [2, 0])
SIZED = PLAIN.replace(image_wh=[[120, 90]] * 2)
FULL = SIZED.replace(box_std=[[1, 2, 3, 4]] * 2, pred_iou=[0.5, 0.25], class_scores=[1, 0.875])


def assert_same(actual, expected):
    torch.testing.assert_close(actual.columns(), expected.columns(), rtol=0, atol=0)


def test_supervision_there_and_back():
    sv = pytest.importorskip("supervision")
    theirs = FULL.to_supervision(class_names=["a", "b", "c"])
    assert theirs.xyxy.tolist() == FULL.boxes.tolist() and theirs["class_name"].tolist() == ["c", "a"]
    assert_same(Detections.from_supervision(theirs[theirs.confidence < 0.6]), FULL[1])
    assert_same(Detections.from_supervision([sv.Detections.empty(), theirs]), FULL.replace(images=[1, 1]))
    assert len(FULL[:0].to_supervision(["a"])) == 0
    with pytest.raises(UserError, match="needs scores"):
        Detections.from_supervision(sv.Detections(theirs.xyxy))
    with pytest.raises(UserError, match="of 2 images"):
        FULL.replace(images=[0, 1]).to_supervision()


def test_detectron2_there_and_back():
    pytest.importorskip("detectron2")
    theirs = FULL.to_detectron2((90, 120))
    assert theirs.image_size == (90, 120) and theirs.pred_classes.tolist() == [2, 0]
    assert_same(Detections.from_detectron2(theirs), FULL)
    batch = [{"instances": theirs[:0]}, {"instances": theirs}]
    assert_same(Detections.from_detectron2(batch), FULL.replace(images=[1, 1]))
    theirs.pred_boxes.clip((1, 1))
    assert FULL.boxes.max() == 80


def test_transformers():
    transformers = pytest.importorskip("transformers")
    logits = torch.tensor([[[0.0, 9, 0], [0, 0, 9]], [[9, 0, 0], [0, 0, 9]]])
    outputs = SimpleNamespace(logits=logits, pred_boxes=torch.full((2, 2, 4), 0.5))
    results = transformers.DetrImageProcessor().post_process_object_detection(
        outputs, 0.5, [(40, 80), (8, 4)]
    )
    d = Detections.from_transformers(results)
    assert d.boxes.tolist() == [[20, 10, 60, 30], [1, 2, 3, 6]]
    assert d.classes.tolist() == [1, 0] and d.images.tolist() == [0, 1]
    with pytest.raises(UserError, match="post_process_object_detection"):
        Detections.from_transformers(vars(outputs))


def test_torchvision_with_gradients_on():
    models = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    model = models.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, detections_per_img=5)
    results = model.eval()([torch.rand(3, 32, 32)] * 2)
    d = Detections.from_torchvision(results)
    assert d.images.tolist() == [0] * 5 + [1] * 5 and torch.equal(d.boxes[5:], results[1]["boxes"])
    assert torch.equal(Pipeline("top(1)")(d).classes, torch.stack([r["labels"][0] for r in results]))


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
def test_ultralytics(real, tracked, monkeypatch, tmp_path):
    rows = torch.column_stack([PLAIN.boxes, *[torch.tensor([7, 8])] * tracked, PLAIN.scores, PLAIN.classes])
    result = SimpleNamespace(boxes=SimpleNamespace(data=rows), orig_shape=(90, 120))
    if real:
        monkeypatch.setenv("YOLO_OFFLINE", "true")
        monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
        results = pytest.importorskip("ultralytics.engine.results")
        result = results.Results(np.zeros((90, 120, 3), np.uint8), "a.jpg", {}, boxes=rows)
        assert_same(Detections.from_ultralytics(result.numpy()), SIZED)
    assert_same(Detections.from_ultralytics(result), SIZED)
    assert Detections.from_ultralytics(iter([result, result])).images.tolist() == [0, 0, 1, 1]
    result.boxes = None
    with pytest.raises(UserError, match="not oriented"):
        Detections.from_ultralytics(result)


@pytest.mark.parametrize("real", [False, True])
def test_mmdetection(real):
    fields = {"bboxes": PLAIN.boxes, "scores": PLAIN.scores, "labels": PLAIN.classes, "box_std": FULL.box_std}
    sample = SimpleNamespace(pred_instances=SimpleNamespace(**fields), ori_shape=(90, 120))
    if real:
        structures = pytest.importorskip("mmengine.structures")
        instances = structures.InstanceData(**fields)
        sample = structures.BaseDataElement(metainfo={"ori_shape": (90, 120)}, pred_instances=instances)
    assert_same(Detections.from_mmdetection([sample]), SIZED.replace(box_std=FULL.box_std))
    assert_same(Detections.from_mmdetection(sample.pred_instances), PLAIN.replace(box_std=FULL.box_std))


def test_no_tool_is_imported_until_it_is_used():
    tools = {"supervision", "detectron2", "transformers", "torchvision", "ultralytics", "mmengine"}
    code = f"import sys; from softer_iou import Detections; assert not {tools} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
