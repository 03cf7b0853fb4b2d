from pathlib import Path

import detectron2
import pytest
from fvcore.common.param_scheduler import (
    CompositeParamScheduler,
    CosineParamScheduler,
    LinearParamScheduler,
    StepWithFixedGammaParamScheduler,
)
from running import train

from softer_iou import UserError
from softer_iou.detectors.detectron2.config import SHIPPED, load_config, raise_detection_cap
from softer_iou.detectors.detectron2.model import build
from softer_iou.detectors.detectron2.solver import Solver
from softer_iou.modeling.config import pipeline_spec

ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"


def written(tmp_path, text):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    return tmp_path / "c.yaml"


@pytest.mark.parametrize(
    "name", ["coco_r50_fpn_1x", "configs/coco_r101_fpn_3x.yaml", "voc_r50_fpn", "r18_cpu"]
)
def test_shipped_configs_train(name, scenes, tmp_path):
    small = """SOLVER.IMS_PER_BATCH 1  INPUT.MIN_SIZE_TRAIN [64]  INPUT.MIN_SIZE_TEST 32
        MODEL.RPN.POST_NMS_TOPK_TEST 5"""
    more = [
        *small.split(),
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
        8,
        "MODEL.RESNETS.NORM",
        "BN",
        "MODEL.WEIGHTS",
        "",
    ]
    assert train(scenes, tmp_path, *more, config=name, steps=1) == 0
    for file in tmp_path.glob("*.pth"):
        file.unlink()


def test_detectron2s_own_configs_load():
    for path in [*ZOO.glob("COCO-*/*_FPN_*.yaml"), ZOO / "Misc" / "cascade_mask_rcnn_R_50_FPN_1x.yaml"]:
        if "_rcnn_" in path.name and not path.name.startswith("fast_"):
            assert pipeline_spec(load_config(path)) == "nms(iou_threshold=0.5) | top(100)"
    sizes = load_config(ZOO / "COCO-Detection" / "retinanet_R_50_FPN_1x.yaml").MODEL.ANCHOR_GENERATOR.SIZES
    assert sizes[4] == pytest.approx([512, 645.08, 812.75], abs=0.01)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", "Res5ROIHeads"),
        ("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml", "PanopticFPN"),
        ("COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml", "PrecomputedProposals"),
    ],
)
def test_other_models_are_refused_by_name(path, name):
    with pytest.raises(UserError, match=name):
        load_config(ZOO / path)


def test_yaml_never_runs_code(tmp_path):
    with pytest.raises(UserError, match="Python tag"):
        load_config(written(tmp_path, f"SEED: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']"))
    assert not (tmp_path / "made").exists()


def test_files_as_windows_and_detectron2s_main_branch_write_them(tmp_path):
    cfg = load_config(
        written(
            tmp_path,
            "\ufeffFLOAT32_PRECISION: ''\r\nSOLVER:\r\n  BASE_LR: 1e-3\r\n  NUM_DECAYS: 3\r\n"
            "  GAMMA: 1\r\n  STEPS: (1, 2)\r\nMODEL: {ROI_HEADS: {NAME: StandardROIHeads}}",
        )
    )
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.GAMMA, cfg.SOLVER.STEPS) == (0.001, 1.0, (1, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MODEL: {SOFTER_IOU: {VERSION: 99}}", "newer softer-iou"),
        ("SOLVER: {MAX_ITERS: 5}", "unknown setting SOLVER.MAX_ITERS"),
        ("SOLVER: {MAX_ITER: many}", "SOLVER.MAX_ITER must be"),
        ("MODEL: [", "not a UTF-8 YAML config"),
        ("", "not a UTF-8 YAML config"),
        ("_BASE_: c.yaml", "cycle"),
        ("_BASE_: gone.yaml", "gone.yaml, and there is no such file"),
        ("model:\n  _target_: detectron2.modeling.GeneralizedRCNN", "LazyConfig"),
        ("SOLVER:", "SOLVER is a section"),
        ("SEED:", "SEED must be"),
        ("SOLVER: {BASE_LR: .nan}", "SOLVER.BASE_LR must be"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "aliases"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_config(written(tmp_path, text))


def test_a_python_config_is_named_as_one():
    with pytest.raises(UserError, match="LazyConfig"):
        load_config(ZOO / "COCO-Detection" / "retinanet_R_50_FPN_1x.py")


def test_later_bases_win_and_the_file_wins_over_all(tmp_path):
    (tmp_path / "a.yaml").write_text(
        f"_BASE_: {SHIPPED / 'demo.yaml'}\nSEED: 1\nVIS_PERIOD: 1\nOUTPUT_DIR: a"
    )
    (tmp_path / "b.yaml").write_text("SEED: 2\nVIS_PERIOD: 2")
    cfg = load_config(written(tmp_path, "_BASE_: [a.yaml, b.yaml]\nSEED: 3"))
    assert (cfg.SEED, cfg.VIS_PERIOD, cfg.OUTPUT_DIR, cfg.SOLVER.MAX_ITER) == (3, 2, "a", 900)


def test_the_cap_rises_for_crowds_only():
    cfg = load_config("r18_cpu")
    raise_detection_cap(cfg, 100)
    assert cfg == load_config("r18_cpu")
    raise_detection_cap(cfg, 600)
    assert pipeline_spec(cfg).endswith("top(600)") and cfg.MODEL.RPN.POST_NMS_TOPK_TEST > 600


@pytest.mark.parametrize("name", ["WarmupMultiStepLR", "WarmupCosineLR"])
def test_schedules_are_detectron2s(name):
    import torch
    from detectron2.solver import build_lr_scheduler

    overrides = (
        f"SOLVER.LR_SCHEDULER_NAME {name} SOLVER.MAX_ITER 40 SOLVER.STEPS (20,30) SOLVER.WARMUP_ITERS 5"
    )
    cfg = load_config("voc_r50_fpn", overrides.split())
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler = build_lr_scheduler(cfg, optimizer)
    for iteration in range(39):
        assert Solver.from_config(cfg).factor(iteration) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize(
    ("name", "after_warmup"),
    [
        ("WarmupCosineLR", CosineParamScheduler(1, 0.1)),
        ("WarmupStepWithFixedGammaLR", StepWithFixedGammaParamScheduler(1, 2, 0.1, 40)),
    ],
)
def test_the_schedules_of_detectron2s_main_branch(name, after_warmup, rescaled):
    overrides = f"""SOLVER.LR_SCHEDULER_NAME {name} SOLVER.MAX_ITER 40 SOLVER.WARMUP_ITERS 5
        SOLVER.NUM_DECAYS 2 SOLVER.BASE_LR_END 0.002 SOLVER.RESCALE_INTERVAL {rescaled}"""
    solver = Solver.from_config(load_config("voc_r50_fpn", overrides.split()))
    warmup = LinearParamScheduler(0.001, after_warmup(0 if rescaled else 5 / 40))
    scaling = ["rescaled", "rescaled" if rescaled else "fixed"]
    expected = CompositeParamScheduler([warmup, after_warmup], [5 / 40, 35 / 40], scaling)
    assert [solver.factor(step) for step in range(40)] == pytest.approx([expected(i / 40) for i in range(40)])


def test_the_device_that_detectron2_dumps_is_no_demand_for_a_gpu(tmp_path):
    path = written(tmp_path, "MODEL: {DEVICE: cuda, ROI_HEADS: {NAME: StandardROIHeads}}")
    assert load_config(path).MODEL.DEVICE == "auto"
    assert load_config(path, ["MODEL.DEVICE", "cuda"]).MODEL.DEVICE == "cuda"


@pytest.mark.parametrize(
    "path",
    [*SHIPPED.glob("r18_*.yaml"), *(SHIPPED.parents[1] / "projects").glob("*/*.yaml")],
    ids=lambda p: p.stem,
)
def test_the_compared_recipes_share_their_schedule_and_build(path):
    ours, other = load_config("r18_cpu"), load_config(path, ["MODEL.DEVICE", "cpu"], training=True)
    assert (other.SOLVER, other.INPUT, other.SEED) == (ours.SOLVER, ours.INPUT, ours.SEED)
    assert (build(other).roi_heads.iou_branch is not None) == other.MODEL.SOFTER_IOU.IOU.ENABLED
