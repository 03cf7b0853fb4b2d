"""Running a job on several processes, through `--num-gpus` or under `torchrun`, on NCCL or gloo."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from softer_iou.errors import UserError
from softer_iou.training.hardware import choose_device

# The others wait while the first process scores or saves, which can outlast NCCL's default of 10 minutes.
# A process that dies still ends the job at once.
_PATIENCE = timedelta(days=1)


def spawn(main: Callable[..., None], arguments: tuple[Any, ...], device: str, processes: int) -> int:
    """Run `main(*arguments)` on this machine as `torchrun` would, and return the exit status.

    `device` is the name that `choose_device` takes.
    """
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    if choose_device(device).type == "cuda" and processes > torch.cuda.device_count():
        raise UserError(f"--num-gpus is {processes}, and torch finds {torch.cuda.device_count()}")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    config = LaunchConfig(
        1, 1, processes, run_id="softer-iou", rdzv_backend="c10d", rdzv_endpoint="localhost:0",
        local_addr="localhost", max_restarts=0,
    )  # fmt: skip
    try:
        elastic_launch(config, main)(*arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failure:
        return failure.get_first_failure()[1].exitcode
    return 0


def is_launched() -> bool:
    """Whether `torchrun` or `spawn` started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_in_group[T](device: str, job: Callable[[], T]) -> T | None:
    """Run `job` as one of the launched processes, or alone. Only the first process gets its result."""
    if not is_launched():
        return job()
    on_gpu = choose_device(device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
    if not is_first():
        logging.getLogger("softer_iou").setLevel(logging.ERROR)
    try:
        first, result = is_first(), job()
        disband()
        return result if first else None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def disband() -> None:
    """End the group once every process has called this, so that one can work on alone for any time."""
    if world_size() > 1:
        gather(None)  # no process leaves while another may still talk to it
        dist.destroy_process_group()


def world_size() -> int:
    """How many processes share the job."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's place among them, from 0."""
    return dist.get_rank() if world_size() > 1 else 0


def is_first() -> bool:
    """Whether this is the process that writes files and logs."""
    return rank() == 0


def gather[T](value: T) -> list[T]:
    """Every process's `value`, by rank. It returns once all of them have called it."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
