"""Telling loose labels from a model's own errors, given where the model puts each label's edges.

Shapes: n labels. An edge's distance from the model's, in sides of the box, follows one of two laws:

- *sound*: Student's t, whose scale is a multiple of the model's σ;
- *loose*: a normal law, wider by a tenth of the side.

The multiple, the weight of the tails and the share of loose labels are fitted to the labels at hand. So a
model that is often far from them learns that this means little, and leaves them alone.
"""

from itertools import product

import torch
from torch import Tensor
from torch.distributions import Normal, StudentT

from softer_iou.ops.geometry import sides

_LOOSENESS = 0.11  # the σ that a loose label adds to an edge, in sides of the box
_MULTIPLES, _TAILS = torch.logspace(-0.7, 0.7, 29).tolist(), (1.5, 2.0, 3.0, 5.0, 10.0, 100.0)
_SHARES = torch.tensor([0.003, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95])
_PRIOR_SOUND = 5  # the fit counts this many more sound labels, so that a handful cannot accuse themselves
_MOST_FITTED = 20_000
_SURE_SCALES = 0.7  # an edge of a loose label is moved if it is off by this many of a sound edge's scale


def judge_looseness(labels: Tensor, boxes: Tensor, box_std: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's probability (n,) of being loose, and the box (n, 4) that it should be if it is.

    Args:
        labels, boxes, box_std: (n, 4) pixels: the labels, the model's boxes for them, and the σ of those. A
            label whose σ is not finite is not doubted.
    """
    size = sides(boxes).clamp(min=1)
    errors, std = (labels - boxes) / size, box_std / size
    known = ((std > 0) & (std + errors).isfinite()).all(1)
    doubts, is_moved = torch.zeros(len(labels)), torch.zeros_like(labels, dtype=torch.bool)
    if known.any():
        errors, std, every = errors[known].float(), std[known].float(), int(known.sum()) // _MOST_FITTED + 1
        multiple, tails, share = _fit(errors[::every], std[::every])
        sound, loose = _log_likelihoods(errors, multiple * std, tails)
        doubts[known] = (loose - sound + share.logit()).sigmoid()
        # Where the model errs by more than a loose label does, its edge is no better.
        is_moved[known] = (errors.abs() > _SURE_SCALES * multiple * std) & (multiple * std < _LOOSENESS)
    return doubts, torch.where(is_moved, boxes, labels)


def _log_likelihoods(errors: Tensor, scales: Tensor, tails: float) -> tuple[Tensor, Tensor]:
    """Of each label's four errors: if it is sound, and if it is loose."""
    laws = StudentT(tails, 0.0, scales), Normal(0.0, (scales**2 + _LOOSENESS**2).sqrt())
    sound, loose = (law.log_prob(errors).sum(1) for law in laws)
    return sound, loose


def _fit(errors: Tensor, std: Tensor) -> tuple[float, float, Tensor]:
    """The likeliest multiple, tails and share on their grids."""
    fits = []
    for multiple, tails in product(_MULTIPLES, _TAILS):
        sound, loose = _log_likelihoods(errors, multiple * std, tails)
        mixed = torch.logaddexp(sound[:, None] + (1 - _SHARES).log(), loose[:, None] + _SHARES.log())
        likelihood, place = (mixed.sum(0) + _PRIOR_SOUND * (1 - _SHARES).log()).max(0)
        fits.append((float(likelihood), multiple, tails, int(place)))
    _, multiple, tails, index = max(fits)
    return multiple, tails, _SHARES[index]
