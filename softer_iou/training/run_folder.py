"""A run's folder: its checkpoints, its settings and its curves. Nothing in it is ever destroyed."""

import json
import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from softer_iou.errors import UserError
from softer_iou.files import load_yaml, write_text

logger = logging.getLogger(__name__)

FINAL = "model_final.pth"
CONFIG = "config.yaml"
SMOOTHING_STEPS = 20


def checkpoint_path(folder: Path, steps: int) -> Path:
    """Where the checkpoint after `steps` updates lies."""
    return folder / f"model_{steps:07d}.pth"


def last_checkpoint(folder: Path) -> Path | None:
    """The numbered checkpoint with the most steps."""
    return max(folder.glob(f"model_{'[0-9]' * 7}.pth"), default=None)


def resume_point(folder: Path, resume: bool) -> Path | None:
    """The checkpoint to continue from, or None to start afresh where that harms no earlier run."""
    checkpoint = last_checkpoint(folder)
    if not resume and ((folder / CONFIG).exists() or any(folder.glob("*.pth"))):
        raise UserError(
            f"{folder} already holds a run: continue it with --resume, or choose another --output"
        )
    if not checkpoint and (folder / FINAL).exists():
        raise UserError(
            f"{folder} has final weights and no checkpoint to resume from: start from them with "
            f"--weights {folder / FINAL} and another --output"
        )
    return checkpoint


def record_config(folder: Path, text: str, start: int) -> None:
    """Write the YAML `text` as `config.yaml`, for the steps from `start` on.

    If it differs from the file that is there, list the changes and keep the old one.
    """
    path = folder / CONFIG
    if path.exists():
        previous = path.read_text(encoding="utf-8")
        old, new = (dict(flatten(load_yaml(each, path))) for each in (previous, text))
        changes = [f"{key}: {old[key]} -> {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
        if changes:
            logger.warning("Settings that changed since the last start: %s", "; ".join(changes))
        if changes and not (kept := folder / f"config_until_{start:07d}.yaml").exists():
            write_text(kept, previous)
    write_text(path, text)


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting as (dotted key, value)."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class Curves:
    """Each figure's recent median, as lines of `metrics.json` and for TensorBoard where it is installed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=SMOOTHING_STEPS))
        self._board = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder))

    def add(self, figures: Mapping[str, float]) -> None:
        """Note one step's figures."""
        for name, value in figures.items():
            self._recent[name].append(value)

    def medians(self) -> dict[str, float]:
        """Each figure's median over the last `SMOOTHING_STEPS` steps."""
        return {name: median(values) for name, values in self._recent.items()}

    def write(self, step: int, unsmoothed: Mapping[str, float]) -> None:
        """Write the medians, and `unsmoothed` as it is."""
        figures = self.medians() | dict(unsmoothed)
        with (self.folder / "metrics.json").open("a", encoding="utf-8") as file:
            print(json.dumps(figures | {"iteration": step}, sort_keys=True), file=file)
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)

    def close(self) -> None:
        """Flush TensorBoard's file."""
        if self._board:
            self._board.close()
