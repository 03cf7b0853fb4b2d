"""A training step and inference with both branches, beside stock Detectron2 without them.

Both sides hold the same detector weights: ImageNet's in the backbone, and random heads whose class scores are
spread until the image has a realistic number of candidates. The image and its boxes are generated.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage
from timing import best_time, markdown_table, milliseconds

from softer_iou import Pipeline
from softer_iou.data import generate_scenes, load_dataset, read_image
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.model import build, load_backbone, load_detector, read_weights
from softer_iou.detectors.detectron2.solver import Solver
from softer_iou.detectors.detectron2.starting import ModelLosses
from softer_iou.detectors.detectron2.transforms import inference_input, training_input
from softer_iou.detectors.with_branch import judge
from softer_iou.training.hardware import autocast, choose_dtype, prepare_process
from softer_iou.training.loop import Trainer

# The config, the image's short edge, images per step, and candidates per image.
MODELS = {"R18 recipe": ("r18_cpu", 320, 4, 250), "R50-FPN, 800 px": ("coco_r50_fpn_1x", 800, 1, 600)}
STOCK = """MODEL.ROI_HEADS.NAME StandardROIHeads  MODEL.PROPOSAL_GENERATOR.NAME RPN
    MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIAlignV2"""


def _inputs(cfg: CfgNode, edge: int, images: int) -> tuple[list[dict], dict]:
    with tempfile.TemporaryDirectory() as folder:
        generate_scenes(folder, {"val": images}, size=edge)
        records = load_dataset(Path(folder)).images
        batch = [training_input(cfg, record, edge, np.random.default_rng(0)) for record in records]
        image = inference_input(cfg, read_image(records[0].path))
    for each in (*batch, image):  # from square to 4:3
        each["image"] = torch.cat([each["image"], each["image"][:, :, : edge // 3]], 2)
    return batch, image | {"width": edge + edge // 3}


def _spread_scores(detector: Detectron2Detector, image: dict, candidates: int) -> None:
    layer, logits = detector.heads.box_predictor.cls_score, []
    with layer.register_forward_hook(lambda _layer, _inputs, output: logits.append(output)):
        detector.forward(image)
    scale, mean = 1 / logits[0].std(0).mean(), logits[0].mean(0)
    spread, background = (logits[0] - mean) * scale, torch.eye(len(mean), device=mean.device)[-1]
    lifts = torch.arange(0, 12, 0.02).tolist()
    lift = next(x for x in lifts if ((spread + x * background).softmax(1)[:, :-1] > 0.05).sum() <= candidates)
    layer.weight.data *= scale
    layer.bias.data = -mean * scale + lift * background


def _timed(work: Callable[[], object], device: torch.device) -> float:
    def once() -> None:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()

    once()
    return best_time(once, 4.0, min_runs=2)


def _measure(name: str, device: torch.device, precision: str) -> dict[str, tuple[float, float]]:
    """Seconds per piece of work: ours, and stock Detectron2's, both in `precision`."""
    config, edge, images, candidates = MODELS[name]
    shared = ["MODEL.DEVICE", str(device), "MODEL.SOFTER_IOU.PRECISION", precision, "SOLVER.BASE_LR", "1e-9"]
    cfg = load_config(config, [*shared, "MODEL.SOFTER_IOU.BOX_ENCODING", "center"])
    stock_cfg = load_config(config, shared)
    stock_cfg.merge_from_list(STOCK.split())
    torch.manual_seed(0)
    stock, ours = build_model(stock_cfg), build(cfg)
    load_backbone(stock, read_weights(cfg.MODEL.WEIGHTS), name)
    load_detector(ours, stock.state_dict(), name, training=True)
    (batch, image), detector = _inputs(cfg, edge, images), Detectron2Detector(cfg, ours, ())
    _spread_scores(detector, image, candidates)
    stock.load_state_dict(ours.state_dict(), strict=False)
    cast = autocast(device, detector.dtype)

    @torch.no_grad()
    def stock_inference() -> None:
        with cast:
            stock([image])

    def inference(pipeline: Pipeline) -> None:
        seen = judge(detector.heads.iou_branch, detector.forward(image), detector.dtype)
        pipeline(seen.candidates, seen.context)

    with torch.no_grad(), cast:
        theirs, mine = (
            stock.eval().backbone(stock.preprocess_image([image]).tensor),
            detector.forward(image).maps.by_name,
        )
    if any(
        (mine[k] - theirs[k]).norm() > (1e-3 if precision == "float32" else 0.1) * theirs[k].norm()
        for k in mine
    ):
        raise SystemExit(f"{name}: our feature maps differ from Detectron2's")
    default = detector.heads.pipeline
    times = {"Inference": (_timed(lambda: inference(default), device), _timed(stock_inference, device))}
    refined = Pipeline(f"{default} | refine")
    times["Inference with `refine`"] = _timed(lambda: inference(refined), device), times["Inference"][1]

    trainer = Trainer(ours.train(), ModelLosses(cfg, ours), Solver.from_config(cfg))
    adamw = cfg.MODEL.SOFTER_IOU.SOLVER.OPTIMIZER == "AdamW"
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-9) if adamw else build_optimizer(stock_cfg, stock)

    def stock_step() -> None:
        with cast:
            loss = sum(stock.train()(batch).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with EventStorage():
        times[f"Training step of {images}"] = (
            _timed(lambda: trainer.step(batch), device),
            _timed(stock_step, device),
        )
    return times


def run(device_name: str = "cpu") -> str:
    """A Markdown table. bfloat16 is measured only where the processor computes in it."""
    prepare_process()
    device, rows, notes = torch.device(device_name), [], []
    has_half = choose_dtype("auto", device) == torch.bfloat16
    for name in MODELS:
        full, half = _measure(name, device, "float32"), _measure(name, device, "bfloat16") if has_half else {}
        for work, (ours, stock) in full.items():
            our_half, stock_half = half.get(work, (None, None))
            ratios = [
                f"{milliseconds(t)} (**{stock / t:.2f}×**)" if t else "unmeasured"
                for t in (ours, our_half, stock_half)
            ]
            rows.append([name, work, milliseconds(stock), *ratios])
        notes.append(f"{full['Inference with `refine`'][0] / full['Inference'][0] - 1:.0%} on {name}")
    header = ["Model", "Work", "Stock, float32, ms", "Ours, float32", "Ours, bfloat16", "Stock, bfloat16"]
    return f"{markdown_table(header, rows)}\n\nFive steps of `refine` add {' and '.join(notes)}, in float32."


if __name__ == "__main__":
    print(run())
