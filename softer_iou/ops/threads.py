"""Running Numba's parallel kernels on torch's threads."""

from functools import partial

import numba
import torch

from softer_iou.ops.kernels.jit import kernel

parallel_kernel = partial(kernel, parallel=True, fastmath={"contract", "reassoc"})

# Numba prefers TBB, whose workers would fight torch's spinning OpenMP workers for the same cores.
if numba.config.THREADING_LAYER_PRIORITY[0] == "tbb":
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def match_torch_threads() -> int:
    """Give the next parallel kernel as many threads as torch uses, and return that number."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # Numba's start-up resets the OpenMP pool that they share
        torch.set_num_threads(wanted)
    return threads
