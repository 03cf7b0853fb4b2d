"""The training loop of everything that learns. It can stop after any step and continue to the same weights.

Terms:
    losses: a function from a batch to named values. The tensors among them are summed and minimised; plain
        numbers are only logged.
    batches: a function from a step's number to the batches from that step on, at least until the last.
"""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from softer_iou.errors import UserError
from softer_iou.progress import progress_bar
from softer_iou.training import launch
from softer_iou.training.checkpoint import Checkpoint, read_checkpoint, save_checkpoint
from softer_iou.training.run_folder import FINAL, SMOOTHING_STEPS, Curves, checkpoint_path, last_checkpoint
from softer_iou.training.settings import Schedule

logger = logging.getLogger(__name__)

Losses = Mapping[str, Tensor | float]
_FIRST_LOGS, _LOG_PERIOD = (1, 10), 100


def train[Batch](
    model: nn.Module,
    losses: Callable[[Batch], Losses],
    batches: Callable[[int], Iterable[Batch]],
    schedule: Schedule,
    folder: Path | None = None,
    class_names: Sequence[str] | None = None,
    left_out_classes: Sequence[int] = (),
) -> None:
    """Train the parameters of `model` that require gradients, and leave it in evaluation mode.

    Each step seeds torch's global generator, which is as before when this returns.

    Args:
        folder: with one, training continues from its last checkpoint, shows its progress, saves on Ctrl-C
            or SIGTERM, and ends by writing `model_final.pth`. Without one it is silent and writes nothing.
        class_names, left_out_classes: stored in the checkpoints.

    Raises:
        UserError: A loss or the gradient is not finite.
    """
    trainer = Trainer(model, losses, schedule, folder, class_names, left_out_classes)
    if folder and (saved := last_checkpoint(folder)):
        checkpoint = read_checkpoint(saved)
        trainer.restore(checkpoint.training)
        model.load_state_dict(checkpoint.model)
    trainer.run(batches(trainer.steps))


class Trainer[Batch]:
    """`train` in parts, for a caller that loads the weights itself. With a folder, launched processes share
    their gradients.

    Attributes:
        steps: the number of updates made so far.
    """

    def __init__(
        self,
        model: nn.Module,
        losses: Callable[[Batch], Losses],
        schedule: Schedule,
        folder: Path | None = None,
        class_names: Sequence[str] | None = None,
        left_out_classes: Sequence[int] = (),
    ) -> None:
        self.model, self.losses, self.schedule, self.folder = model, losses, schedule, folder
        self._about = Checkpoint({}, tuple(class_names or ()) or None, {}, tuple(left_out_classes))
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.device = next(iter(self.trained.values())).device
        self.optimizer = schedule.optimizer(model)
        self._highest_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=schedule.float16)
        self.steps, self._stop_signal = 0, 0
        self._shared = folder is not None and launch.world_size() > 1
        if self._shared:
            ids = [torch.cuda.current_device()] if self.device.type == "cuda" else None
            self.losses = DistributedDataParallel(_AsModule(model, losses), ids, broadcast_buffers=False)

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from the `training` part of a checkpoint."""
        same_optimizer = state.get("optimizer_name") == type(self.optimizer).__name__
        if not same_optimizer or state["optimizer"].keys() != self.trained.keys():
            raise UserError(
                "the run was saved with another optimizer or other trainable layers: resume with its own "
                "config.yaml, or start a new run from its checkpoint with --weights"
            )
        self.steps = state["steps"]
        if self.steps > self.schedule.steps:
            raise UserError(f"the run has made {self.steps} steps of a schedule of {self.schedule.steps}")
        for name, parameter in self.trained.items():
            # Fused optimizers need each moment laid out in memory as its parameter is.
            self.optimizer.state[parameter] = {
                key: torch.empty_like(parameter).copy_(value) if value.ndim else value.to(self.device)
                for key, value in state["optimizer"][name].items()
            }
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])
        if state["loss_normalizer"] is not None:
            self.model.loss_normalizer = state["loss_normalizer"]

    def run(self, batches: Iterable[Batch], evaluate: Callable[[], Mapping[str, float]] = dict) -> None:
        """Run the rest of the schedule on `batches`. `evaluate` gives more figures for the curves."""
        self._enter_training_mode()
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad():
            if self.folder is None:
                for _, batch in zip(range(self.steps, self.schedule.steps), batches, strict=False):
                    self.step(batch)
            else:
                self._run_in_folder(self.folder, iter(batches), evaluate)
        self.model.eval()

    def step(self, batch: Batch) -> tuple[dict[str, float], int]:
        """One update. Returns its figures, averaged over the processes, and a signal that any of them got."""
        entropy = [self.schedule.seed, self.steps, launch.rank() * self._shared]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes longer than a small step
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        outputs = self.losses(batch)
        losses = {name: value.float() for name, value in outputs.items() if isinstance(value, Tensor)}
        total = torch.stack(list(losses.values())).sum()
        self.optimizer.zero_grad()
        self._scaler.scale(total).backward()
        self._scaler.unscale_(self.optimizer)
        losses |= {"total_loss": total, "gradient_norm": self.schedule.clip(list(self.trained.values()))}
        values, stop_signal = torch.stack(list(losses.values())).detach(), self._stop_signal
        if self._shared:
            signals = values.new_tensor([stop_signal])
            dist.all_reduce(values)
            dist.all_reduce(signals, dist.ReduceOp.MAX)
            values, stop_signal = values / launch.world_size(), int(signals)
        figures = dict(zip(losses, values.tolist(), strict=True))
        # In float16 a gradient overflows now and then. The scaler skips that step, and lowers its scale.
        if self.schedule.float16 and not math.isfinite(figures["gradient_norm"]):
            del figures["gradient_norm"]
        if broken := [name for name, value in figures.items() if not math.isfinite(value)]:
            raise UserError(
                f"training diverged at iteration {self.steps}: {', '.join(broken)} not finite. Lower "
                f"{self.schedule.RATE_NAME}" + " and continue with --resume" * bool(self.folder)
            )
        for group, rate in zip(self.optimizer.param_groups, self._highest_rates, strict=True):
            group["lr"] = rate * self.schedule.factor(self.steps)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.steps += 1
        noted = {name: value for name, value in outputs.items() if not isinstance(value, Tensor)}
        return figures | noted, stop_signal

    def _run_in_folder(
        self, folder: Path, batches: Iterator[Batch], evaluate: Callable[[], Mapping[str, float]]
    ) -> None:
        schedule, first, started = self.schedule, self.steps, time.perf_counter()
        folder.mkdir(parents=True, exist_ok=True)
        for cut_short in folder.glob(".*.partial") if launch.is_first() else ():
            cut_short.unlink()
        opened = closing(Curves(folder)) if launch.is_first() else nullcontext()
        with opened as curves, self._noting_signals(), progress_bar() as bar:
            task = bar.add_task("training", total=schedule.steps, completed=first, note="")
            while self.steps < schedule.steps:
                try:
                    batch = next(batches)
                except (UserError, OSError):  # such as an image that cannot be read
                    if self.steps > first:  # every process holds the same weights, so whichever fails saves
                        self._save(folder)
                        logger.warning("Saved after %d steps; continue with --resume.", self.steps)
                    raise
                figures, stop_signal = self.step(batch)
                last = self.steps == schedule.steps
                if launch.is_first() and (last or stop_signal or self._is_due(schedule.checkpoint_period)):
                    self._save(folder)
                if stop_signal:
                    logger.warning("Saved after %d steps; continue with --resume.", self.steps)
                    raise SystemExit(128 + stop_signal)
                scores: Mapping[str, float] = {}
                if not last and self._is_due(schedule.evaluation_period):
                    scores = evaluate()
                    self._enter_training_mode()
                if curves is None:
                    continue
                curves.add(figures)
                bar.update(task, advance=1, note=f"loss {curves.medians()['total_loss']:.3f}")
                if last or scores or self._is_due(SMOOTHING_STEPS):
                    rate = schedule.learning_rate * schedule.factor(self.steps - 1)
                    curves.write(self.steps - 1, {"lr": rate, **scores})
                if last or self.steps - first in _FIRST_LOGS or self._is_due(_LOG_PERIOD):
                    self._log(curves.medians(), (time.perf_counter() - started) / (self.steps - first))
        if launch.is_first():
            save_checkpoint(folder / FINAL, replace(self._about, model=self.model.state_dict()))

    def _log(self, medians: dict[str, float], pace: float) -> None:
        left = timedelta(seconds=round(pace * (self.schedule.steps - self.steps)))
        # A name with a slash belongs to a group of details, which only the curves show.
        shown = "  ".join(f"{name} {value:.3f}" for name, value in medians.items() if "/" not in name)
        logger.info("%d/%d  %.2f s/step  %s left  %s", self.steps, self.schedule.steps, pace, left, shown)

    def _save(self, folder: Path) -> None:
        state = {
            "steps": self.steps,
            "seed": self.schedule.seed,
            "optimizer_name": type(self.optimizer).__name__,
            "optimizer": {name: self.optimizer.state[p] for name, p in self.trained.items()},
            "loss_normalizer": getattr(self.model, "loss_normalizer", None),  # RetinaNet's running mean
        }
        state |= {"scaler": self._scaler.state_dict()} if self.schedule.float16 else {}
        checkpoint = replace(self._about, model=self.model.state_dict(), training=state)
        save_checkpoint(checkpoint_path(folder, self.steps), checkpoint)

    def _is_due(self, period: int) -> bool:
        return period > 0 and self.steps % period == 0

    def _enter_training_mode(self) -> None:
        """A batch norm whose weights are frozen keeps its statistics too."""
        for module in self.model.train().modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
                module.train(module.weight.requires_grad)

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            self._stop_signal = number

        on_main_thread = threading.current_thread() is threading.main_thread()  # no other gets signals
        previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class _AsModule(nn.Module):
    """A model and its losses as the one module that `DistributedDataParallel` wraps."""

    def __init__(self, model: nn.Module, losses: Callable[[Any], Losses]) -> None:
        super().__init__()
        self.model, self.losses = model, losses

    def forward(self, batch: Any) -> Losses:
        return self.losses(batch)
