import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops import oracles
from torch import tensor

from softer_iou import ops

BOXES, SCORES = tensor([[0.0, 0, 100, 100], [0, 0, 100, 80]]), tensor([0.9, 0.8])
INF, NAN = float("inf"), float("nan")


@given(
    oracles.scenes((1, 17, 300, 900)),
    st.booleans(),
    st.sampled_from([(0.02, 0, 0), (0.3, 1, 0), (0.1, 1.5, 0.2123), (None, 0, 0.7123)]),
)
def test_vote_is_the_weighted_mean(inputs, use_std, weighting):
    voters, scores, classes = inputs
    images = torch.arange(len(voters)) % 2
    std = 1 + scores.flip(0)[:, None] * tensor([1, 2, 3, 4]) if use_std else None
    same = (classes[::3, None] == classes) & (images[::3, None] == images)
    groups = {
        "classes": classes[::3],
        "voter_classes": classes,
        "images": images[::3],
        "voter_images": images,
    }
    torch.testing.assert_close(
        ops.vote(voters[::3], voters, scores, std, *weighting, **groups),
        oracles.vote(voters[::3], same, voters, scores, std, *weighting),
        rtol=1e-5,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("std", "y2"),
    [
        ((4, 2), 92.98),
        ((4, 0), 80),
        ((0, 2), 100),
        ((0, 0), 97.62),
        ((INF, 2), 80),
        ((INF, INF), 100),
        ((4, NAN), 100),
    ],
)
def test_extreme_std(std, y2):
    voted = ops.vote(BOXES[:1], BOXES, SCORES, tensor(std)[:, None].expand(2, 4))
    assert voted[0].tolist() == pytest.approx([0, 0, 100, y2], abs=0.01)


def test_a_box_without_weights_or_voters_stays():
    assert torch.equal(ops.vote(BOXES, BOXES, torch.zeros(2), score_power=1), BOXES)
    assert torch.equal(
        ops.vote(BOXES, BOXES, SCORES, classes=tensor([1, 3]), voter_classes=tensor([2, 2])), BOXES
    )
    assert torch.equal(ops.vote(BOXES.double() + 1e-9, BOXES[:0], SCORES[:0]), BOXES.double() + 1e-9)


def test_sides_never_cross():
    voters, std = tensor([[90.0, 0, 190, 90], [-90, 0, 10, 90]]), tensor([[1, 1, INF, 1], [INF, 1, 1, 1]])
    assert ops.vote(BOXES[:1], voters, SCORES, std, sigma_t=None).tolist() == [[0, 0, 100, 90]]


def test_classes_are_given_for_both_or_neither():
    with pytest.raises(ValueError, match="for both"):
        ops.vote(BOXES, BOXES, SCORES, classes=tensor([0, 0]))
