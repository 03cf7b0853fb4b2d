"""`Predictor` and a training step with both branches, beside stock Detectron2 on the same weights."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultPredictor
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage
from subjects import configs, pictures, random_run
from timing import best_times, markdown_table, milliseconds

from softer_iou import Predictor
from softer_iou.data import ImageRecord, read_image
from softer_iou.detectors.detectron2.solver import Solver
from softer_iou.detectors.detectron2.starting import ModelLosses
from softer_iou.detectors.detectron2.transforms import training_input
from softer_iou.detectors.protocol import InputImage, timing
from softer_iou.training.hardware import autocast, choose_dtype, prepare_process
from softer_iou.training.loop import Trainer

Work = Callable[[], object]
# Of the models with random weights: the config, and the candidates that an image gives.
RANDOM = {
    "R18, random weights": ("r18_cpu", 250),
    "R50-FPN at 800 px, random weights": ("coco_r50_fpn_1x", 600),
}


def _compare(ours: Work, stock: Work, device: torch.device, count: int) -> list[str]:
    """A row's cells, for work on `count` images or steps."""

    def waiting(work: Work) -> Work:
        return work if device.type == "cpu" else lambda: (work(), torch.cuda.synchronize())

    theirs, mine = (seconds / count for seconds in best_times([waiting(stock), waiting(ours)], 2.0))
    cells = [milliseconds(theirs), milliseconds(mine), f"**{theirs / mine:.2f}×**"]
    if device.type == "cuda":
        (their_gb, their_waits), (gb, waits) = _gpu_costs(stock), _gpu_costs(ours)
        cells += [f"{their_gb:.2f}, {gb:.2f}", f"{their_waits / count:.0f}, {waits / count:.0f}"]
    return cells


def _gpu_costs(work: Work) -> tuple[float, int]:
    """The GB that `work` adds at its peak, and how often the host waits in it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    waits = sum("synchronizing CUDA" in str(warning.message) for warning in caught)
    return (torch.cuda.max_memory_allocated() - before) / 1e9, waits


def _steps(cfg: CfgNode, ours: torch.nn.Module, stock: torch.nn.Module, batch: list[dict]) -> list[Work]:
    losses = ModelLosses(cfg, ours.train())
    trainer = Trainer(ours, losses, Solver.from_config(cfg))
    is_adamw = cfg.MODEL.SOFTER_IOU.SOLVER.OPTIMIZER == "AdamW"
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-9) if is_adamw else build_optimizer(cfg, stock)

    def stock_step() -> None:
        with EventStorage(), autocast(ours.device, losses.dtype):
            values = stock.train()(batch)
        optimizer.zero_grad()
        sum(values.values()).backward()
        for value in values.values():  # as its trainer logs them
            value.item()
        optimizer.step()

    return [lambda: trainer.step(batch), stock_step]


def _rows(
    run: Path, records: Sequence[ImageRecord], device: torch.device, precision: str, folder: Path
) -> Iterator[list[str]]:
    cfg, stock_cfg = configs(run, str(device), precision)
    (folder / "timed.yaml").write_text(cfg.dump(), encoding="utf-8")
    ours, stock = Predictor(folder / "timed.yaml", score_threshold=0), DefaultPredictor(stock_cfg)
    is_large = device.type == "cpu" and cfg.INPUT.MIN_SIZE_TEST >= 600
    photos = [read_image(record.path) for record in records[: 2 if is_large else None]]
    as_bgr = [np.ascontiguousarray(photo[..., ::-1]) for photo in photos]

    def stock_inference() -> object:
        with autocast(device, ours.run.detectron2.dtype):
            return [stock(photo) for photo in as_bgr]

    yield ["`Predictor`", *_compare(lambda: list(map(ours, photos)), stock_inference, device, len(photos))]
    if device.type == "cuda":
        yield ["`Predictor` on a list", *_compare(lambda: ours(photos), stock_inference, device, len(photos))]
    else:
        with timing():
            outputs = [ours.run.detector([InputImage(photo)])[0] for photo in photos]
        network, branch = np.mean([(each.network_seconds, each.branch_seconds) for each in outputs], 0)
        yield [
            "of that, the IoU branch",
            "",
            milliseconds(branch),
            f"{branch / (network + branch):.0%} of ours",
        ]

    edge, count = max(cfg.INPUT.MIN_SIZE_TRAIN), 1 if is_large else cfg.SOLVER.IMS_PER_BATCH
    batch = [training_input(cfg, record, edge, np.random.default_rng(0)) for record in records[:count]]
    steps = _steps(cfg, ours.run.detectron2.model, stock.model, batch)
    yield [f"A training step of {count}", *_compare(*steps, device, 1)]


def run(device_name: str = "cpu", runs: Sequence[Path] = (), data: Path | None = None) -> str:
    """A Markdown table, for frozen `runs` and random models, on images of `data` or else generated ones."""
    prepare_process()
    logging.getLogger("fvcore").setLevel(logging.ERROR)  # the stock model has no place for our branches
    device, rows = torch.device(device_name), []
    precisions = ["float32", *["bfloat16"] * (choose_dtype("auto", device) == torch.bfloat16)]
    with tempfile.TemporaryDirectory() as temporary:
        records = pictures(data, folder := Path(temporary), 16)
        subjects = {f"`{path.name}`": path for path in runs}
        for name, (config, candidates) in list(RANDOM.items())[bool(runs) :]:
            subjects[name] = random_run(config, candidates, records[0], folder / config)
        for name, path in subjects.items():
            for precision in precisions:
                rows += [[name, precision, *row] for row in _rows(path, records, device, precision, folder)]
    header = ["Model", "Both in", "Work", "Stock, ms", "Ours, ms", "Ratio"]
    header += ["Peak GB: stock, ours", "Host waits: stock, ours"] * (device.type == "cuda")
    return markdown_table(header, rows)
