"""Each of Detectron2's settings is honoured or refused."""

import re
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.utils.file_io import PathManager
from running import evaluate, train
from stock_models import save_stock_run, stock_flags

import softer_iou
from softer_iou import Predictor
from softer_iou.data import ImageRecord
from softer_iou.detectors import InputImage
from softer_iou.detectors.detectron2 import batches
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.keys import HONOURED_BY, MAIN_ONLY, RULES
from softer_iou.detectors.detectron2.transforms import training_input
from softer_iou.training.run_folder import flatten

KEYS = [*dict(flatten(get_cfg())), *MAIN_ONLY]
STOCK, OURS, REFUSED, UNREAD = (names.split() for names in HONOURED_BY.values())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    save_stock_run("faster", folder)
    return folder


@pytest.fixture
def photo(scenes):
    return min(scenes.rglob("*.jpg"))


def test_every_key_is_accounted_for():
    names = STOCK + OURS + REFUSED + UNREAD
    sections = tuple(name for name in names if name.endswith("."))
    assert [key for key in KEYS if key not in names and not key.startswith(sections)] == []
    assert set(names) - set(sections) <= set(KEYS)
    package = Path(softer_iou.__file__).parent
    files = [*package.glob("modeling/*.py"), *package.glob("detectors/detectron2/*.py")]
    read = set(re.findall(r"\w+", " ".join(path.read_text() for path in files if path.name != "keys.py")))
    assert [key for key in OURS if key.rpartition(".")[2] not in read] == []
    assert set(REFUSED) <= {key for rule in RULES for key in rule.keys.split()}


@pytest.mark.parametrize(
    "override",
    [
        "SOLVER.MAX_ITER 0",
        "SOLVER.BASE_LR -1",
        "SOLVER.IMS_PER_BATCH 0",
        "SOLVER.WARMUP_METHOD burnin",
        "SOLVER.LR_SCHEDULER_NAME WarmupPolyLR",
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE full_model",
        "SOLVER.REFERENCE_WORLD_SIZE 3",
        "INPUT.RANDOM_FLIP both",
        "INPUT.MIN_SIZE_TRAIN []",
        "INPUT.MIN_SIZE_TRAIN_SAMPLING range",
        "DATALOADER.SAMPLER_TRAIN RandomSubsetTrainingSampler",
        "MODEL.ROI_BOX_HEAD.USE_FED_LOSS True",
        "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE True",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE giou",
        "TEST.PRECISE_BN.ENABLED True",
        "TEST.AUG.ENABLED True",
        "TEST.EXPECTED_RESULTS [['bbox','AP',38,1]]",
    ],
)
def test_a_training_key_is_refused_by_name_and_blocks_no_inference(
    override, stock, scenes, photo, tmp_path, capsys
):
    key, value = override.split()
    assert train(scenes, tmp_path / "run", key, value, config=stock) == 2
    assert key.removesuffix("_SAMPLING") in capsys.readouterr().err and not (tmp_path / "run").exists()
    weights = ["MODEL.WEIGHTS", str(stock / "model_final.pth")]
    (tmp_path / "c.yaml").write_text(load_config(stock, [key, value, *weights]).dump())
    assert len(Predictor(tmp_path / "c.yaml", score_threshold=0)(photo)) == 20


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("MODEL.BACKBONE.NAME build_nothing", "build_nothing"),
        ("MODEL.RPN.IN_FEATURES ['p9']", "p9"),
        ("MODEL.ANCHOR_GENERATOR.SIZES [[1],[2],[3]]", "sizes"),
        (
            "MODEL.WEIGHTS timm://resnet18.tv_in1k",
            "INPUT.FORMAT is 'BGR'.*STRIDE_IN_1X1.*PIXEL_MEAN.*PIXEL_STD",
        ),
    ],
)
def test_a_model_that_cannot_be_right_gets_one_message(override, message, stock, scenes, tmp_path, capsys):
    assert train(scenes, tmp_path / "run", *override.split(), config=stock) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_high_score_threshold_cuts_final_detections_and_no_candidate(stock, scenes, photo, tmp_path):
    whole = Predictor(stock, score_threshold=0)
    threshold = round(whole(photo).scores[9:11].mean().item(), 6)
    save_stock_run("faster", tmp_path / "cut", {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": threshold})
    cut, image = Predictor(tmp_path / "cut"), InputImage(cv2.imread(str(photo)))
    assert torch.equal(cut(photo).boxes, whole(photo).boxes[:10])
    assert len(cut.run.detector([image])[0].candidates) == len(whole.run.detector([image])[0].candidates)
    flags = [*stock_flags(stock), "--freeze-detector"]
    assert train(scenes, tmp_path / "run", *flags, config=tmp_path / "cut", steps=1) == 0
    stored = load_config(tmp_path / "run").MODEL
    assert (0.05, threshold) == (stored.ROI_HEADS.SCORE_THRESH_TEST, stored.SOFTER_IOU.SCORE_THRESHOLD)
    assert Predictor(tmp_path / "run").score_threshold == threshold  # nothing beats its own NMS


def test_a_stored_run_keeps_the_floor_that_it_was_scored_with():
    cfg = load_config(
        Path(__file__).parents[1] / "formats/v1/config.yaml", ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.7"]
    )
    assert cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST == 0.7


@pytest.mark.parametrize("kind", ["faster", "cascade"])
def test_sigmoid_scores(kind, photo, tmp_path):
    save_stock_run(kind, tmp_path)
    state = torch.load(tmp_path / "model_final.pth")
    for key, value in state["model"].items():
        if "cls_score" in key:
            value.copy_(torch.tensor([2.0, -9, -9, 5]) if key.endswith("bias") else 0)
    torch.save(state, tmp_path / "model_final.pth")
    (tmp_path / "config.yaml").write_text(
        load_config(tmp_path, ["MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE", "True"]).dump()
    )
    scores = Predictor(tmp_path)(photo).scores
    assert len(scores) and scores.tolist() == pytest.approx([1 / (1 + np.exp(-2))] * len(scores))


def test_weights_by_name_reach_detectron2_as_written(stock, scenes, tmp_path, monkeypatch):
    names = dict.fromkeys(["detectron2://zoo/model.pth"], str(stock / "model_final.pth"))
    monkeypatch.setattr(PathManager, "get_local_path", names.__getitem__)
    assert evaluate(stock, tmp_path, "--data", scenes, "--weights", *names) == 0


def test_the_schedule_scales_from_the_reference_world_size(scenes, tmp_path):
    assert train(scenes, tmp_path, "SOLVER.REFERENCE_WORLD_SIZE", 2, "VIS_PERIOD", 2, steps=2) == 0
    solver = load_config(tmp_path).SOLVER
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.MAX_ITER) == (2, 0.001, 4)
    assert (tmp_path / "model_0000004.pth").exists()
    assert any(b"Predicted proposals" in path.read_bytes() for path in tmp_path.glob("events.*"))


def record(path, classes, box=(10, 20, 50, 40)):
    count = len(classes)
    flags = np.zeros(count, bool)
    boxes = np.tile(np.array(box, float), (count, 1))
    return ImageRecord(0, path, 100, 80, boxes, np.array(classes), flags, flags, np.ones(count))


@pytest.mark.parametrize(("root", "times"), [(True, 3), (False, 9)])
def test_rare_classes_repeat(root, times, monkeypatch):
    overrides = f"""DATALOADER.SAMPLER_TRAIN RepeatFactorTrainingSampler DATALOADER.REPEAT_THRESHOLD 0.9
        DATALOADER.REPEAT_SQRT {root} SOLVER.IMS_PER_BATCH 1 SOLVER.MAX_ITER {9 + times}"""
    monkeypatch.setattr(batches, "training_input", lambda _cfg, image, *_: image.classes[0])
    records = [record(None, [index]) for index in [1] + [0] * 9]
    drawn = Counter(
        batch[0] for batch in batches.training_batches(load_config("demo", overrides.split()), records, 0)
    )
    assert drawn == {0: 9, 1: times}
    dicts = [{"annotations": [{"category_id": image.classes[0]}]} for image in records]
    assert RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(dicts, 0.9)[0] == 3


@pytest.mark.parametrize(
    ("overrides", "sizes", "places"),
    [
        ("INPUT.RANDOM_FLIP None", {(80, 100)}, 1),
        ("INPUT.RANDOM_FLIP horizontal", {(80, 100)}, 2),
        ("INPUT.RANDOM_FLIP vertical", {(80, 100)}, 2),
        ("INPUT.CROP.ENABLED True INPUT.CROP.TYPE absolute INPUT.CROP.SIZE [70,500]", {(70, 100)}, None),
        ("INPUT.CROP.ENABLED True INPUT.CROP.TYPE relative INPUT.CROP.SIZE [0.75,0.6]", {(60, 60)}, None),
        ("INPUT.CROP.ENABLED True INPUT.CROP.SIZE [0.99,1]", {(79, 100), (80, 100)}, None),
        (
            "INPUT.CROP.ENABLED True INPUT.CROP.TYPE absolute_range INPUT.CROP.SIZE [99,100]",
            {(80, 99), (80, 100)},
            None,
        ),
    ],
)
def test_boxes_follow_their_pixels_through_crops_and_flips(overrides, sizes, places, tmp_path):
    pixels = np.zeros((80, 100, 3), np.uint8)
    pixels[20:40, 10:50] = 255
    cv2.imwrite(str(tmp_path / "a.png"), pixels)
    cfg, rng, shapes, boxes = load_config("demo", overrides.split()), np.random.default_rng(0), set(), set()
    for _ in range(20):
        drawn = training_input(cfg, record(tmp_path / "a.png", [0]), 0, rng)
        y, x = drawn["image"][0].nonzero().T
        box = x.min().item(), y.min().item(), x.max().item() + 1, y.max().item() + 1
        assert drawn["instances"].gt_boxes.tensor.tolist() == [list(box)]
        shapes.add(drawn["image"].shape[1:])
        boxes.add(box)
    assert shapes == sizes and (len(boxes) == places if places else len(boxes) > 2)
