"""Training a corrector on stored candidates, at a capacity that cross-validation chooses."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.learning.seen import marks_of
from softer_iou.ablation.search.methods import CORRECTED, CORRECTED_AFTER_BRANCH
from softer_iou.files import atomic_write
from softer_iou.nn.corrector import INPUTS, Correction, Evidence, correction_losses, gather_evidence
from softer_iou.ops.geometry import is_proper
from softer_iou.postprocess.learned.correction import LearnedCorrector
from softer_iou.postprocess.learned.weights_file import to_bytes
from softer_iou.training.loop import train
from softer_iou.training.settings import Schedule

logger = logging.getLogger(__name__)

MIN_OBJECTS = 50  # that the detector found; fewer show no habit

# (width, steps), from the smallest up. The next is tried for as long as the held-out loss falls.
_CAPACITIES = ((16, 40), (32, 120), (32, 360), (48, 1000))
_BOXES_PER_STEP = 256  # for each member
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 1.0
_NEAR_IOU = 0.4  # a box that overlaps an object by more is taught to fit it
_MOST_CANDIDATES = 300_000  # more images than give this many add time and no accuracy


class _Examples(NamedTuple):
    """The boxes to learn from, a row each."""

    evidence: Evidence
    gt_boxes: Tensor
    is_near: Tensor
    importance: Tensor  # how often it is drawn: confident boxes decide AP
    folds: Tensor


def learn_correctors(
    tuning: LabelledCandidates, learning: LabelledCandidates | None, folder: Path
) -> dict[str, str]:
    """The files of the correctors that these images allow, by the name of their row.

    One learns on `learning`, if that is enough. Another is cross-fitted on `tuning`, if it is not, or if
    an IoU branch has added fields, which would be too good on the images that it learned on.
    """
    files: dict[str, str] = {}
    has_branch = "pred_iou" in tuning.candidates.fields - (learning.candidates.fields if learning else set())
    for split in filter(None, (learning, tuning)):
        if files and not has_branch:
            break
        inputs = tuple(name for name in INPUTS if name in split.candidates.fields)
        if path := learn_corrector(split, inputs, folder):
            files[CORRECTED_AFTER_BRANCH if split is tuning and has_branch else CORRECTED] = str(path)
            tuning.cross_fitted |= {str(path)} if split is tuning else set()
    return files


def corrector_lacks(split: LabelledCandidates) -> str:
    """Why no corrector could be learned on `split`, as what it would need."""
    if not _has_unit_scores(split):
        return "scores from 0 to 1 (divide percentages by 100, and apply a sigmoid to logits)"
    return f"{MIN_OBJECTS} found objects to learn from"


def _has_unit_scores(split: LabelledCandidates) -> bool:
    return split.has_probabilities and not bool((split.candidates.scores > 1).any())


def learn_corrector(split: LabelledCandidates, inputs: tuple[str, ...], folder: Path) -> Path | None:
    """Learn on `split`, and return the corrector's file, which is named after its content.

    Member k does not learn on fold k of `split`. Returns None where there is too little to learn from, or
    where the scores are not from 0 to 1.

    Args:
        inputs: the optional fields to read.
    """
    examples, members = _examples(split, inputs), int(split.folds.max()) + 1
    if examples is None or len(examples.folds.unique()) < 2:
        return None
    logger.info("Learning the detector's habits on %d images of %s", len(split), split.dataset.split)
    sizes = {
        "num_features": examples.evidence.features.shape[1],
        "num_moves": examples.evidence.moves.shape[2],
        "num_classes": int(split.truth.classes.max()) + 1,
        "members": members,
    }
    learned_on = marks_of(split.dataset)
    best, best_loss = None, np.inf
    for width, steps in _CAPACITIES:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            corrector = LearnedCorrector(inputs, learned_on, width=width, **sizes)
            _train(corrector, examples, steps)
        if not (loss := _held_out_loss(corrector, examples)) < best_loss:
            break
        best, best_loss = corrector, loss
    if best is None:
        return None
    content = to_bytes(best, best.settings)
    path = folder.resolve() / f"corrector-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    with atomic_write(path) as file:
        file.write(content)
    return path


def _examples(split: LabelledCandidates, inputs: tuple[str, ...]) -> _Examples | None:
    candidates, truth = split.candidates, split.truth
    if not _has_unit_scores(split):
        return None
    every = len(candidates) // _MOST_CANDIDATES + 1
    candidates = candidates[candidates.images % every == 0]
    evidence = gather_evidence(candidates.columns(), inputs)
    ranked = truth.rank(candidates.replace(boxes=evidence.start))
    objects, ious = (values[ranked.rows.argsort()] for values in truth.nearest(ranked))
    in_crowd = torch.from_numpy((ious > _NEAR_IOU) & truth.crowd[objects])
    if len(np.unique(objects[ious > _NEAR_IOU])) < MIN_OBJECTS:
        return None
    finite = evidence.moves.isfinite().flatten(1).all(1) & evidence.prior.isfinite()
    rows = (is_proper(evidence.start) & finite & ~in_crowd).nonzero()[:, 0]
    return _Examples(
        evidence.select(rows),
        torch.from_numpy(truth.boxes[objects]).float()[rows],
        torch.from_numpy(ious > _NEAR_IOU).float()[rows],
        evidence.prior[rows].sqrt(),
        torch.from_numpy(split.folds)[candidates.images[rows]],
    )


def _train(corrector: LearnedCorrector, examples: _Examples, steps: int) -> None:
    allowed = examples.folds != torch.arange(len(corrector.first))[:, None]
    draws = torch.multinomial(allowed * examples.importance, steps * _BOXES_PER_STEP, replacement=True)
    corrector.mean_features.copy_(examples.evidence.features[draws[:, :_BOXES_PER_STEP]].mean((0, 1)))

    def batches(start: int) -> Iterator[Tensor]:
        return iter(draws.split(_BOXES_PER_STEP, 1)[start:])

    def losses(rows: Tensor) -> dict[str, Tensor]:
        correction = corrector(examples.evidence.select(rows))
        confidence = correction.score_logit.detach().sigmoid()
        each = correction_losses(correction, examples.gt_boxes[rows], examples.is_near[rows], confidence)
        return {"loss": each.mean()}

    schedule = Schedule(steps, _LEARNING_RATE, _WEIGHT_DECAY, steps // 10, decay_from=0.1)
    train(corrector, losses, batches, schedule)


@torch.no_grad()
def _held_out_loss(corrector: LearnedCorrector, examples: _Examples) -> float:
    """The loss of each box under the member that has not seen its image, summed by importance."""
    total = 0.0
    for rows in torch.arange(len(examples.folds)).split(20_000):
        outputs = corrector(examples.evidence.select(rows))
        unseen = Correction(*(each[examples.folds[rows], torch.arange(len(rows))] for each in outputs))
        confidence = examples.evidence.prior[rows]  # the same for every capacity
        losses = correction_losses(unseen, examples.gt_boxes[rows], examples.is_near[rows], confidence)
        total += float(losses @ examples.importance[rows])
    return total
