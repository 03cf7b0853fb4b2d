"""Training a duplicate remover on stored candidates."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ablation.bench import Bench
from softer_iou.ablation.splits import divide
from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import resample
from softer_iou.evaluation.matching import IGNORED, Matches
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.learned.remover import NETWORKS, Remover, load_remover

logger = logging.getLogger(__name__)

_ROWS_PER_STEP = 800
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1
# Longer schedules fit the noise of a few hundred images.
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 6, 200, 3000
# Matching in a slightly shuffled order gives a tight runner-up its turn as the hit, so that it can rise.
_ORDER_NOISE = 0.3


def image_keys(dataset: Dataset) -> list[str]:
    """What a remover's file records of each image that it learned on."""
    return [f"{image.path.parent.name}/{image.path.name}" for image in dataset.images]


def learning_images(datasets: list[Dataset], pool: Dataset | None, most: int) -> list[Dataset]:
    """The images to learn on and those to check on; `datasets` are as for an ablation.

    Every fourth tuning image is for checking. Learning takes at most `most` evenly spaced others, from `pool`
    or else from the tuning images. The images that an ablation reports on are in neither.
    """
    tuning, reporting = divide(datasets)
    checking = tuning.subset(range(0, len(tuning.images), 4))
    barred = {image.path for image in (*checking.images, *reporting.images)}
    pool = pool or tuning
    free = [index for index, image in enumerate(pool.images) if image.path not in barred]
    if not free:
        raise UserError(
            f"No image of {pool.split!r} is left to learn on: all are kept to check or report on."
        )
    count = min(most, len(free))
    return [pool.subset(free[i * len(free) // count] for i in range(count)), checking]


def remover_pipeline(path: Path, cap: int) -> Pipeline:
    """The pipeline that runs the remover in this file."""
    return Pipeline(f"{load_remover(path).method}(weights={str(path.resolve())!r}) | top({cap})")


def has_learned_on(pipeline: Pipeline, dataset: Dataset) -> bool:
    """Whether a remover in `pipeline` has seen images of `dataset`, which would flatter it."""
    files = [step.setting("weights") for step in pipeline.steps if step.stage.name in NETWORKS]
    return any(not set(load_remover(file).learned_on).isdisjoint(image_keys(dataset)) for file in files)


def check_remover(path: Path, bench: Bench) -> str:
    """A few lines that set the remover beside NMS on images that it has not learned on."""
    pipeline, cap = remover_pipeline(path, bench.truth.cap), bench.truth.cap
    once = resample(len(bench.dataset.images), 0)
    ours, plain = (
        Matches.of(bench.run(p), bench.truth).ap(once)[0] for p in (pipeline, Pipeline(f"nms | top({cap})"))
    )
    return (
        f"AP {ours:.1f}, against {plain:.1f} with NMS, on {len(bench.dataset.images)} held-out images of "
        f"{bench.dataset.split}. `softer-iou ablate` gives the gain's interval.\nPipeline: {pipeline}"
    )


def learn(
    method: str, bench: Bench, inputs: tuple[str, ...], steps: int | None = None, seed: int = 0
) -> Remover:
    """Fit a remover to the candidates and labels of `bench`."""
    candidates = bench.candidates
    if not len(candidates):
        raise UserError(
            f"The detector found nothing in {bench.dataset.split!r}, so there is nothing to learn from."
        )
    logger.info("Learning on %d images of %s", len(bench.dataset.images), bench.dataset.split)
    width = candidates.features.shape[1] if "features" in inputs and candidates.features is not None else 0
    steps = steps or min(max(_EPOCHS * len(candidates) // _ROWS_PER_STEP, _FEWEST_STEPS), _MOST_STEPS)
    torch.manual_seed(seed)
    remover = Remover(method, inputs, width, tuple(image_keys(bench.dataset)))
    optimizer = torch.optim.AdamW(
        remover.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    total = 0.0
    for step, batch in zip(range(steps), _batches(candidates, np.random.default_rng(seed)), strict=False):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 50, 1 - step / steps)
        scene = remover.scene(batch)
        logits = remover(scene)
        hits, counted = label(batch[scene.rows].replace(scores=_order(logits.detach())), bench.truth)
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
    per_image = torch.arange(len(candidates)).split(
        candidates.images.unique_consecutive(return_counts=True)[1].tolist()
    )
    while True:
        rows: list[Tensor] = []
        for place, image in enumerate(rng.permutation(len(per_image)), 1):
            rows.append(per_image[image])
            if sum(map(len, rows)) >= _ROWS_PER_STEP or place == len(per_image):
                yield candidates[torch.cat(rows)]
                rows = []
