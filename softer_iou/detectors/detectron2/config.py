"""A config as our commands use it: defaults, a file and overrides, with a stock model renamed to ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from softer_iou.detectors.detectron2.config_file import SHIPPED, find_config, read_settings
from softer_iou.detectors.detectron2.keys import MAIN_ONLY, Job, check_settings
from softer_iou.detectors.run import with_own_files
from softer_iou.errors import UserError
from softer_iou.modeling.config import (
    CONFIG_VERSION,
    SCORE_FLOOR,
    add_softer_iou_config,
    class_head,
    pipeline_spec,
)

__all__ = ["SHIPPED", "find_config", "load_config", "lower_score_floor", "raise_detection_cap", "set_value"]

_OUR_HEADS = {"StandardROIHeads": "SofterROIHeads", "CascadeROIHeads": "SofterCascadeROIHeads"}
_MAY_BE_EMPTY = ("SOLVER.WEIGHT_DECAY_BIAS", "SOLVER.WEIGHT_DECAY_NORM")
_COCO_CAP = 100
_PROPOSALS_PER_OBJECT, _CANDIDATES_PER_OBJECT = 3, 10


def load_config(
    name: str | Path, overrides: Sequence[str] = (), *, training: bool = False, freeze_detector: bool = False
) -> CfgNode:
    """Defaults, then the file, then the `KEY VALUE` overrides.

    A stock model is renamed to our version of it, which gives the same detections.

    Args:
        name: a file, a run's folder or a shipped config's name.
        training: a stock model gains the two branches.
        freeze_detector: the schedule of `freeze_detector.yaml` replaces the file's `SOLVER`.
    """
    if len(overrides) % 2:
        raise UserError(f"overrides come in KEY VALUE pairs, and these do not: {' '.join(overrides)}")
    path = find_config(name)
    settings = read_settings(path)
    changes: dict[str, Any] = dict(zip(overrides[::2], overrides[1::2], strict=True))
    version = settings.get("MODEL.SOFTER_IOU.VERSION")  # only the files that we write have one
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
    settings |= _after_moving(path.resolve(), settings)
    if settings.get("MODEL.DEVICE") == "cuda":  # Detectron2's default, which every config that it dumps has
        del settings["MODEL.DEVICE"]
    if training and version and not freeze_detector:  # it belongs to that run's dataset
        settings.pop("MODEL.SOFTER_IOU.WHITE_LEVEL", None)
    if freeze_detector and not settings.get("MODEL.SOFTER_IOU.FREEZE_DETECTOR"):
        settings = {key: value for key, value in settings.items() if not key.startswith("SOLVER.")}
        # Rounding in the detector does not matter to the heads that learn on its features.
        changes = {"SOLVER.AMP.ENABLED": True, **_freezing(settings), **changes}

    cfg = get_cfg()
    add_softer_iou_config(cfg)
    cfg.MODEL.DEVICE = "auto"
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    for key, value in settings.items():
        set_value(cfg, key, value)
    with _default_pipeline_following(cfg, unless="MODEL.SOFTER_IOU.PIPELINE" in changes):
        for key, value in changes.items():
            set_value(cfg, key, value)
        for key, value in _adoption(cfg, training).items():
            if key not in settings | changes or not key.startswith("MODEL.SOFTER_IOU"):
                set_value(cfg, key, value)
    check_settings(cfg, Job.ANY)
    if version is None:
        lower_score_floor(cfg, keep_threshold="MODEL.SOFTER_IOU.SCORE_THRESHOLD" in settings | changes)
    return cfg


def _after_moving(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """For a `best.yaml` whose weights are gone, the files of the run that it lies in now."""
    weights, pipeline = Path(str(settings.get("MODEL.WEIGHTS"))), settings.get("MODEL.SOFTER_IOU.PIPELINE")
    if path.parts[-2:] != ("ablation", "best.yaml") or not weights.is_absolute() or weights.exists():
        return {}
    run = path.parents[1]
    run = run.parents[1] if run.parent.name == "standalone" else run
    if not ((run / weights.name).is_file() and isinstance(pipeline, str) and pipeline):
        return {}
    pipeline = with_own_files(pipeline, path.parent, weights.parent, run)
    return {"MODEL.WEIGHTS": str(run / weights.name), "MODEL.SOFTER_IOU.PIPELINE": pipeline}


def _freezing(settings: dict[str, Any]) -> dict[str, Any]:
    """What freezing lays over a config's settings. An IoU branch that the config has already is kept."""
    changes, branch = read_settings(SHIPPED / "freeze_detector.yaml"), "MODEL.SOFTER_IOU.IOU."
    if settings.get(f"{branch}ENABLED", any(key.startswith("MODEL.SOFTER_IOU.") for key in settings)):
        return {key: value for key, value in changes.items() if not key.startswith(branch)}
    starts_at_res3 = list(settings.get("MODEL.FPN.IN_FEATURES", ()))[:1] == ["res3"]
    if starts_at_res3 and settings.get("MODEL.BACKBONE.NAME") == "build_resnet_fpn_backbone":
        changes["MODEL.BACKBONE.NAME"] = "build_resnet_fine_fpn_backbone"
    return changes


def set_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Set one dotted key as yacs does, but take an int for a float and any text for a string."""
    *parents, leaf = key.split(".")
    node = cfg
    for parent in parents:
        node = node.get(parent, {}) if isinstance(node, dict) else {}
    if not isinstance(node, dict) or (leaf not in node and key not in MAIN_ONLY):
        raise UserError(f"unknown setting {key}; docs/configuration.md lists ours")
    current = node.get(leaf, MAIN_ONLY.get(key))
    if isinstance(current, dict):
        raise UserError(f"{key} is a section, and has no settings under it: indent them, or remove the line")
    value = _converted(value, current)
    if key in _MAY_BE_EMPTY:
        current = None if value is None else 0.0
        value = _converted(value, current)
    if type(value) is not type(current) or value != value:
        raise UserError(f"{key} must be a {type(current).__name__} such as {current!r}, not {value!r:.80}")
    if key == "INPUT.RANDOM_FLIP":
        value = str(value).lower() or "none"
    if leaf in node or value != current:  # so that the installed Detectron2 can read what we dump
        node[leaf] = value


def _converted(value: Any, example: Any) -> Any:
    """`value` in the type of `example`, where it plainly stands for a value of that type."""
    if isinstance(example, str):
        return "" if value is None else value
    value = CfgNode._decode_cfg_value(value)
    if isinstance(example, bool) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if isinstance(example, float) and type(value) is int:
        return float(value)
    if isinstance(example, list | tuple) and isinstance(value, list | tuple):
        return type(example)(value)
    if isinstance(example, tuple) and type(value) is type(example[0] if example else ""):
        return (value,)  # as a script that sets one size or one dataset dumps it
    return value


def _adoption(cfg: CfgNode, training: bool) -> dict[str, Any]:
    """The settings that turn the configured model into our version of it."""
    model = cfg.MODEL
    architecture, heads = model.META_ARCHITECTURE, model.ROI_HEADS.NAME
    changes: dict[str, Any] = {}
    if architecture == "RetinaNet":
        changes["MODEL.META_ARCHITECTURE"] = "SofterRetinaNet"
        changes["MODEL.MASK_ON"] = changes["MODEL.KEYPOINT_ON"] = False  # it has neither, whatever they say
    elif architecture == "GeneralizedRCNN":
        if heads in _OUR_HEADS:
            changes["MODEL.ROI_HEADS.NAME"] = _OUR_HEADS[heads]
        elif heads not in _OUR_HEADS.values():
            raise UserError(f"the ROI heads {heads} are not supported; these are: {', '.join(_OUR_HEADS)}")
        if model.LOAD_PROPOSALS or model.PROPOSAL_GENERATOR.NAME not in ("RPN", "SofterRPN"):
            raise UserError(f"proposals from {model.PROPOSAL_GENERATOR.NAME} are not supported; use an RPN")
    elif architecture != "SofterRetinaNet":
        raise UserError(f"the model {architecture} is not supported; GeneralizedRCNN and RetinaNet are")
    if changes:
        changes["MODEL.PROPOSAL_GENERATOR.NAME"] = "SofterRPN"
        changes["MODEL.SOFTER_IOU.BOX_ENCODING"] = "center"
        changes["MODEL.SOFTER_IOU.IOU.ENABLED"] = changes["MODEL.SOFTER_IOU.VARIANCE.ENABLED"] = training
    return changes


def lower_score_floor(cfg: CfgNode, keep_threshold: bool = False) -> None:
    """Let a high `SCORE_THRESH_TEST` cut the final detections, as its author meant, and not the candidates.

    With `keep_threshold`, `SCORE_THRESHOLD` stays as it is.
    """
    head, added = class_head(cfg), cfg.MODEL.SOFTER_IOU
    if head.SCORE_THRESH_TEST > SCORE_FLOOR:
        added.SCORE_THRESHOLD = added.SCORE_THRESHOLD if keep_threshold else head.SCORE_THRESH_TEST
        head.SCORE_THRESH_TEST = SCORE_FLOOR


def raise_detection_cap(cfg: CfgNode, cap: int) -> None:
    """Let the model find `cap` objects per image, where a crowded dataset has raised it above COCO's 100."""
    if cap > _COCO_CAP and 0 <= cfg.TEST.DETECTIONS_PER_IMAGE < cap:
        with _default_pipeline_following(cfg):
            cfg.TEST.DETECTIONS_PER_IMAGE = cap
        for key in ("PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TEST", "PRE_NMS_TOPK_TRAIN", "POST_NMS_TOPK_TRAIN"):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], _PROPOSALS_PER_OBJECT * cap)
        retinanet = cfg.MODEL.RETINANET
        retinanet.TOPK_CANDIDATES_TEST = max(retinanet.TOPK_CANDIDATES_TEST, _CANDIDATES_PER_OBJECT * cap)


@contextmanager
def _default_pipeline_following(cfg: CfgNode, unless: bool = False) -> Iterator[None]:
    """A run stores its default pipeline in full. Keep it the default while the block changes settings."""
    added = cfg.MODEL.SOFTER_IOU
    stored, added.PIPELINE = added.PIPELINE, ""
    follows = stored == pipeline_spec(cfg) and not unless
    added.PIPELINE = "" if follows else stored
    yield
    if follows:
        added.PIPELINE = pipeline_spec(cfg)
