import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from ops import oracles
from ops.oracles import scene, scenes
from torch import tensor

from softer_iou import ops
from softer_iou.ops.arguments import MAX_CANDIDATES
from softer_iou.ops.settings import METHODS, OVERLAPS

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect with method")

PAIR = tensor([[0.0, 0, 10, 10], [0, 0, 10, 8]]), tensor([0.9, 0.8])
limits = st.sampled_from([None, 0, 1, 20, 300])


def torchvision_nms(boxes, scores, threshold, classes):
    kept = torch.zeros(len(boxes), dtype=torch.bool)
    for label in classes.unique():
        rows = (classes == label).nonzero()[:, 0]
        kept[rows[torchvision.ops.nms(boxes[rows], scores[rows], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


@given(scenes((0, 1, 17, 100, 512, 513, 3000)), st.sampled_from([0, 0.2, 0.3, 0.5, 0.7, 1]), limits)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_is_torchvisions(dtype, inputs, threshold, limit):
    boxes, scores, classes = inputs[0].to(dtype), inputs[1].to(dtype) - 0.5, inputs[2]
    expected = torchvision_nms(boxes, scores, threshold, classes)[:limit]
    assert ops.nms(boxes, scores, threshold, classes, max_output=limit).tolist() == expected.tolist()


@pytest.mark.parametrize("layout", ["clustered", "scattered", "mixed", "grid"])
def test_nms_is_torchvisions_on_a_deep_index_with_a_far_outlier(layout):
    boxes, scores, _ = scene(6000, layout=layout)
    boxes[7] = tensor([1e30, 1e30, 2e30, 2e30])
    assert torch.equal(ops.nms(boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))


@pytest.mark.parametrize("height", range(1, 10))
def test_an_iou_at_the_threshold_goes_as_in_torchvision(height):
    boxes = tensor([[0.0, 0, 10, 10], [0, 0, 10, height]])
    assert torch.equal(ops.nms(boxes, PAIR[1], height / 10), torchvision.ops.nms(boxes, PAIR[1], height / 10))


def test_float64_keeps_its_precision():
    boxes = tensor([[0, 0, 1, 1], [0.9, 0, 1.9, 1]], dtype=torch.float64) + 1e9
    assert ops.nms(boxes, tensor([0.5, 0.5 + 1e-12], dtype=torch.float64), 0.01).tolist() == [1]


@given(scenes((1, 17, 300, 900)), st.sampled_from(OVERLAPS), limits)
def test_iou_guided_nms(inputs, overlap, limit):
    boxes, scores, classes = inputs
    guide = scores.flip(0)
    groups = oracles.greedy(oracles.overlaps(boxes, classes, overlap), guide, 0.4321)
    expected = sorted((-float(scores[rows].max()), row) for row, rows in groups.items())[:limit]
    keep, new = ops.iou_guided_nms(boxes, scores, guide, 0.4321, classes, overlap=overlap, max_output=limit)
    assert list(zip((-new).tolist(), keep.tolist(), strict=True)) == expected
    assert ops.nms(boxes, guide, 0.4321, classes, overlap=overlap).tolist() == list(groups)


@given(scenes(), st.sampled_from(METHODS), st.sampled_from(OVERLAPS), st.sampled_from([0, 0.001, 0.2]))
def test_soft_nms_always_emits_the_best_remaining_box(inputs, method, overlap, floor):
    boxes, scores, classes = inputs
    keep, emitted = ops.soft_nms(
        boxes, scores, method, 0.4, 0.3123, floor, classes, overlap=overlap, b=4, c=3
    )
    factors = oracles.decay(oracles.overlaps(boxes, classes, overlap), method, 0.4, 0.3123, b=4, c=3)
    current, left = scores.double(), torch.ones(len(boxes), dtype=torch.bool)
    for row, score in zip(keep.tolist(), emitted.tolist(), strict=True):
        assert left[row] and score >= floor - 1e-7
        assert [current[row].item(), current[left].max().item()] == pytest.approx([score] * 2, 1e-4, 1e-7)
        current, left[row] = current * factors[row], False
    assert (current[left] < floor * 1.0001).all()


@given(scenes(), st.sampled_from([0, 1, 20]))
def test_stopping_early_gives_the_top(inputs, limit):
    boxes, scores, classes = inputs
    full, early = (ops.soft_nms(boxes, scores, classes=classes, max_output=k) for k in (None, limit))
    assert torch.equal(full[0][:limit], early[0]) and torch.equal(full[1][:limit], early[1])


@given(scenes((1, 17, 300)), st.sampled_from(METHODS), st.sampled_from(OVERLAPS))
def test_matrix_nms(inputs, method, overlap):
    boxes, scores, classes = inputs
    keep, new = ops.matrix_nms(boxes, scores, method, 0.5, 0.3123, 0, classes, overlap=overlap)
    u = oracles.overlaps(boxes, classes, overlap)
    expected = oracles.matrix_nms(u, scores, method=method, iou_threshold=0.3123)
    assert sorted(keep.tolist()) == list(range(len(boxes))) and (new.diff() <= 0).all()
    torch.testing.assert_close(new, expected[keep].float(), rtol=1e-4, atol=1e-6)


def test_linear_matrix_nms_survives_identical_boxes():
    keep, scores = ops.matrix_nms(PAIR[0][[0, 0, 0, 1]], tensor([0.9, 0.8, 0.7, 0.5]), "linear")
    assert keep.tolist() == [0, 3] and scores.tolist() == pytest.approx([0.9, 0.1])


@pytest.mark.parametrize(("method", "second"), [("linear", 0.16), ("gaussian", 0.2224)])
def test_soft_nms_by_hand(method, second):
    assert ops.soft_nms(*PAIR, method=method)[1].tolist() == pytest.approx([0.9, second], abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_boxes_apart_keep_their_exact_scores_and_ties_go_to_the_lower_index(method):
    boxes = torch.randperm(500, generator=torch.Generator().manual_seed(0))[:, None] * 20 + PAIR[0][0]
    keep, scores = ops.soft_nms(boxes, torch.full((500,), 0.7), method, min_score=0.7)
    assert keep.tolist() == list(range(500)) and (scores == 0.7).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_narrow_types_are_computed_in_float32(dtype):
    boxes, scores = tensor([[0, 0, 256, 256]] * 2, dtype=dtype), tensor([1, 1], dtype=dtype)
    assert ops.nms(boxes, scores, 0.5).tolist() == [0]
    assert ops.soft_nms(boxes, scores, "linear")[0].tolist() == [0]


def test_strided_inputs_that_need_gradients_and_extreme_ids():
    rows = torch.cat([PAIR[0], PAIR[1][:, None]], dim=1).repeat(2, 1).requires_grad_()
    ids = tensor([2**63 - 1, 2**63 - 1, -(2**63), 5])
    assert ops.nms(rows[:, :4], rows[:, 4], 0.5, ids).tolist() == [0, 2, 3]
    assert ops.nms(rows[:, :4], rows[:, 4], 0.5, images=ids).tolist() == [2, 3, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.nms(PAIR[0][:, :3], PAIR[1], 0.5), "boxes must have shape"),
        (lambda: ops.nms(PAIR[0], PAIR[1][:1], 0.5), "scores must have shape"),
        (lambda: ops.nms(*PAIR, 0.5, tensor([0])), "classes must have shape"),
        (lambda: ops.nms(*PAIR, 0.5, PAIR[1]), "classes must be whole numbers"),
        (lambda: ops.nms(PAIR[0].tolist(), PAIR[1], 0.5), "torch tensors, not list"),
        (lambda: ops.nms(*PAIR, 50), "iou_threshold must be from 0 to 1"),
        (lambda: ops.nms(*PAIR, float("nan")), "iou_threshold must be"),
        (lambda: ops.nms(*PAIR, 0.5, overlap="giou"), "one of iou, diou"),
        (lambda: ops.soft_nms(*PAIR, method="cubic"), "one of linear, gaussian, gompertz"),
        (lambda: ops.soft_nms(*PAIR, sigma=0), "sigma must be above 0"),
        (lambda: ops.soft_nms(*PAIR, max_output=-1), "max_output must be"),
        (lambda: ops.iou_guided_nms(*PAIR, tensor([0.5]), 0.5), "pred_ious must have shape"),
        (lambda: ops.nms(PAIR[0][:1].expand(MAX_CANDIDATES + 1, 4), PAIR[1], 0.5), "limit is 2,000,000"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
