"""Running Numba's parallel kernels on torch's threads, safely from many threads and after a fork."""

import os
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import torch

from softer_iou.ops.kernels.jit import kernel

_FAST_MATH = {"contract", "reassoc"}

# Numba prefers TBB, whose workers would fight torch's spinning OpenMP workers for the same cores.
if numba.config.THREADING_LAYER_PRIORITY[0] == "tbb":
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# Numba's workqueue layer, the only one on some machines, aborts if two threads enter it at once.
_thread_pool_lock = threading.Lock()
_is_forked = False


def _after_fork() -> None:
    """OpenMP's workers do not survive a fork, and a child that waits for them hangs: use one thread."""
    global _is_forked
    _is_forked = True
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ParallelKernel:
    """Decorator for a kernel that loops over `prange(threads)`; it supplies that last argument.

    It gets as many threads as torch uses. With one, a serial build runs, which needs no thread pool.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        twin = FunctionType(function.__code__, function.__globals__)
        twin.__qualname__ = f"{function.__qualname__}_serial"  # the name keeps their caches apart
        self._serial = kernel(twin, fastmath=_FAST_MATH)
        self._parallel = kernel(function, fastmath=_FAST_MATH, parallel=True)

    def __call__(self, *arguments: Any) -> None:
        wanted = torch.get_num_threads()
        threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        if threads == 1 or _is_forked:
            self._serial(*arguments, 1)
            return
        with _thread_pool_lock:
            numba.set_num_threads(threads)
            if torch.get_num_threads() != wanted:  # Numba's start-up resets the OpenMP pool that they share
                torch.set_num_threads(wanted)
            self._parallel(*arguments, threads)
