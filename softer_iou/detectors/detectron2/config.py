"""Reading a config, ours or a stock Detectron2 one, without running code from it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import yaml
from detectron2.config import CfgNode, get_cfg

from softer_iou.errors import UserError
from softer_iou.modeling.config import CONFIG_VERSION, add_softer_iou_config
from softer_iou.training.run_folder import flatten

SHIPPED = Path(__file__).parents[2] / "configs"

_OUR_HEADS = {"StandardROIHeads": "SofterROIHeads", "CascadeROIHeads": "SofterCascadeROIHeads"}
# The one Python tag in Detectron2's own configs, and the numbers that it stands for.
_RETINANET_TAG = (
    '!!python/object/apply:eval ["[[x, x * 2**(1.0/3), x * 2**(2.0/3) ] for x in [32, 64, 128, 256, 512 ]]"]'
)
_RETINANET_SIZES = [[size * 2 ** (third / 3) for third in range(3)] for size in (32, 64, 128, 256, 512)]
# Keys that Detectron2's main branch dumps and its v0.6 tag lacks. At these values they change nothing.
_MAIN_ONLY: dict[str, Any] = {
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
}


class _SafeYaml(CfgNode):
    @classmethod
    def _open_cfg(cls, filename: str) -> IO[str]:
        text = Path(filename).read_text(encoding="utf-8-sig")
        return io.StringIO(text.replace(_RETINANET_TAG, str(_RETINANET_SIZES)))


def find_config(name: str | Path) -> Path:
    """A config file, a run folder's config, or a shipped config by name."""
    path = Path(name)
    shipped = SHIPPED / f"{path.name.removesuffix('.yaml')}.yaml"
    for candidate in (
        path,
        path / "config.yaml",
        *([shipped] if str(path.parent) in (".", "configs") else []),
    ):
        if candidate.is_file():
            return candidate
    names = ", ".join(
        sorted(p.stem for p in SHIPPED.glob("*.yaml") if not p.stem.startswith(("base", "freeze")))
    )
    raise UserError(f"no config at {name}; give a YAML file, a run folder or one of: {names}")


def load_config(
    name: str | Path, overrides: Sequence[str] = (), *, training: bool = False, freeze_detector: bool = False
) -> CfgNode:
    """Defaults, then the file, then the `KEY VALUE` overrides.

    A stock model is renamed to our version of it, which gives the same detections. It gains the two
    branches only when `training`.
    """
    if len(overrides) % 2:
        raise UserError(f"overrides come in KEY VALUE pairs, and these do not: {' '.join(overrides)}")
    path = find_config(name)
    settings = _read(path)
    if settings.get("MODEL.SOFTER_IOU.VERSION", 0) > CONFIG_VERSION:
        raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
    if settings.get("MODEL.DEVICE") == "cuda":  # Detectron2's default, which every config that it dumps has
        del settings["MODEL.DEVICE"]
    if freeze_detector and not settings.get("MODEL.SOFTER_IOU.FREEZE_DETECTOR"):
        settings |= _read(SHIPPED / "freeze_detector.yaml")
    settings |= dict(zip(overrides[::2], overrides[1::2], strict=True))

    cfg = get_cfg()
    add_softer_iou_config(cfg)
    cfg.MODEL.DEVICE = "auto"
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    for key, value in settings.items():
        set_value(cfg, key, value)
    for key, value in _adoption(cfg, training).items():
        if key not in settings or not key.startswith("MODEL.SOFTER_IOU"):
            set_value(cfg, key, value)
    return cfg


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(flatten(_SafeYaml.load_yaml_with_base(str(path), allow_unsafe=False)))
    except yaml.constructor.ConstructorError as error:
        raise UserError(
            f"{path} has a Python tag, which is never run; write its plain value. {error}"
        ) from error
    except (yaml.YAMLError, UnicodeDecodeError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a UTF-8 YAML config: {error}") from error


def set_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Set one dotted key as yacs does, but take an int for a float and any text for a string."""
    *parents, leaf = key.split(".")
    node = cfg
    for parent in parents:
        node = node.get(parent, {}) if isinstance(node, dict) else {}
    if not isinstance(node, dict) or leaf not in node:
        if key not in _MAIN_ONLY:
            raise UserError(f"unknown setting {key}; docs/configuration.md lists ours")
        if value != _MAIN_ONLY[key]:
            raise UserError(f"{key}: {value} needs Detectron2's main branch, and the installed one is older")
        return
    if not (isinstance(node[leaf], str) and isinstance(value, str)):
        value = CfgNode._decode_cfg_value(value)
    if isinstance(node[leaf], bool) and str(value).lower() in ("true", "false"):
        value = str(value).lower() == "true"
    if isinstance(node[leaf], float) and type(value) is int:
        value = float(value)
    if isinstance(node[leaf], list | tuple) and isinstance(value, list | tuple):
        value = type(node[leaf])(value)
    if None not in (node[leaf], value) and type(value) is not type(node[leaf]):
        raise UserError(f"{key} must be a {type(node[leaf]).__name__} such as {node[leaf]!r}, not {value!r}")
    node[leaf] = value


def _adoption(cfg: CfgNode, training: bool) -> dict[str, Any]:
    """The settings that turn the configured model into our version of it."""
    model = cfg.MODEL
    architecture, heads = model.META_ARCHITECTURE, model.ROI_HEADS.NAME
    changes: dict[str, Any] = {}
    if architecture == "RetinaNet":
        changes["MODEL.META_ARCHITECTURE"] = "SofterRetinaNet"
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


def raise_detection_cap(cfg: CfgNode, cap: int) -> None:
    """Let the model find `cap` objects per image, where a crowded dataset has raised it above COCO's 100."""
    if cap > 100 and 0 <= cfg.TEST.DETECTIONS_PER_IMAGE < cap:
        cfg.TEST.DETECTIONS_PER_IMAGE = cap
        for key in ("PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TEST", "PRE_NMS_TOPK_TRAIN", "POST_NMS_TOPK_TRAIN"):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], 3 * cap)
        cfg.MODEL.RETINANET.TOPK_CANDIDATES_TEST = max(cfg.MODEL.RETINANET.TOPK_CANDIDATES_TEST, 10 * cap)
