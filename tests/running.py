"""Short ways to run the demo's tiny detector in tests."""

import json

import torch

from softer_iou.cli import main

STOCK = ["MODEL.ROI_HEADS.NAME", "StandardROIHeads", "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"]


def train_arguments(data, output, *more, steps=4, config="demo"):
    arguments = ["--config", config, "--data", data, "--output", output, "SOLVER.MAX_ITER", steps]
    return ["train", *map(str, [*arguments, "SOLVER.WARMUP_ITERS", 2, *more])]


def train(data, output, *more, **options):
    return main(train_arguments(data, output, *more, **options))


def evaluate(config, output, *more):
    return main(["train", "--eval-only", *map(str, ["--config", config, "--output", output, *more])])


def weights(run, name="model_final.pth"):
    return torch.load(run / name)["model"]


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def results(run):
    return json.loads((run / "inference" / "coco_instances_results.json").read_text())


def metrics(run):
    return json.loads((run / "inference" / "metrics.json").read_text())
