"""The two jobs of `softer-iou train`: training a run, and scoring a trained model."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from softer_iou.data import Dataset
from softer_iou.data.images import FULL_RANGE
from softer_iou.data.loading import learned_white_level
from softer_iou.data.policy import FittedImages, fitted_images, record_splits, run_of
from softer_iou.data.run_record import tuning_of
from softer_iou.detectors.detectron2.batches import training_batches
from softer_iou.detectors.detectron2.catalog import scoring_sets, training_sets
from softer_iou.detectors.detectron2.classes import ClassMap, in_model_classes
from softer_iou.detectors.detectron2.config import load_config, lower_score_floor, raise_detection_cap
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.keys import Job, check_settings, training_job
from softer_iou.detectors.detectron2.masks import check_shapes
from softer_iou.detectors.detectron2.model import build, read_weights
from softer_iou.detectors.detectron2.scoring import score_sets
from softer_iou.detectors.detectron2.solver import Solver, scaled_to_processes
from softer_iou.detectors.detectron2.starting import ModelLosses, starting_model
from softer_iou.detectors.fit_record import fit_folder
from softer_iou.errors import UserError
from softer_iou.evaluation import max_detections
from softer_iou.files import claim_folder
from softer_iou.modeling.config import pipeline_spec
from softer_iou.progress import logging_to
from softer_iou.training import launch
from softer_iou.training.checkpoint import read_checkpoint
from softer_iou.training.loop import Trainer
from softer_iou.training.run_folder import CONFIG, record_config, resume_point

logger = logging.getLogger(__name__)


def train(
    cfg: CfgNode,
    resume: bool = False,
    split: str | None = None,
    class_map: ClassMap | None = None,
    score: bool = True,
) -> dict[str, Any]:
    """Train into `cfg.OUTPUT_DIR`. Everything that can be checked is checked before anything is written.

    Args:
        resume: continue from the folder's last checkpoint, if it has one.
        split: the split to score, by default `val`.
        class_map: the dataset's name for each class of the starting weights that it spells otherwise.
        score: if False, return as soon as `model_final.pth` is saved.

    Returns:
        The metrics of the first scored set on the first process, and otherwise an empty dict.
    """
    with _working_in(cfg) as folder:
        if fit_folder(folder):
            raise UserError(f"{folder} holds the fit of another detector: choose another --output")
        saved = resume_point(folder, resume)
        scores = score or cfg.TEST.EVAL_PERIOD > 0
        check_settings(cfg, training_job(cfg, bool(saved)) | (Job.SCORING if scores else Job.ANY))
        cfg = scaled_to_processes(cfg)
        added = cfg.MODEL.SOFTER_IOU
        earlier = _learned_on(saved or cfg.MODEL.WEIGHTS, added.DATA)
        dataset, to_score = training_sets(cfg, split, earlier)
        check_shapes(cfg, None if added.FREEZE_DETECTOR else dataset, to_score if scores else [])
        raise_detection_cap(cfg, max(map(max_detections, [dataset, *to_score])))

        start = read_checkpoint(saved) if saved else cfg.MODEL.WEIGHTS and read_weights(cfg.MODEL.WEIGHTS)
        state = start.training if saved else {}
        if saved and not state:
            raise UserError(
                f"{saved} was not saved by softer-iou: start from it with --weights and another --output"
            )
        _settle(cfg, dataset, state)
        model = starting_model(cfg, start or None, [dataset, *to_score], class_map or {}, bool(saved))
        # The scored sets are converted as well, to refuse an unknown class now.
        dataset, *_ = (in_model_classes(each, added.CLASS_NAMES) for each in (dataset, *to_score))
        if any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in model.modules()):
            check_settings(cfg, Job.ANY if added.FREEZE_DETECTOR else Job.TRAINING_BATCH_NORM)
        losses = ModelLosses(cfg, model)
        solver = replace(Solver.from_config(cfg), float16=losses.dtype == torch.float16)
        trainer = Trainer(model, losses, solver, folder, added.CLASS_NAMES, added.LEFT_OUT_CLASSES)
        if state:
            trainer.restore(state)
        losses.step = trainer.steps

        def metrics() -> dict[str, Any]:
            scored = build(cfg)  # with the configured convolutions, which a frozen model does not train on
            scored.load_state_dict(model.state_dict())
            return score_sets(Detectron2Detector(cfg, scored, added.CLASS_NAMES), to_score, folder)

        def figures() -> dict[str, float]:
            return {f"bbox/{key}": value for key, value in metrics().items() if isinstance(value, float)}

        batches = training_batches(cfg, dataset.images, trainer.steps)
        launch.gather(None)  # every process has seen the folder as it was
        if launch.is_first():
            record_config(folder, cfg.dump(), trainer.steps)
            role = "tuning" if split in (None, "val") else "reporting"
            record_splits(folder, {"train": dataset, role: next(iter(to_score), None)}, earlier)
        with logging_to(folder):
            logger.info(
                "Training on %s in %s: %d images, %d of them without objects, %d classes, steps %d to %d, "
                "into %s",
                *(trainer.device, str(losses.dtype).removeprefix("torch."), len(dataset.images)),
                sum(image.crowd.all() for image in dataset.images),
                *(len(added.CLASS_NAMES) - len(added.LEFT_OUT_CLASSES), trainer.steps, solver.steps, folder),
            )
            trainer.run(batches, figures)
            return metrics() if score else {}


def evaluate_only(
    cfg: CfgNode,
    weights: str,
    split: str | None = None,
    class_map: ClassMap | None = None,
    ablation: Path | None = None,
) -> dict[str, Any]:
    """Score `weights` on images that they did not learn on, writing only under `cfg.OUTPUT_DIR/inference`.

    Args:
        ablation: the folder of the ablation that chose the pipeline. Its tuning images are not scored either,
            and where they are the default split, the one that it reported on takes their place.
    """
    check_settings(cfg, Job.SCORING)
    with _working_in(cfg) as folder:
        cfg, added = cfg.clone(), cfg.MODEL.SOFTER_IOU
        if added.DATA and not Path(added.DATA).exists():
            raise UserError(f"there is no dataset at {added.DATA}: give its path with --data")
        learned_on = _learned_on(weights, added.DATA)
        tuned_on, reported_on = tuning_of(ablation) if ablation else (None, None)
        if tuned_on and not split and tuned_on.holds(scoring_sets(cfg, None, learned_on)[0]).any():
            split = reported_on if added.DATA else None
        datasets = scoring_sets(cfg, split, tuned_on | learned_on if tuned_on else learned_on)
        check_shapes(cfg, None, datasets)
        raise_detection_cap(cfg, max(map(max_detections, datasets)))
        first = datasets[0]
        detector = Detectron2Detector.load(cfg, weights, first.class_names, class_map, first.white_level)
        logger.info(
            "Running %s on %s in %s", weights, detector.device, str(detector.dtype).removeprefix("torch.")
        )
        return score_sets(detector, datasets, folder)


@contextmanager
def _working_in(cfg: CfgNode) -> Iterator[Path]:
    """Claim the output folder, and make the settings that hold for the whole process."""
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if precision := cfg.get("FLOAT32_PRECISION"):
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = precision != "highest"
    if launch.world_size() > 1:  # plugins may ask Detectron2 which processes share this machine
        per_machine = int(os.environ["LOCAL_WORLD_SIZE"])
        if hasattr(comm, "create_local_process_group"):  # its main branch
            if comm._LOCAL_PROCESS_GROUP is None:
                comm.create_local_process_group(per_machine)
        else:
            comm._LOCAL_PROCESS_GROUP = torch.distributed.new_subgroups(per_machine)[0]
    with claim_folder(cfg.OUTPUT_DIR) if launch.is_first() else nullcontext():
        yield Path(cfg.OUTPUT_DIR)


def _learned_on(weights: str | Path, data: str) -> FittedImages | None:
    """The pictures that these weights learned on, if they lie in a run that says so."""
    run = run_of(weights) if Path(weights).is_file() else None
    return fitted_images(run, data or None) if run else None


def _settle(cfg: CfgNode, dataset: Dataset, state: dict[str, Any]) -> None:
    """Write into `cfg` what it leaves open, so that the run's config says all. `state` is a resumed run's."""
    added, stored = cfg.MODEL.SOFTER_IOU, Path(cfg.OUTPUT_DIR, CONFIG)
    if cfg.SEED < 0:
        cfg.SEED = state["seed"] if state else launch.gather(secrets.randbelow(2**31))[0]
    if added.WHITE_LEVEL in (0, FULL_RANGE):
        if state and stored.is_file():
            added.WHITE_LEVEL = load_config(stored).MODEL.SOFTER_IOU.WHITE_LEVEL
        else:
            added.WHITE_LEVEL = learned_white_level(dataset)
    if not state:
        lower_score_floor(cfg)
        added.IMAGE_SIDE = dataset.usual_side
    added.PIPELINE = pipeline_spec(cfg)
