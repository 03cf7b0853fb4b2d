"""The runs and pictures that whole models are timed on, and stock Detectron2 with the same weights."""

from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode

from softer_iou.data import ImageRecord, generate_scenes, load_dataset, read_image
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.model import build
from softer_iou.detectors.protocol import InputImage
from softer_iou.training.checkpoint import Checkpoint, save_checkpoint
from softer_iou.training.run_folder import CONFIG, FINAL

_STOCK = """MODEL.ROI_HEADS.NAME StandardROIHeads  MODEL.PROPOSAL_GENERATOR.NAME RPN
    MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIAlignV2"""


def pictures(data: Path | None, folder: Path, count: int) -> list[ImageRecord]:
    """The first landscape images of the dataset's `test` or, without one, scenes generated in `folder`."""
    if data is None:
        generate_scenes(data := folder / "scenes", {"test": count}, size=480)
    records = load_dataset(data, "test").images
    return [record for record in records if record.width >= record.height and len(record.boxes)][:count]


def random_run(config: str, candidates: int, record: ImageRecord, folder: Path) -> Path:
    """A run with random weights, whose class scores are spread to give this image so many candidates."""
    cfg = load_config(config, ["MODEL.SOFTER_IOU.BOX_ENCODING", "center", "OUTPUT_DIR", str(folder)])
    names = [str(index) for index in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)]
    torch.manual_seed(0)
    model, logits = build(cfg), []
    for name, tensor in model.state_dict().items():
        if name.endswith("conv2.norm.weight"):  # so that activations keep their size, as in a trained ResNet
            tensor *= 0.2
    layer = model.roi_heads.box_predictor.cls_score
    with layer.register_forward_hook(lambda _layer, _inputs, output: logits.append(output)):
        Detectron2Detector(cfg, model, names)([InputImage(read_image(record.path))])
    scale, mean = 1 / logits[0].std(0).mean(), logits[0].mean(0)
    spread, background = (logits[0] - mean) * scale, torch.eye(len(mean), device=mean.device)[-1]
    lifts = np.arange(0, 12, 0.02)
    lift = next(x for x in lifts if ((spread + x * background).softmax(1)[:, :-1] > 0.05).sum() <= candidates)
    layer.weight.data *= scale
    layer.bias.data = -mean * scale + lift * background
    folder.mkdir()
    (folder / CONFIG).write_text(cfg.dump(), encoding="utf-8")
    save_checkpoint(folder / FINAL, Checkpoint(model.state_dict(), tuple(names)))
    return folder


def configs(run: Path, device: str, precision: str) -> tuple[CfgNode, CfgNode]:
    """The run's config with every layer trainable, and that of a stock model with its detector's weights."""
    settings = ["MODEL.DEVICE", device, "MODEL.WEIGHTS", str(run / FINAL), "SOLVER.BASE_LR", "1e-9"]
    settings += ["MODEL.SOFTER_IOU.PRECISION", precision, "SOLVER.AMP.ENABLED", "False"]
    cfg = load_config(run, [*settings, "MODEL.SOFTER_IOU.FAST_CONV", "True"])
    if cfg.MODEL.SOFTER_IOU.BOX_ENCODING != "center":
        raise SystemExit(f"A stock model cannot run the weights of {run}: give a run from `fit --config`.")
    cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR = False
    stock = cfg.clone()
    stock.merge_from_list(_STOCK.split())
    stock.MODEL.BACKBONE.NAME, stock.DATASETS.TEST = "build_resnet_fpn_backbone", ("benchmark",)
    return cfg, stock
