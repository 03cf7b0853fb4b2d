import json

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from running import metrics, results, train, weights
from stock_models import relabelled, save_stock_run, stock_flags

from softer_iou.data import load_dataset
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.masks import encode_shapes, score_shapes
from softer_iou.detectors.detectron2.model import build
from softer_iou.detectors.detectron2.transforms import training_input


def test_cocos_own_masks_score_100(shared_data, tmp_path):
    dataset = load_dataset(shared_data / "coco_sample").subset(range(15))
    truth, per_image = COCO(shared_data / "coco_sample" / "annotations" / "instances_val2017.json"), []
    for image in dataset.images:
        labels = [label for label in truth.imgToAnns[image.id] if not label["iscrowd"]]
        found = Instances((image.height, image.width), scores=torch.ones(len(labels)))
        found.pred_classes = torch.tensor([dataset.category_ids.index(a["category_id"]) for a in labels])
        found.pred_masks = torch.stack(
            [torch.from_numpy(truth.annToMask(a)) for a in labels] or [torch.ones(1)]
        )[: len(labels)]
        per_image.append(encode_shapes(found))
    assert score_shapes(per_image, dataset, tmp_path)["segm_AP"] == pytest.approx(100)


def add_shapes(labels, encoding="polygon"):
    for label in labels["annotations"]:
        x, y, w, h = label["bbox"]
        polygons = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        encoded = rle.frPyObjects(polygons, 128, 128)[0]
        changes = np.flatnonzero(np.diff(rle.decode(encoded).ravel("F"), prepend=0, append=2))
        label["segmentation"] = {
            "polygon": polygons,
            "compressed": {"size": [128, 128], "counts": encoded["counts"].decode()},
            "plain": {"size": [128, 128], "counts": np.diff(changes, prepend=0).tolist()},
        }[encoding]
        label |= {"keypoints": [x + w / 4, y + h / 4, 2, x + w / 2, y + h / 2, 2], "num_keypoints": 2}


@pytest.mark.parametrize("encoding", ["compressed", "plain"])
def test_rle_masks_train_as_the_polygons_that_they_were_drawn_from(encoding, scenes, tmp_path):
    save_stock_run("mask", tmp_path / "stock")
    polygons = relabelled(scenes, tmp_path / "polygons", add_shapes)
    encoded = relabelled(scenes, tmp_path / "rle", lambda labels: add_shapes(labels, encoding))
    masks = []
    for data, mask_format in ((polygons, "bitmask"), (encoded, "polygon")):
        cfg = load_config(tmp_path / "stock", ["INPUT.MASK_FORMAT", mask_format, "INPUT.RANDOM_FLIP", "none"])
        image = training_input(cfg, load_dataset(data).images[0], 128, np.random.default_rng(0))
        masks.append(image["instances"].gt_masks.tensor)
    assert masks[0].any() and torch.equal(*masks)
    stock = tmp_path / "stock"
    assert train(encoded, tmp_path / "run", *stock_flags(stock), config=stock, steps=2) == 0
    key = "roi_heads.mask_head.predictor.bias"
    assert not torch.equal(weights(tmp_path / "run")[key], weights(stock)[key])


@pytest.mark.parametrize("more", [[], ["--freeze-detector"]], ids=["whole", "frozen"])
@pytest.mark.parametrize(("kind", "task"), [("mask", "segm"), ("keypoint", "keypoints")])
def test_shapes_train_and_are_written_in_bfloat16(kind, task, more, scenes, tmp_path):
    data, stock, run = relabelled(scenes, tmp_path / "data", add_shapes), tmp_path / "stock", tmp_path / "run"
    save_stock_run(kind, stock)
    half = ["MODEL.SOFTER_IOU.PRECISION", "bfloat16", "MODEL.SOFTER_IOU.FAST_CONV", True]
    flags = [*stock_flags(stock), *more, *half, "INPUT.RANDOM_FLIP", "none"]
    assert train(data, run, *flags, config=stock, steps=2) == 0
    shapes = json.loads((run / "inference" / "coco_shapes_results.json").read_text())
    assert shapes and [s["score"] for s in shapes] == [r["score"] for r in results(run)]
    assert f"{task}_AP" in metrics(run)


@pytest.mark.parametrize(("key", "task"), [("segmentation", "segm"), ("keypoints", "keypoints")])
def test_ap_of_shifted_shapes_is_pycocotools(key, task, scenes, tmp_path):
    data = relabelled(scenes, tmp_path / "data", add_shapes)
    dataset, truth, rng = load_dataset(data), COCO(next(data.rglob("*val*.json"))), np.random.default_rng(0)
    truth.dataset["info"], per_image = {}, []
    for image in dataset.images:
        moved = {
            "annotations": [{"bbox": a["bbox"] + rng.normal(0, 2, 4)} for a in truth.imgToAnns[image.id]]
        }
        add_shapes(moved, "compressed")
        pairs = zip(image.classes.tolist(), moved["annotations"], strict=True)
        per_image.append([{"category_id": i, "score": rng.random(), key: a[key]} for i, a in pairs])
    scored = score_shapes(per_image, dataset, tmp_path)
    oracle = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_shapes_results.json")), task)
    oracle.params.kpt_oks_sigmas = np.full(2, 0.067)
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert list(scored.values()) == pytest.approx(100 * oracle.stats[:3]) and 20 < scored[f"{task}_AP"] < 95


@pytest.mark.parametrize(
    ("kind", "labelled", "overrides", "message"),
    [
        ("mask", False, "", "learns segmentations"),
        ("keypoint", False, "", "learns keypoints"),
        ("keypoint", True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS 17", "has 2 keypoints"),
        ("keypoint", True, "TEST.KEYPOINT_OKS_SIGMAS [0.1]", "1 values for 2 keypoints"),
        ("keypoint", True, "DATASETS.TRAIN ['keypoints_coco_2017_train']", "RANDOM_FLIP none"),
    ],
)
def test_shapes_that_do_not_fit_are_refused_at_once(
    kind, labelled, overrides, message, scenes, tmp_path, capsys
):
    save_stock_run(kind, tmp_path / "stock")
    data = relabelled(scenes, tmp_path / "data", add_shapes) if labelled else scenes
    assert train(data, tmp_path / "run", *overrides.split(), config=tmp_path / "stock") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_bfloat16_maps_are_pooled_at_float32_boxes(kind, tmp_path):
    save_stock_run(kind, tmp_path)
    heads, pooled = build(load_config(tmp_path, ["MODEL.DEVICE", "cpu"])).eval().roi_heads, []
    getattr(heads, f"{kind}_head").register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))
    torch.manual_seed(0)
    maps = {"p3": torch.randn(1, 32, 8, 160).bfloat16(), "p4": torch.randn(1, 32, 4, 80).bfloat16()}
    for half in (True, False):
        box = Instances(
            (64, 1280), pred_boxes=Boxes([[1100.1, 8, 1123.9, 40]]), pred_classes=torch.tensor([0])
        )
        with torch.no_grad(), torch.autocast("cpu", enabled=half):
            heads.forward_with_given_boxes({k: v if half else v.float() for k, v in maps.items()}, [box])
    assert torch.equal(*pooled)
