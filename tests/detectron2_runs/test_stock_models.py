"""The models that users have, and their own trainers."""

import json
import re

import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.structures import Boxes, Instances
from running import evaluate, metrics, results, train, weights
from stock_models import KINDS, save_stock_run, stock_config

from softer_iou import Predictor, add_softer_iou_config
from softer_iou.cli import main
from softer_iou.data import load_dataset, read_image
from softer_iou.detectors import InputImage
from softer_iou.detectors.detectron2.transforms import inference_input
from softer_iou.modeling import IoUBranch, PyramidPooler, SofterOutputLayers, SofterROIHeads

SMALL_HEAD = ["MODEL.SOFTER_IOU.IOU.FC_DIM", 16]


@pytest.fixture
def photo(scenes):
    return read_image(load_dataset(scenes).images[0].path)[:100]


@pytest.fixture
def registered(scenes):
    register_coco_instances("shapes", {}, str(next(scenes.rglob("*val*.json"))), str(scenes / "val"))
    yield "shapes"
    DatasetCatalog.remove("shapes")
    MetadataCatalog.remove("shapes")


@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_model_gives_stock_detections(kind, photo, tmp_path):
    stock = save_stock_run(kind, tmp_path)
    if kind == "retinanet":  # it suppresses before clipping and we after, so suppress its clipped boxes here
        stock.test_nms_thresh, stock.max_detections_per_image = 1.0, 1000
    with torch.no_grad():
        expected = stock([inference_input(stock_config(kind), photo)])[0]["instances"]
    if kind == "retinanet":
        kept = batched_nms(expected.pred_boxes.tensor, expected.scores, expected.pred_classes, 0.5)[:20]
        assert kept.tolist() != list(range(20))
        expected = expected[kept]
    predictor = Predictor(tmp_path, score_threshold=0, device="cpu")
    found = predictor(photo)
    assert len(found) > 5 and torch.equal(found.classes, expected.pred_classes)
    torch.testing.assert_close(found.boxes, expected.pred_boxes.tensor, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.scores, expected.scores)
    if kind in ("mask", "keypoint"):
        shapes = predictor.run.detectron2.masks_and_keypoints(
            predictor.run.detectron2([InputImage(photo)])[0], found
        )
        field = f"pred_{kind}s"
        assert (
            torch.isclose(shapes.get(field).float(), expected.get(field).float(), atol=1e-2).float().mean()
            > 0.99
        )


@pytest.mark.parametrize("kind", KINDS)
def test_the_add_on_leaves_the_detector_as_it_was(kind, scenes, photo, tmp_path):
    stock, added = tmp_path / "stock", tmp_path / "added"
    save_stock_run(kind, stock)
    flags = ["--weights", stock / "model_final.pth", "--freeze-detector", *SMALL_HEAD]
    assert train(scenes, added, *flags, config=stock / "config.yaml") == 0
    before, after = weights(stock), weights(added)
    assert all(torch.equal(after[key], value) for key, value in before.items())
    assert any("iou_branch" in key for key in after)
    curves = json.loads((added / "metrics.json").read_text().splitlines()[0])
    assert "loss_iou" in curves and not any(
        re.match("rpn/|loss_(rpn|cls|box|mask|keyp)", key) for key in curves
    )
    assert {"pred_iou", "box_std"} <= results(added)[0].keys() and "nms_AP" in metrics(added)
    original, again = (Predictor(run, "nms | top(20)", 0)(photo) for run in (stock, added))
    torch.testing.assert_close((original.boxes, original.scores), (again.boxes, again.scores))


@pytest.mark.parametrize("kind", ["faster", "cascade", "retinanet"])
def test_a_stock_model_feeds_the_ablation(kind, scenes, tmp_path):
    save_stock_run(kind, tmp_path)
    source = ["--config", tmp_path / "config.yaml", "--weights", tmp_path / "model_final.pth"]
    assert main(["ablate", *map(str, [*source, "--data", scenes, "--output", tmp_path / "out"])]) == 0
    assert evaluate(tmp_path / "out" / "best.yaml", tmp_path / "scored", "--data", scenes) == 0


def test_fine_tuning_keeps_a_stock_regressor_as_centre_and_size(scenes, tmp_path, capsys):
    save_stock_run("faster", tmp_path / "stock")
    start = ["--weights", tmp_path / "stock" / "model_final.pth", *SMALL_HEAD]
    config = tmp_path / "stock" / "config.yaml"
    assert train(scenes, tmp_path / "joint", *start, config=config) == 0
    assert torch.load(tmp_path / "joint" / "model_final.pth")["softer_iou"]["box_encoding"] == "center"
    assert (
        train(scenes, tmp_path / "bad", *start, "MODEL.SOFTER_IOU.BOX_ENCODING", "corners", config=config)
        == 2
    )
    assert "BOX_ENCODING to center" in capsys.readouterr().err


def test_a_registered_dataset_scores_as_its_folder_does(trained_run, registered, tmp_path):
    assert (
        evaluate(trained_run, tmp_path, "MODEL.SOFTER_IOU.DATA", "", "DATASETS.TEST", f"['{registered}']")
        == 0
    )
    assert results(tmp_path) == results(trained_run)
    assert metrics(tmp_path)["AP"] == pytest.approx(metrics(trained_run)["AP"])


def test_a_registered_training_set_is_scored_only_on_request(trained_run, registered, tmp_path, capsys):
    sets = ["MODEL.SOFTER_IOU.DATA", "", "DATASETS.TRAIN", registered, "DATASETS.TEST", registered]
    assert evaluate(trained_run, tmp_path, *sets) == 2
    assert f"--split {registered}" in capsys.readouterr().err
    assert evaluate(trained_run, tmp_path, *sets, "--split", registered) == 0
    assert metrics(tmp_path)["images"] == 9


def test_default_trainer_needs_only_our_config_and_the_heads_name(registered, photo, tmp_path):
    cfg = stock_config("faster")
    add_softer_iou_config(cfg)
    cfg.MODEL.ROI_HEADS.NAME = "SofterROIHeads"
    cfg.DATASETS.TRAIN, cfg.OUTPUT_DIR = (registered,), str(tmp_path)
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS, cfg.DATALOADER.NUM_WORKERS = 3, (), 0
    trainer = DefaultTrainer(cfg)
    trainer.train()
    assert {"loss_kl", "loss_iou"} <= trainer.storage.histories().keys()
    image = inference_input(cfg, photo)
    with torch.no_grad():
        small, large = (trainer.model.eval()([image | {"width": 128 * k}])[0]["instances"] for k in (1, 3))
    assert len(small) and small.has("pred_iou") and small.has("class_scores")
    torch.testing.assert_close(large.box_std, small.box_std * torch.tensor([3, 1, 3, 1]))


def test_the_heads_build_from_a_lazy_config():
    pooler = L(PyramidPooler)(output_size=3, scales=[0.25])
    lazy = L(SofterROIHeads)(
        num_classes=2,
        batch_size_per_image=8,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=["p2"],
        box_pooler=pooler,
        box_head=L(FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(channels=4, height=3, width=3), conv_dims=[], fc_dims=[8]
        ),
        box_predictor=L(SofterOutputLayers)(
            input_shape=L(ShapeSpec)(channels=8),
            box2box_transform=L(Box2BoxTransform)(weights=(10, 10, 5, 5)),
            num_classes="${..num_classes}",
        ),
        iou_branch=L(IoUBranch)(
            in_features=["p2"], in_channels=4, pooler=pooler, num_classes="${..num_classes}"
        ),
        pipeline="iou_guided_nms | variance_vote | refine",
    )
    proposals = Instances((32, 32), proposal_boxes=Boxes(torch.tensor([[2.0, 2, 20, 20]])))
    with torch.no_grad():
        (found,), _ = instantiate(lazy).eval()(None, {"p2": torch.randn(1, 4, 8, 8)}, [proposals])
    assert found.box_std.shape == (2, 4) and found.pred_iou.shape == (2,)


@pytest.mark.parametrize("kind", ["faster", "cascade", "retinanet"])
def test_every_family_trains_and_refines_in_bfloat16(kind, scenes, photo, tmp_path):
    stock, run = tmp_path / "stock", tmp_path / "run"
    save_stock_run(kind, stock)
    half = ["MODEL.SOFTER_IOU.PRECISION", "bfloat16", "MODEL.SOFTER_IOU.FAST_CONV", True, *SMALL_HEAD]
    start = ["--weights", stock / "model_final.pth"]
    assert train(scenes, run, *start, *half, config=stock / "config.yaml", steps=3) == 0
    assert "in bfloat16" in (run / "log.txt").read_text()
    assert {value.dtype for value in weights(run).values() if value.is_floating_point()} == {torch.float32}
    found = Predictor(run, "regress | rescore(iou_power=0) | nms | top(5) | refine", 0)(photo)
    assert len(found) == 5 and found.boxes.dtype == found.scores.dtype == torch.float32
    assert found.boxes.isfinite().all() and not torch.equal(found.boxes, found.boxes.bfloat16().float())
