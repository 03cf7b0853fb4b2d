"""Pooling beside forks and threads. Each case has a process of its own, since a failure hangs or aborts."""

import os
import subprocess
import sys

import pytest

START = """
import torch
from softer_iou import ops

torch.manual_seed(0)
torch.set_num_threads(2)
features, corners = torch.rand(1, 64, 40, 40), 20 * torch.rand(400, 2)

def pool(_):
    return ops.prroi_pool(features * 2, [torch.cat([corners, corners + 15], 1)], 7).double().sum().item()

expected = pool(0)
"""
FORKS = """
import multiprocessing

with multiprocessing.get_context("fork").Pool(2) as workers:
    results = workers.map_async(pool, range(2)).get(timeout=100)
results += torch.utils.data.DataLoader([0], num_workers=1, collate_fn=pool, multiprocessing_context="fork")
"""
THREADS = """
from concurrent.futures import ThreadPoolExecutor

results = list(ThreadPoolExecutor(2).map(pool, range(40)))
"""
END = """
assert all(abs(result / expected - 1) < 1e-6 for result in results) and torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform == "win32", reason="cannot fork")
@pytest.mark.parametrize(
    ("layer", "work"), [("default", FORKS), ("workqueue", THREADS)], ids=["fork", "threads"]
)
def test_pooling_gives_the_same_in_workers(layer, work):
    settings = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    subprocess.run(
        [sys.executable, "-c", START + work + END], env=os.environ | settings, check=True, timeout=200
    )
