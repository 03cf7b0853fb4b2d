"""Training a duplicate remover on stored candidates."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.learning.seen import marks_of
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import resample
from softer_iou.evaluation.matching import IGNORED, Matches
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.learned.remover import Remover, load_remover
from softer_iou.training.loop import train
from softer_iou.training.settings import Schedule

logger = logging.getLogger(__name__)

_ROWS_PER_STEP = 800
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1
# Longer schedules fit the noise of a few hundred images.
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 6, 200, 3000
# Matching in a slightly shuffled order gives a tight runner-up its turn as the hit, so that it can rise.
_ORDER_NOISE = 0.3


def remover_pipeline(path: Path, cap: int) -> Pipeline:
    """The pipeline that runs the remover in this file."""
    return Pipeline(f"{load_remover(path).method}(weights={str(path.resolve())!r}) | top({cap})")


def check_remover(path: Path, split: LabelledCandidates) -> str:
    """A few lines that set the remover beside NMS on images that it has not learned on."""
    pipeline, cap = remover_pipeline(path, split.truth.cap), split.truth.cap
    once = resample(len(split.dataset.images), 0)
    learned, plain = (
        Matches.of(split.run(p), split.truth).ap(once)[0] for p in (pipeline, Pipeline(f"nms | top({cap})"))
    )
    return (
        f"AP {learned:.1f}, against {plain:.1f} with NMS, on {len(split.dataset.images)} held-out images of "
        f"{split.dataset.split}. `softer-iou ablate` gives the gain's interval.\nPipeline: {pipeline}"
    )


def learn_remover(
    method: str, split: LabelledCandidates, inputs: tuple[str, ...], steps: int | None = None, seed: int = 0
) -> Remover:
    """Fit a remover to the candidates and labels of `split`."""
    candidates = split.candidates
    if not len(candidates):
        raise UserError(
            f"The detector found nothing in {split.dataset.split!r}, so there is nothing to learn from."
        )
    logger.info("Learning on %d images of %s", len(split.dataset.images), split.dataset.split)
    width = candidates.features.shape[1] if "features" in inputs and candidates.features is not None else 0
    steps = steps or min(max(_EPOCHS * len(candidates) // _ROWS_PER_STEP, _FEWEST_STEPS), _MOST_STEPS)
    torch.manual_seed(seed)
    remover = Remover(method, inputs, width, marks_of(split.dataset))

    def losses(batch: Detections) -> dict[str, Tensor]:
        scene = remover.scene(batch)
        logits = remover(scene)
        hits, counted = label(batch[scene.rows].replace(scores=_order(logits.detach())), split.truth)
        loss = F.binary_cross_entropy_with_logits(logits, hits, counted, reduction="sum")
        return {"loss": loss / _ROWS_PER_STEP}

    schedule = Schedule(steps, _LEARNING_RATE, _WEIGHT_DECAY, decay_from=0.0, clip_norm=1.0, seed=seed)
    train(remover, losses, lambda _start: _batches(candidates, np.random.default_rng(seed)), schedule)
    return remover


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
