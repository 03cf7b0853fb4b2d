"""The model that a training run starts from, and its losses."""

import logging
from collections.abc import Sequence
from contextlib import closing

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage, TensorboardXWriter

from softer_iou.data import Dataset
from softer_iou.data.class_map import listed
from softer_iou.detectors.detectron2.classes import (
    ClassMap,
    labelled_classes,
    name_classes,
    reusable_names,
    set_classes,
)
from softer_iou.detectors.detectron2.model import (
    Model,
    build,
    freeze_detector,
    is_backbone_only,
    load_backbone,
    load_detector,
)
from softer_iou.detectors.detectron2.transforms import Input
from softer_iou.errors import UserError
from softer_iou.modeling.config import class_head
from softer_iou.modeling.fast_conv import use_fast_convs
from softer_iou.training import launch
from softer_iou.training.checkpoint import Checkpoint
from softer_iou.training.hardware import autocast, choose_dtype
from softer_iou.training.loop import Losses

logger = logging.getLogger(__name__)


def starting_model(
    cfg: CfgNode, start: Checkpoint | None, datasets: Sequence[Dataset], class_map: ClassMap, resumed: bool
) -> Model:
    """The model with the weights of `start`, for the classes of `datasets[0]`. Sets the classes in `cfg`.

    Args:
        start: a detector, an ImageNet backbone, or None for random weights.
        datasets: the set to train on, and then those to score.
        resumed: `start` is this run's own checkpoint, which must fit as it is.
    """
    added, names = cfg.MODEL.SOFTER_IOU, datasets[0].class_names
    source = "the run's checkpoint" if resumed else cfg.MODEL.WEIGHTS
    detector, new_classes = None if start is None or is_backbone_only(start) else start, False
    if detector is not None and resumed:
        name_classes(cfg, detector, None, {})
    elif added.FREEZE_DETECTOR:
        if detector is None:
            raise UserError("--freeze-detector needs a trained detector: give --weights FILE")
        name_classes(cfg, detector, names, class_map)
        _leave_out_unlabelled(cfg, datasets)
    elif class_map and detector is None:
        raise UserError("--class-map renames the classes of a trained detector: give --weights FILE")
    else:
        reused = detector and reusable_names(cfg, detector, names, class_map)
        set_classes(cfg, reused or names, len(names))
        new_classes = not reused
    added.RENAMED_FROM = []  # the run's checkpoints have the new names

    torch.manual_seed(cfg.SEED)
    model = build(cfg)
    if detector is not None:
        fresh = load_detector(model, detector.model, source, training=not resumed, new_classes=new_classes)
        if layers := ", ".join(dict.fromkeys(".".join(key.split(".")[:-1][:3]) for key in fresh)):
            logger.info("These layers start afresh%s: %s", " (the classes differ)" * new_classes, layers)
    elif start is not None:
        load_backbone(model, start, source)
    else:
        logger.info("MODEL.WEIGHTS is empty, so the whole model starts from random weights.")
    if added.FREEZE_DETECTOR:
        freeze_detector(model)
        if not added.FAST_CONV:  # rounding matters in a frozen detector's results, and not to the heads
            use_fast_convs(model)
    return model


def _leave_out_unlabelled(cfg: CfgNode, datasets: Sequence[Dataset]) -> None:
    """Heads would take the classes that no set labels for background, and no score would show it."""
    added, count = cfg.MODEL.SOFTER_IOU, class_head(cfg).NUM_CLASSES
    labelled = set().union(*map(labelled_classes, datasets))
    unlabelled = {i: name for i, name in enumerate(added.CLASS_NAMES[:count]) if name not in labelled}
    set_classes(cfg, added.CLASS_NAMES, count, [*added.LEFT_OUT_CLASSES, *unlabelled])
    if len(added.LEFT_OUT_CLASSES) == len(added.CLASS_NAMES):
        raise UserError("the dataset has no object of any of the detector's classes: give a --class-map")
    if unlabelled:
        logger.warning(
            "The dataset has no objects of %d of the detector's %d classes, so the heads cannot learn them "
            "and this run leaves them out: %s.",
            *(len(unlabelled), count, listed(unlabelled.values())),
        )


class ModelLosses:
    """A model's losses on a batch, in the configured precision, with the figures that Detectron2 notes.

    Attributes:
        step: the number of the next call, by which `VIS_PERIOD` draws.
    """

    def __init__(self, cfg: CfgNode, model: Model) -> None:
        self.cfg, self.model, self.step = cfg, model, 0
        self.dtype = choose_dtype(cfg.MODEL.SOFTER_IOU.PRECISION, model.device, cfg.SOLVER.AMP.ENABLED)

    def __call__(self, batch: list[Input]) -> Losses:
        with EventStorage(self.step) as storage, autocast(self.model.device, self.dtype):
            losses = self.model(batch)
            if self.cfg.VIS_PERIOD > 0 and self.step % self.cfg.VIS_PERIOD == 0 and launch.is_first():
                with closing(TensorboardXWriter(self.cfg.OUTPUT_DIR)) as writer:
                    writer.write()
        self.step += 1
        return losses | {name: value for name, (value, _step) in storage.latest().items()}
