"""Two CPU processes on gloo."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import torch
from running import results, same_weights, train_arguments

# Saves each rank's weights and batches' object counts.
SPY = """
import os, torch
from softer_iou.training.loop import Trainer

step, counts, RANK = Trainer.step, [], os.environ.get("RANK")

def spied(self, batch):
    counts.append(sum(len(image["instances"]) for image in batch))
    figures = step(self, batch)
    torch.save((dict(self.model.named_parameters()), counts), self.folder / f"rank{RANK}.spy")
    return figures

Trainer.step = spied
"""
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ALONE = [sys.executable, "-m", "softer_iou"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=localhost",
    "--nproc-per-node=2",
    "-m",
    "softer_iou",
]


def run(*command):
    return subprocess.run(
        list(map(str, command)), env=ONE_THREAD, capture_output=True, text=True, timeout=600
    )


def test_ranks_keep_equal_weights_when_one_has_no_foreground(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    path = next(data.rglob("*train*.json"))
    labels = json.loads(path.read_text())
    labels["annotations"] = [label for label in labels["annotations"] if label["image_id"] % 2]
    path.write_text(json.dumps(labels))
    (tmp_path / "spy.py").write_text(SPY)
    more = ["SOLVER.IMS_PER_BATCH", 2, "--num-gpus", 2, "--plugin", tmp_path / "spy.py"]
    done = run(*ALONE, *train_arguments(data, tmp_path / "run", *more, steps=8))
    assert done.returncode == 0, done.stderr
    (first, counts), (second, other_counts) = (torch.load(tmp_path / "run" / f"rank{r}.spy") for r in (0, 1))
    assert same_weights(first, second)
    assert any((a == 0) != (b == 0) for a, b in zip(counts, other_counts, strict=True))


def test_torchrun_scores_as_one_process_does(trained_run, tmp_path):
    for name, launcher in (("one", ALONE), ("two", TORCHRUN)):
        done = run(*launcher, "train", "--eval-only", "--config", trained_run, "--output", tmp_path / name)
        assert done.returncode == 0, done.stderr
    assert results(tmp_path / "one") == results(tmp_path / "two")


def test_two_processes_collect_the_candidates_of_one(trained_run, tmp_path):
    for count in (1, 2):
        done = run(
            *ALONE,
            "ablate",
            trained_run,
            "--no-refine",
            "--num-gpus",
            count,
            "--output",
            tmp_path / str(count),
        )
        assert done.returncode == 0, done.stderr
    one, two = (np.load(tmp_path / name / "candidates.npz") for name in "12")
    assert all(np.array_equal(one[key], two[key]) for key in one if not key.endswith("_ms"))
    assert (tmp_path / "1" / "best.yaml").read_text() == (tmp_path / "2" / "best.yaml").read_text()
