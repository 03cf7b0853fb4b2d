"""Training a duplicate remover on stored candidates."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ablation.bench import Bench
from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.evaluation.matching import IGNORED, Matches
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections
from softer_iou.postprocess.learned.remover import Remover
from softer_iou.postprocess.learned.scene import Scene

logger = logging.getLogger(__name__)

STEPS = 1200
_ROWS_PER_STEP = 800
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1
_ORDER_NOISE = 0.0


def image_keys(dataset: Dataset) -> list[str]:
    """What a remover's file records of each image that it learned on."""
    return [f"{dataset.split}/{image.id}" for image in dataset.images]


def learn(method: str, bench: Bench, inputs: tuple[str, ...], steps: int = STEPS, seed: int = 0) -> Remover:
    """Fit a remover to the candidates and labels of `bench`."""
    candidates = bench.candidates
    if not len(candidates):
        raise UserError(f"The detector found nothing in {bench.dataset.split!r}, so there is nothing to learn from.")
    width = candidates.features.shape[1] if "features" in inputs and candidates.features is not None else 0
    torch.manual_seed(seed)
    remover = Remover(method, inputs, width, tuple(image_keys(bench.dataset)))
    optimizer = torch.optim.AdamW(remover.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    total = 0.0
    for step, batch in zip(range(steps), _batches(candidates, np.random.default_rng(seed)), strict=False):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 50, 1 - step / steps)
        scene = Scene(batch, inputs)
        logits = remover(scene)
        hits, counted = label(scene.detections.replace(scores=_order(logits.detach())), bench.truth)
        loss = F.binary_cross_entropy_with_logits(logits, hits, counted, reduction="sum") / _ROWS_PER_STEP
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(remover.parameters(), 1.0)
        optimizer.step()
        total += loss.item()
        if (step + 1) % 200 == 0:
            logger.info("%d/%d  loss %.4f", step + 1, steps, total / 200)
            total = 0.0
    return remover.eval()


def _order(logits: Tensor) -> Tensor:
    return logits.sigmoid().mean(1) * (_ORDER_NOISE * torch.randn(len(logits))).exp()


def label(detections: Detections, truth: Truth) -> tuple[Tensor, Tensor]:
    """Match as COCO's evaluation would, in the order of the scores: one hit per object and IoU threshold.

    Returns (n, thresholds) ones and zeros: whether each box is a hit, and whether it counts at all.
    """
    matches = Matches.of(detections, truth)
    objects = torch.from_numpy(matches.objects.T[matches.ranked.rows.argsort()])
    return (objects >= 0).float(), (objects != IGNORED).float()


def _batches(candidates: Detections, rng: np.random.Generator) -> Iterator[Detections]:
    """Endless batches of whole images, each with about the same number of candidates and no image twice."""
    per_image = torch.arange(len(candidates)).split(candidates.images.unique_consecutive(return_counts=True)[1].tolist())
    while True:
        rows: list[Tensor] = []
        for place, image in enumerate(rng.permutation(len(per_image)), 1):
            rows.append(per_image[image])
            if sum(map(len, rows)) >= _ROWS_PER_STEP or place == len(per_image):
                yield candidates[torch.cat(rows)]
                rows = []
