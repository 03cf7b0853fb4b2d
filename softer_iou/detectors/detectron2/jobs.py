"""The two jobs of `softer-iou train`: training a run, and scoring a trained model."""

import logging
import os
import secrets
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from softer_iou.data import Dataset
from softer_iou.detectors.detectron2.batches import training_batches
from softer_iou.detectors.detectron2.catalog import check_labels, scoring_sets, training_sets
from softer_iou.detectors.detectron2.config import raise_detection_cap
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.model import (
    Model,
    build,
    freeze_detector,
    is_backbone_only,
    load_backbone,
    load_detector,
    read_weights,
    stored_class_count,
)
from softer_iou.detectors.detectron2.scoring import score
from softer_iou.detectors.detectron2.solver import Solver
from softer_iou.detectors.detectron2.transforms import Input
from softer_iou.errors import UserError
from softer_iou.evaluation import max_detections
from softer_iou.modeling.config import class_head
from softer_iou.modeling.fast_conv import use_fast_convs
from softer_iou.progress import logging_to
from softer_iou.training import launch, run_folder
from softer_iou.training.checkpoint import Checkpoint, read_checkpoint
from softer_iou.training.hardware import autocast, choose_dtype
from softer_iou.training.loop import Losses, Trainer

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False, split: str | None = None) -> dict[str, Any]:
    """Train into `cfg.OUTPUT_DIR`, then score. Everything that can be checked is checked before a write."""
    cfg, folder = cfg.clone(), Path(cfg.OUTPUT_DIR)
    saved = run_folder.resume_point(folder, resume)
    _make_local_group()
    Solver.from_config(cfg).decay(0)
    dataset, to_score = training_sets(cfg, split)
    check_labels(cfg, dataset)
    raise_detection_cap(cfg, max(map(max_detections, [dataset, *to_score])))

    start = (
        read_checkpoint(saved) if saved else read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
    )
    state = start.training if saved and start else None
    if saved and not state:
        raise UserError(
            f"{saved} was not saved by softer-iou: start from it with --weights and another --output"
        )
    if cfg.SEED < 0:
        cfg.SEED = state["seed"] if state else launch.gather(secrets.randbelow(2**31))[0]
    model, class_names = _starting_model(cfg, start, dataset, resumed=bool(saved))
    to_score = [each.with_classes(class_names) for each in to_score]
    # Rounding matters in a frozen detector's results, and not to the heads that learn on its features.
    sped_up = cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR and not cfg.MODEL.SOFTER_IOU.FAST_CONV
    if sped_up:
        use_fast_convs(model)
    if cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR:
        freeze_detector(model)
    losses = ModelLosses(cfg, model)
    trainer = Trainer(model, losses, Solver.from_config(cfg), folder, class_names)
    if state:
        trainer.restore(state)
    batches = training_batches(cfg, dataset.with_classes(class_names).images, trainer.steps)

    def metrics() -> dict[str, Any]:
        scored = model
        if sped_up:
            scored = build(cfg)
            scored.load_state_dict(model.state_dict())
        return _score_all(Detectron2Detector(cfg, scored, class_names), to_score, folder)

    def figures() -> dict[str, float]:
        return {f"bbox/{key}": value for key, value in metrics().items() if isinstance(value, float)}

    launch.gather(None)  # every process has seen the folder as it was
    if launch.is_first():
        run_folder.record_config(folder, cfg.dump(), trainer.steps)
    with logging_to(folder):
        logger.info(
            "Training on %s in %s: %d images, %d classes, steps %d to %d, into %s",
            *(
                trainer.device,
                str(losses.dtype).removeprefix("torch."),
                len(dataset.images),
                len(class_names),
            ),
            *(trainer.steps, cfg.SOLVER.MAX_ITER, folder),
        )
        trainer.run(batches, figures)
        return metrics()


class ModelLosses:
    """A model's losses on a batch, in the configured precision, with the figures that Detectron2 notes."""

    def __init__(self, cfg: CfgNode, model: Model) -> None:
        precision = cfg.MODEL.SOFTER_IOU.PRECISION
        if cfg.SOLVER.AMP.ENABLED and precision == "float32" and not cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR:
            precision = "auto"
        self.model, self.dtype = model, choose_dtype(precision, model.device)

    def __call__(self, batch: list[Input]) -> Losses:
        with EventStorage() as storage, autocast(self.model.device, self.dtype):
            losses = self.model(batch)
        return losses | {name: value for name, (value, _step) in storage.latest().items()}


def _make_local_group() -> None:
    """Tell Detectron2 which launched processes share this machine, for plugins that ask it."""
    if launch.world_size() > 1:
        per_machine = int(os.environ["LOCAL_WORLD_SIZE"])
        if hasattr(comm, "create_local_process_group"):  # Detectron2's main branch
            comm.create_local_process_group(per_machine)
        else:
            comm._LOCAL_PROCESS_GROUP = torch.distributed.new_subgroups(per_machine)[0]


def evaluate_only(
    cfg: CfgNode, weights: str, split: str | None = None, trained_on: str = ""
) -> dict[str, Any]:
    """Score `weights`, writing under `cfg.OUTPUT_DIR/inference` and nowhere else."""
    _make_local_group()
    cfg, datasets = cfg.clone(), scoring_sets(cfg, split, trained_on)
    raise_detection_cap(cfg, max(map(max_detections, datasets)))
    detector = Detectron2Detector.load(cfg, weights, datasets[0].class_names)
    logger.info(
        "Running %s on %s in %s", weights, detector.device, str(detector.dtype).removeprefix("torch.")
    )
    return _score_all(detector, datasets, Path(cfg.OUTPUT_DIR))


def _score_all(detector: Detectron2Detector, datasets: list[Dataset], output: Path) -> dict[str, Any]:
    """Score each set, and return the first one's metrics."""
    folder = output / "inference"
    metrics = [
        score(detector, each, folder / each.split if len(datasets) > 1 else folder) for each in datasets
    ]
    return metrics[0] if metrics else {}


def _starting_model(
    cfg: CfgNode, start: Checkpoint | None, dataset: Dataset, resumed: bool
) -> tuple[Model, tuple[str, ...]]:
    """The model that training starts from, and its classes. Sets the class count in `cfg`."""
    frozen, source = (
        cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR,
        "the run's checkpoint" if resumed else cfg.MODEL.WEIGHTS,
    )
    detector = None if start is None or is_backbone_only(start) else start
    names, new_classes = dataset.class_names, False
    if detector is None and frozen:
        raise UserError("--freeze-detector needs a trained detector: give --weights FILE")
    if detector is not None and detector.class_names:
        new_classes = set(detector.class_names) != set(names) and not (frozen or resumed)
        names = names if new_classes else tuple(detector.class_names)
    elif detector is not None and (count := stored_class_count(cfg, detector)) != len(names):
        if frozen:
            raise UserError(
                f"{source} has {count} classes and the dataset {len(names)}: train without --freeze-detector"
            )
        new_classes = True
    class_head(cfg).NUM_CLASSES = len(names)

    torch.manual_seed(cfg.SEED)
    model = build(cfg)
    if detector is not None:
        if fresh := load_detector(
            model, detector.model, source, training=not resumed, new_classes=new_classes
        ):
            layers = dict.fromkeys(".".join(key.split(".")[:-1][:3]) for key in fresh)
            logger.info(
                "These layers start afresh%s: %s", " (the classes differ)" * new_classes, ", ".join(layers)
            )
    elif start is not None:
        load_backbone(model, start, source)
    else:
        logger.info("MODEL.WEIGHTS is empty, so the whole model starts from random weights.")
    return model, names
