"""A Detectron2 config and its weights as a `Run`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from detectron2.config import CfgNode

from softer_iou.data.images import FULL_RANGE
from softer_iou.data.policy import run_of
from softer_iou.detectors.detectron2.catalog import named_splits
from softer_iou.detectors.detectron2.config import find_config, load_config, raise_detection_cap
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.run_folder import is_run_config, trained_weights
from softer_iou.detectors.run import DEFAULT_THRESHOLD, FOR_OTHER_BOXES, Run
from softer_iou.modeling.config import pipeline_spec, stock_pipeline_spec
from softer_iou.postprocess import Pipeline
from softer_iou.postprocess.parser import NO_STEPS

logger = logging.getLogger(__name__)


def open_config(
    name: str | Path,
    weights: str | None = None,
    *,
    device: str | None = None,
    dataset_classes: Sequence[str] | None = None,
    class_map: Mapping[str, str] | None = None,
    white_level: int = FULL_RANGE,
    cap: int = 100,
) -> Run:
    """One of our runs, or a stock config and checkpoint.

    Args:
        weights: a file or URL, in place of the run's or the config's own.
        device: in place of the config's.
        dataset_classes, class_map, white_level: as for `Detectron2Detector.load`.
        cap: how many detections an image may need.
    """
    config = find_config(name)
    cfg = load_config(config, ["MODEL.DEVICE", device] if device else [])
    if is_run_config(config):  # the tuning of a copied run must not write into the original
        cfg.OUTPUT_DIR = str(config.parent.resolve())
    raise_detection_cap(cfg, cap)
    location = weights or trained_weights(config, cfg)
    location = location if "://" in location else str(Path(location).resolve())
    added, bare = cfg.MODEL.SOFTER_IOU, cfg.clone()
    bare.MODEL.SOFTER_IOU.PIPELINE = NO_STEPS  # the pipeline runs outside the model
    detector = Detectron2Detector.load(bare, location, dataset_classes, class_map, white_level)
    detector.heads.keep_features = True

    if added.TUNED_ON.removesuffix(FOR_OTHER_BOXES) not in ("", detector.weights_digest):
        logger.warning(
            "%s was tuned on other weights, and its tuning is not used: run `ablate` again.", config
        )
        own_config = Path(location).with_name("config.yaml")
        own = load_config(own_config).MODEL.SOFTER_IOU if own_config.is_file() else {}
        added.PIPELINE, added.TUNED_ON = own.get("PIPELINE", ""), ""
        added.SCORE_THRESHOLD = own.get("SCORE_THRESHOLD", DEFAULT_THRESHOLD)
    # A run's own pipeline, tuned or not, trusts the IoU branch as far as suits the run's own boxes.
    for_other_boxes = config.name != "config.yaml" and detector.weights_digest != added.TUNED_ON
    is_stock = added.FREEZE_DETECTOR or not (added.IOU.ENABLED or added.VARIANCE.ENABLED)
    has_threshold = is_stock and added.SCORE_THRESHOLD != DEFAULT_THRESHOLD and not added.TUNED_ON
    return Run(
        detector.class_names,
        detector.with_branch(),
        given=_before_the_heads(cfg) if added.FREEZE_DETECTOR else None,
        configured=pipeline_spec(cfg),
        score_threshold=added.SCORE_THRESHOLD,
        own_threshold=added.SCORE_THRESHOLD if has_threshold else None,
        identity=detector.weights_digest,
        settings=yaml.safe_load(detector.cfg.dump()),
        tuned_on=added.TUNED_ON,
        for_other_boxes=added.PIPELINE if for_other_boxes else "",
        data=added.DATA,
        white_level=detector.white_level,
        has_white_level=detector.cfg.MODEL.SOFTER_IOU.WHITE_LEVEL != 0,
        views=detector.views,
        image_side=added.IMAGE_SIDE,
        detectron2=detector,
    )


def _before_the_heads(cfg: CfgNode) -> str:
    """A frozen detector's own post-processing: the config's, if that uses none of the heads."""
    own, is_tuned = pipeline_spec(cfg), cfg.MODEL.SOFTER_IOU.TUNED_ON
    return stock_pipeline_spec(cfg) if is_tuned or Pipeline(own).needs else own


def training_data(name: str | Path, weights: str | None) -> tuple[str, list[str | None], Path | None]:
    """The dataset and the splits that a config names, and the folder of its weights' run, if any."""
    config = find_config(name)
    cfg = load_config(config)
    location = weights or trained_weights(config, cfg)
    return cfg.MODEL.SOFTER_IOU.DATA, named_splits(cfg), None if "://" in location else run_of(location)
