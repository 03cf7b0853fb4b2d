"""A run's folder: its config and its checkpoints. Nothing in it is ever destroyed."""

import logging
from pathlib import Path

import yaml
from detectron2.config import CfgNode

from softer_iou.detectors.detectron2.config import flatten, load_config
from softer_iou.errors import UserError
from softer_iou.files import write_text

logger = logging.getLogger(__name__)

FINAL = "model_final.pth"


def checkpoint_path(folder: Path, steps: int) -> Path:
    return folder / f"model_{steps:07d}.pth"


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"model_{'[0-9]' * 7}.pth"))


def resume_point(folder: Path, resume: bool) -> Path | None:
    """The checkpoint to continue from, or None to start afresh where that harms no earlier run."""
    checkpoints = _checkpoints(folder)
    if not resume and ((folder / "config.yaml").exists() or any(folder.glob("*.pth"))):
        raise UserError(
            f"{folder} already holds a run: continue it with --resume, or choose another --output"
        )
    if not checkpoints and (folder / FINAL).exists():
        raise UserError(
            f"{folder} has final weights and no checkpoint to resume from: start from them with "
            f"--weights {folder / FINAL} and another --output"
        )
    return checkpoints[-1] if checkpoints else None


def record_config(folder: Path, cfg: CfgNode, start: int) -> None:
    """Write `config.yaml`. If it differs from the one there, list the changes and keep the old one."""
    path, text = folder / "config.yaml", cfg.dump()
    if path.exists():
        previous = path.read_text(encoding="utf-8")
        old, new = (dict(flatten(yaml.safe_load(t))) for t in (previous, text))
        changes = [f"{key}: {old.get(key)} -> {value}" for key, value in new.items() if old.get(key) != value]
        if not changes:
            return
        logger.warning("Settings that changed since the last start: %s", "; ".join(changes))
        if not (kept := folder / f"config_until_{start:07d}.yaml").exists():
            write_text(kept, previous)
    write_text(path, text)


def remove_partial_files(folder: Path) -> None:
    """Free the space of saves that were cut short."""
    for path in folder.glob(".model_*.partial"):
        path.unlink()


def trained_weights(config_path: Path, cfg: CfgNode, from_output: bool = False) -> str:
    """The weights that belong to a config: its run's final ones, or else those that it names.

    The run is the folder of a `config.yaml`, or with `from_output` the config's `OUTPUT_DIR`.
    """
    if from_output or config_path.name == "config.yaml":
        folder = Path(cfg.OUTPUT_DIR) if from_output else config_path.parent
        if (folder / FINAL).is_file():
            return str(folder / FINAL)
        if from_output or _checkpoints(folder):
            raise UserError(f"{folder} has no {FINAL}: finish the run with --resume, or give --weights FILE")
    if not cfg.MODEL.WEIGHTS:
        raise UserError("no trained weights were named: give --weights FILE")
    return cfg.MODEL.WEIGHTS


def trained_on(weights: str) -> str:
    """The `--data` of the run that these weights lie in, or "" if they lie in none."""
    config = Path(weights).with_name("config.yaml")
    return load_config(config).MODEL.SOFTER_IOU.DATA if is_run_config(config) else ""


def is_run_config(path: Path) -> bool:
    """Whether this is the config that one of our runs wrote into its folder."""
    return (
        path.name == "config.yaml"
        and path.is_file()
        and any(path.parent.glob("*.pth"))
        and b"SOFTER_IOU" in path.read_bytes()
    )
