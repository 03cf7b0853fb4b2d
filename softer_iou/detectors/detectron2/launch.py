"""Running a job on several processes, through `--num-gpus` or under `torchrun`, on NCCL or gloo."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.distributed.launcher import LaunchConfig, elastic_launch

from softer_iou.detectors.detectron2.hardware import choose_device
from softer_iou.errors import UserError

T = TypeVar("T")


def spawn(main: Callable[..., None], arguments: tuple[Any, ...], cfg: CfgNode, processes: int) -> int:
    """Run `main(*arguments)` on this machine as `torchrun` would, and return the exit status."""
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if choose_device(cfg).type == "cuda" and processes > torch.cuda.device_count():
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


def run_in_group(cfg: CfgNode, job: Callable[[], T]) -> T | None:
    """Run `job` as one of the launched processes, or alone. Only the first process gets its result."""
    if not is_launched():
        return job()
    on_gpu = choose_device(cfg).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    per_machine = int(os.environ["LOCAL_WORLD_SIZE"])
    if hasattr(comm, "create_local_process_group"):  # Detectron2's main branch
        comm.create_local_process_group(per_machine)
    else:
        comm._LOCAL_PROCESS_GROUP = dist.new_subgroups(per_machine)[0]
    if not comm.is_main_process():
        logging.getLogger("softer_iou").setLevel(logging.ERROR)
    try:
        result = job()
        comm.synchronize()
        return result if comm.is_main_process() else None
    finally:
        dist.destroy_process_group()
