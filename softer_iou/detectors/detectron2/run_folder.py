"""Finding the weights that belong to a run's config."""

from pathlib import Path

from detectron2.config import CfgNode

from softer_iou.errors import UserError
from softer_iou.training.run_folder import FINAL, last_checkpoint


def trained_weights(config_path: Path, cfg: CfgNode, from_output: bool = False) -> str:
    """The weights that belong to a config: its run's final ones, or else those that it names.

    The run is the folder of a `config.yaml`, or with `from_output` the config's `OUTPUT_DIR`.
    """
    if from_output or config_path.name == "config.yaml":
        folder = Path(cfg.OUTPUT_DIR) if from_output else config_path.parent
        if (folder / FINAL).is_file():
            return str(folder / FINAL)
        if from_output or last_checkpoint(folder):
            raise UserError(f"{folder} has no {FINAL}: finish the run with --resume, or give --weights FILE")
    if not cfg.MODEL.WEIGHTS:
        raise UserError("no trained weights were named: give --weights FILE")
    return cfg.MODEL.WEIGHTS


def is_run_config(path: Path) -> bool:
    """Whether this is the config that one of our runs wrote into its folder."""
    return (
        path.name == "config.yaml"
        and path.is_file()
        and any(path.parent.glob("*.pth"))
        and b"SOFTER_IOU" in path.read_bytes()
    )
