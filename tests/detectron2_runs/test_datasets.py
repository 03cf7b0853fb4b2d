"""Sets from Detectron2's catalog."""

import json

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.structures import BoxMode

from softer_iou import UserError
from softer_iou.data import load_dataset
from softer_iou.detectors.detectron2.catalog import registered


@pytest.fixture(autouse=True)
def unregister():
    yield
    DatasetCatalog.remove("mine")
    MetadataCatalog.remove("mine")


@pytest.mark.parametrize(
    ("category", "more", "message"),
    [
        (2, {}, "category_id outside 0 to 1"),
        (0, {"width": 64}, "another size"),
        (0, {"file_name": "no.jpg"}, "no.jpg"),
    ],
)
def test_mistakes_are_found_before_training(category, more, message, scenes):
    label = {"bbox": [1, 1, 9, 9], "bbox_mode": BoxMode.XYXY_ABS, "category_id": category}
    DatasetCatalog.register(
        "mine", lambda: [{"file_name": next(scenes.rglob("*.jpg")), "annotations": [label]} | more]
    )
    MetadataCatalog.get("mine").thing_classes = ["a", "b"]
    with pytest.raises(UserError, match=message):
        registered("mine")


def test_cocos_stated_areas_are_kept(scenes, tmp_path):
    labels = json.loads(next(scenes.rglob("*val*.json")).read_text())
    for label in labels["annotations"]:
        label["area"] = 7
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    register_coco_instances("mine", {}, str(tmp_path / "labels.json"), str(scenes / "val"))
    assert {area for image in registered("mine").images for area in image.areas} == {7}


def test_a_registered_voc_set_loads(shared_data):
    register_pascal_voc(
        "mine", str(shared_data / "bccd"), "val", 2007, class_names=("WBC", "RBC", "Platelets")
    )
    ours, folder = registered("mine"), load_dataset(shared_data / "bccd")
    assert (ours.images[0].classes == 2 - folder.images[0].classes).all() and len(ours.images) == 87
