"""Which class each output of a checkpoint stands for."""

import pytest
import torch
from detectron2.data import MetadataCatalog
from running import evaluate, metrics, results, train
from stock_models import relabelled, save_stock_run, stock_flags

from softer_iou import Predictor, UserError
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.detector import Detectron2Detector

COCO = tuple(MetadataCatalog.get("coco_2017_train").thing_classes)
VOC = tuple(MetadataCatalog.get("voc_2007_trainval").thing_classes)
OTHERS = tuple(f"part {index}" for index in range(80))


def save(folder, count, trained_on="coco_2017_train"):
    changes = {"MODEL.ROI_HEADS.NUM_CLASSES": count, "DATASETS.TRAIN": (trained_on,) if trained_on else ()}
    save_stock_run("faster", folder, changes | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0})
    return folder


def load(folder, dataset_classes=None, class_map=None):
    """With the class count of a zoo config, whatever the weights have."""
    cfg = load_config(folder, ["MODEL.ROI_HEADS.NUM_CLASSES", "80"])
    return Detectron2Detector.load(cfg, str(folder / "model_final.pth"), dataset_classes, class_map)


def renamed(*names):
    def change(labels):
        for category, name in zip(labels["categories"], names, strict=True):
            category["name"] = name

    return change


@pytest.mark.parametrize(
    ("count", "trained_on", "dataset_classes", "expected"),
    [
        (80, "coco_2017_train", None, COCO),
        (80, "coco_2017_train", ("dog", "car", "person"), COCO),
        (80, "coco_2017_train", sorted(COCO), COCO),
        (80, "coco_2017_train", OTHERS, OTHERS),
        (80, "", ("dog", "car"), COCO),
        (20, "voc_2007_trainval", VOC[::-1], VOC),
        (20, "voc_2007_trainval", ("couch",), tuple(name.replace("sofa", "couch") for name in VOC)),
        (3, "coco_2017_train", ("dog", "car", "person"), ("dog", "car", "person")),
        (3, "coco_2017_train", None, ("0", "1", "2")),
    ],
)
def test_a_stock_checkpoints_names_and_a_dumped_config_keeps_them(
    count, trained_on, dataset_classes, expected, tmp_path
):
    detector = load(save(tmp_path, count, trained_on), dataset_classes)
    (tmp_path / "best.yaml").write_text(detector.cfg.dump())
    assert detector.class_names == Predictor(tmp_path / "best.yaml").class_names == expected


def test_names_that_nothing_tells_are_refused_until_a_map_gives_them(tmp_path):
    save(tmp_path, 80)
    with pytest.raises(UserError, match="--class-map 0=bolt"):
        load(tmp_path, ("bolt", "nut"))
    assert load(tmp_path, ("bolt", "nut"), {"0": "nut", "1": "bolt"}).class_names[:3] == ("nut", "bolt", "2")
    with pytest.raises(UserError, match="'car', 'truck' would all be 'vehicle'"):
        load(tmp_path, ("vehicle",), {"car": "vehicle", "truck": "vehicle"})


def test_a_class_map_renames_our_own_checkpoint_and_is_kept(scenes, trained_run, tmp_path):
    data = relabelled(scenes, tmp_path / "data", renamed("coin", "tile", "wedge"))
    assert evaluate(trained_run, tmp_path, "--data", data, "--class-map", "disc=coin") == 0
    assert metrics(tmp_path)["per_class"]["coin"] == metrics(trained_run)["per_class"]["disc"]
    (tmp_path / "best.yaml").write_text(load(trained_run, None, {"disc": "coin"}).cfg.dump())
    assert Predictor(tmp_path / "best.yaml").class_names == ("coin", "tile", "wedge")


def test_a_class_that_the_map_leaves_out_counts_as_missed(trained_run, tmp_path):
    assert evaluate(trained_run, tmp_path, "--class-map", "disc=") == 0
    per_class = metrics(tmp_path)["per_class"]
    assert per_class["disc"]["AP"] == 0 and per_class["tile"] == metrics(trained_run)["per_class"]["tile"]
    assert {result["category_name"] for result in results(tmp_path)} == {"tile", "wedge"}


def test_heads_on_some_of_a_detectors_classes_leave_the_others_out(scenes, tmp_path, capsys):
    stock, run = save(tmp_path / "stock", 80), tmp_path / "run"
    data = relabelled(scenes, tmp_path / "data", renamed("dog", "settee", "helmet"))
    flags = [*stock_flags(stock), "--freeze-detector"]
    assert train(data, run, *flags, config=stock) == 2
    assert "--class-map" in capsys.readouterr().err
    for steps in (1, 2):
        assert (
            train(data, run, *flags, "--class-map", "couch=settee", "--resume", config=stock, steps=steps)
            == 0
        )
    assert "no objects of 78 of the detector's 80 classes" in capsys.readouterr().err
    detector = Predictor(run, score_threshold=0)
    found = detector(next(scenes.rglob("*.jpg")))
    assert set(found.classes.tolist()) <= {COCO.index("dog"), COCO.index("couch")} and len(found)
    assert detector.class_names[COCO.index("couch")] == "settee"
    assert metrics(run)["per_class"]["helmet"]["AP"] == 0


def test_fine_tuning_keeps_the_class_layers_of_the_same_classes_in_another_order(scenes, tmp_path, capsys):
    MetadataCatalog.get("reversed_shapes").thing_classes = ["wedge", "tile", "disc"]
    stock = save(tmp_path / "stock", 3, "reversed_shapes")
    assert train(scenes, tmp_path / "run", *stock_flags(stock), config=stock, steps=1) == 0
    MetadataCatalog.remove("reversed_shapes")
    assert "the classes differ" not in capsys.readouterr().err
    about = torch.load(tmp_path / "run" / "model_final.pth")["softer_iou"]
    assert about["class_names"] == ("wedge", "tile", "disc")
