import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops.oracles import scene

from softer_iou import ops
from softer_iou.detectors.views import Views
from softer_iou.ops.geometry import paired_iou


def slow_wbf(boxes, scores, sources, classes, weights, threshold):
    """The paper's steps, one box at a time."""
    votes, clusters = scores.double() * torch.tensor(weights)[sources], []

    def mean(rows):
        return (votes[rows, None] * boxes[rows]).sum(0) / votes[rows].sum()

    for row in votes.argsort(descending=True, stable=True).tolist():
        if weights[sources[row]]:
            ious = [
                float(paired_iou(mean(c), boxes[row]) * (classes[c[0]] == classes[row])) for c in clusters
            ]
            if max(ious, default=0) > threshold:
                clusters[np.argmax(ious)].append(row)
            else:
                clusters.append([row])
    count = sum(map(bool, weights))
    return {
        c[0]: [*mean(c).tolist(), min(1, votes[c].mean().item() * min(len(c), count) / sum(weights))]
        for c in clusters
    }


@given(st.integers(0, 10**6), st.integers(0, 40), st.sampled_from([(1, 1, 1), (4, 1, 0.5), (1, 0, 2)]))
def test_wbf_is_the_papers(seed, count, weights):
    torch.manual_seed(seed)
    boxes = torch.tensor([0.0, 0, 40, 40]) + 30 * torch.randint(3, (count, 1)) + 4 * torch.randn(count, 4)
    scores, sources, classes = torch.rand(count), torch.randint(3, (count,)), torch.randint(2, (count,))
    fused = ops.weighted_box_fusion(boxes, scores, sources, 0.55, classes, source_weights=weights)
    expected = slow_wbf(boxes, scores, sources, classes, weights, 0.55)
    assert sorted(fused.rows.tolist()) == sorted(expected)
    assert fused.scores.tolist() == sorted(fused.scores.tolist(), reverse=True)
    for row, box, score in zip(fused.rows.tolist(), fused.boxes.tolist(), fused.scores.tolist(), strict=True):
        assert [*box, score] == pytest.approx(expected[row], abs=1e-4)


def test_a_source_without_boxes_changes_nothing():
    boxes, scores, classes = scene(60)
    sources = torch.arange(60) % 2
    torch.testing.assert_close(
        *(ops.weighted_box_fusion(boxes, scores, each, 0.5, classes)[:3] for each in (sources, 2 * sources))
    )


def seen_in(windows, objects, scores):
    """What a perfect detector gives in each window, in the image's pixels."""
    cut = (
        objects[None]
        .maximum(windows[:, None, :2].repeat(1, 1, 2))
        .minimum(windows[:, None, 2:].repeat(1, 1, 2))
    )
    tiles, rows = (cut[..., 2:] - cut[..., :2] > 0).all(2).nonzero().unbind(1)
    return cut[tiles, rows], scores[rows], tiles


OVERLAPPING = torch.tensor(Views(100).windows(400, 310)[:-1]).float()
TOUCHING = torch.tensor([[x, y, x + 100, y + 100] for y in (200, 0, 100) for x in (100, 300, 0, 200)]).float()


@pytest.mark.parametrize("windows", [OVERLAPPING, TOUCHING], ids=["overlapping", "touching"])
@given(st.integers(0, 10**6))
def test_one_object_of_any_size_comes_back_whole(windows, seed):
    torch.manual_seed(seed)
    objects = (torch.rand(2, 2) * torch.tensor([380, 280])).sort(0).values.view(1, 4) + torch.tensor(
        [0, 0, 15, 15]
    )
    merged = ops.merge_tiles(*seen_in(windows, objects, torch.tensor([0.8])), windows)
    torch.testing.assert_close(merged.boxes[:1], objects)
    assert merged.scores[0] == pytest.approx(0.8) and (merged.scores[1:] < 0.1).all()


@pytest.mark.parametrize("windows", [OVERLAPPING, TOUCHING], ids=["overlapping", "touching"])
def test_nested_and_touching_objects_stay_apart(windows):
    objects = torch.tensor([[40.0, 20, 180, 60], [85, 30, 115, 45], [40, 60, 180, 90], [180, 20, 260, 60]])
    merged = ops.merge_tiles(*seen_in(windows, objects, torch.tensor([0.9, 0.8, 0.7, 0.6])), windows)
    torch.testing.assert_close(merged.boxes[merged.scores > 0.1], objects)


def test_a_surer_fragment_neither_removes_nor_moves_its_whole():
    boxes, windows = (
        torch.tensor([[80.0, 10, 100, 42], [80, 12, 120, 40]]),
        torch.tensor([[0.0, 0, 100, 100], [70, 0, 170, 100]]),
    )
    merged = ops.merge_tiles(boxes, torch.tensor([0.99, 0.6]), torch.tensor([0, 1]), windows)
    assert merged.boxes.tolist() == boxes[1:].tolist() and merged.scores.tolist() == pytest.approx([0.6])


@pytest.mark.parametrize(
    ("scores", "sources", "weights", "message"),
    [([2.0], [0], None, "from 0 to 1"), ([0.5], [2], (1, 1), "source 2"), ([0.5], [0], (0, 0), "not all 0")],
)
def test_bad_input_is_refused(scores, sources, weights, message):
    with pytest.raises(ValueError, match=message):
        ops.weighted_box_fusion(
            torch.tensor([[0.0, 0, 1, 1]]),
            torch.tensor(scores),
            torch.tensor(sources),
            source_weights=weights,
        )
