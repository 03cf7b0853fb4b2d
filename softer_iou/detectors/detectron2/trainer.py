"""The training loop. It can stop after any step and continue to the same weights."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from softer_iou.detectors.detectron2.checkpoint import Checkpoint, save_checkpoint
from softer_iou.detectors.detectron2.hardware import autocast, choose_dtype
from softer_iou.detectors.detectron2.model import Model, freeze_detector
from softer_iou.detectors.detectron2.run_folder import FINAL, checkpoint_path
from softer_iou.detectors.detectron2.solver import build_optimizer, clip_gradients, lr_factor
from softer_iou.detectors.detectron2.transforms import Input
from softer_iou.errors import UserError
from softer_iou.progress import progress_bar

logger = logging.getLogger(__name__)

_WRITE_PERIOD, _LOG_PERIOD = 20, 100


class Trainer:
    """Trains `model` by `cfg` into `cfg.OUTPUT_DIR`. `state` is the `training` part of a checkpoint."""

    def __init__(
        self,
        cfg: CfgNode,
        model: Model,
        class_names: tuple[str, ...],
        state: dict[str, Any] | None = None,
    ) -> None:
        self.cfg, self.model, self.class_names, self.folder = cfg, model, class_names, Path(cfg.OUTPUT_DIR)
        self._enter_training_mode()
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.dtype = choose_dtype(cfg, self.device, training=True)
        self.optimizer = build_optimizer(cfg, model)
        self.steps, self.stop_signal = 0, 0
        if state:
            self._restore(state)
        self.network = model
        if comm.get_world_size() > 1:
            ids = [torch.cuda.current_device()] if self.device.type == "cuda" else None
            self.network = DistributedDataParallel(model, device_ids=ids, broadcast_buffers=False)

    def train(self, batches: Iterator[list[Input]], evaluate: Callable[[], dict[str, float]]) -> None:
        """Run the rest of the schedule. On Ctrl-C or SIGTERM, save and exit."""
        solver, first, started = self.cfg.SOLVER, self.steps, time.perf_counter()
        with (
            EventStorage(first) as storage,
            self._writers() as writers,
            self._signals(),
            progress_bar() as bar,
        ):
            task = bar.add_task("training", total=solver.MAX_ITER, completed=first, note="")
            for batch in batches:
                storage.iter = self.steps
                figures, stop_signal = self.step(batch)
                storage.put_scalars(**figures)
                storage.put_scalar(
                    "lr", solver.BASE_LR * lr_factor(self.cfg, storage.iter), smoothing_hint=False
                )
                bar.update(task, advance=1, note=f"loss {storage.history('total_loss').median(20):.3f}")
                last = self.steps == solver.MAX_ITER
                if last or stop_signal or _due(self.steps, solver.CHECKPOINT_PERIOD):
                    self.save()
                if stop_signal:
                    logger.warning("Saved after %d steps; continue with --resume.", self.steps)
                    raise SystemExit(128 + stop_signal)
                if not last and _due(self.steps, self.cfg.TEST.EVAL_PERIOD):
                    storage.put_scalars(**evaluate(), smoothing_hint=False)
                    self._enter_training_mode()
                for writer in writers if last or _due(self.steps, _WRITE_PERIOD) else ():
                    writer.write()
                if last or _due(self.steps, _LOG_PERIOD):
                    pace = (time.perf_counter() - started) / (self.steps - first)
                    left = timedelta(seconds=round(pace * (solver.MAX_ITER - self.steps)))
                    medians = "  ".join(f"{k} {storage.history(k).median(_LOG_PERIOD):.3f}" for k in figures)
                    logger.info(
                        "%d/%d  %.2f s/step  %s left  %s", self.steps, solver.MAX_ITER, pace, left, medians
                    )
        if comm.is_main_process():
            save_checkpoint(self.folder / FINAL, Checkpoint(self.model.state_dict(), self.class_names))

    def step(self, batch: list[Input]) -> tuple[dict[str, float], int]:
        """One update. Returns its figures, averaged over the processes, and a signal that any of them got."""
        torch.manual_seed(
            int(np.random.SeedSequence([self.cfg.SEED, self.steps, comm.get_rank()]).generate_state(1)[0])
        )
        with autocast(self.device, self.dtype):
            losses = self.network(batch)
        total = torch.stack([loss.float() for loss in losses.values()]).sum()
        self.optimizer.zero_grad()
        total.backward()
        named = losses | {"total_loss": total, "gradient_norm": clip_gradients(self.cfg, self.parameters)}
        values = torch.stack([value.detach().float() for value in named.values()])
        stop_signal = self.stop_signal
        if comm.get_world_size() > 1:
            signals = values.new_tensor([stop_signal])
            torch.distributed.all_reduce(values)
            torch.distributed.all_reduce(signals, torch.distributed.ReduceOp.MAX)
            values, stop_signal = values / comm.get_world_size(), int(signals)
        figures = dict(zip(named, values.tolist(), strict=True))
        if broken := [name for name, value in figures.items() if not math.isfinite(value)]:
            raise UserError(
                f"training diverged at iteration {self.steps}: {', '.join(broken)} not finite. The "
                f"checkpoints in {self.folder} are kept; lower SOLVER.BASE_LR and continue with --resume"
            )
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_factor(self.cfg, self.steps)
        self.optimizer.step()
        self.steps += 1
        return figures, stop_signal

    def save(self) -> None:
        """Write a checkpoint that `--resume` can continue from."""
        if comm.is_main_process():
            state = {
                "steps": self.steps,
                "seed": self.cfg.SEED,
                "optimizer_name": type(self.optimizer).__name__,
                "optimizer": {name: self.optimizer.state[p] for name, p in self._trained().items()},
                "loss_normalizer": getattr(self.model, "loss_normalizer", None),  # RetinaNet's running mean
            }
            checkpoint = Checkpoint(self.model.state_dict(), self.class_names, state)
            save_checkpoint(checkpoint_path(self.folder, self.steps), checkpoint)

    def _restore(self, state: dict[str, Any]) -> None:
        trained = self._trained()
        if (
            state["optimizer_name"] != type(self.optimizer).__name__
            or state["optimizer"].keys() != trained.keys()
        ):
            raise UserError(
                "the run was saved with another optimizer or other trainable layers: resume with its own "
                "config.yaml, or start a new run from its checkpoint with --weights"
            )
        for name, parameter in trained.items():
            # Fused optimizers need each moment laid out in memory as its parameter is.
            self.optimizer.state[parameter] = {
                key: torch.empty_like(parameter).copy_(value) if value.ndim else value.to(self.device)
                for key, value in state["optimizer"][name].items()
            }
        self.steps = state["steps"]
        if state["loss_normalizer"] is not None:
            self.model.loss_normalizer = state["loss_normalizer"]

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def _enter_training_mode(self) -> None:
        self.model.train()
        if self.cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR:
            freeze_detector(self.model)

    @contextmanager
    def _writers(self) -> Iterator[list[Any]]:
        writers = []
        if comm.is_main_process():
            writers = [JSONWriter(str(self.folder / "metrics.json")), TensorboardXWriter(str(self.folder))]
        try:
            yield writers
        finally:
            for writer in writers:
                writer.close()

    @contextmanager
    def _signals(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            self.stop_signal = number

        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _due(steps: int, period: int) -> bool:
    return period > 0 and steps % period == 0
