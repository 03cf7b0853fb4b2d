"""Detections move whole, and nothing that is left behind pulls them back."""

import io
import pickle

import pytest
import torch
from ops.oracles import scene

from softer_iou import Detections, Pipeline, UserError, register_stage
from softer_iou.postprocess import STAGES

ONE = Detections(
    [[10, 20, 30, 60]],
    [0.9],
    [0],
    box_std=[[1, 2, 3, 4]],
    next_boxes=[[11, 22, 33, 64]],
    next_std=[[5, 6, 7, 8]],
    next_iou=[0.7],
    image_wh=[[100, 80]],
)
PAIR = Detections([(0, 0, 100, 100), (0, 0, 100, 80)], [0.9, 0.8], [0, 0], [[4] * 4, [2] * 4])


def geometry(d):
    return [
        getattr(d, name)[0].tolist() for name in ("boxes", "box_std", "next_boxes", "next_std", "image_wh")
    ]


def test_each_field_moves_by_its_kind():
    assert geometry(ONE.shift(5, -10)) == [
        [15, 10, 35, 50],
        [1, 2, 3, 4],
        [16, 12, 38, 54],
        [5, 6, 7, 8],
        [100, 80],
    ]
    assert geometry(ONE.scale(2, 0.5)) == [
        [20, 10, 60, 30],
        [2, 1, 6, 2],
        [22, 11, 66, 32],
        [10, 3, 14, 4],
        [200, 40],
    ]
    assert geometry(ONE.flip(100)) == [
        [70, 20, 90, 60],
        [3, 2, 1, 4],
        [67, 22, 89, 64],
        [7, 6, 5, 8],
        [100, 80],
    ]
    assert {column.dtype for column in ONE.shift(5, 0.1).scale(0.3).columns().values()} == {
        torch.float32,
        torch.int64,
    }


def test_a_value_for_each_row():
    factors = torch.tensor([[1.0, 2], [3, 4]])
    expected = [[0, 0, 100, 200], [0, 0, 300, 320]]
    assert PAIR.scale(factors).boxes.tolist() == PAIR.scale(*factors.T).boxes.tolist() == expected
    assert PAIR.flip(torch.tensor([100, 150])).boxes[:, 0].tolist() == [0, 50]
    with pytest.raises(UserError, match="each of the 2 boxes"):
        PAIR.shift(torch.zeros(3, 2))


@pytest.mark.parametrize("move", [lambda d: d.shift(500, 7), lambda d: d.scale(2, 3), lambda d: d.flip(900)])
def test_voters_move_along(move):
    boxes, scores, classes = scene(300)[:3]
    kept, vote = Pipeline("nms")(Detections(boxes, scores, classes, 1 + boxes % 3)), Pipeline("variance_vote")
    torch.testing.assert_close(vote(move(kept)).boxes, move(vote(kept)).boxes, atol=0.01, rtol=0)


def test_a_shift_onto_a_map_keeps_the_digits():
    assert ONE.scale(0.25).shift(500_000, 5_400_000.125).boxes[0, 1].item() == 5_400_005.125


def test_scaling_exports_for_any_number_of_rows():
    runtime = pytest.importorskip("onnxruntime")

    class Scale(torch.nn.Module):
        def forward(self, boxes, factor):
            return Detections(boxes, boxes[:, 0], boxes[:, 0].long()).scale(factor).shift(1, 2).boxes

    file, axes = io.BytesIO(), {"boxes": {0: "n"}, "factor": {0: "m"}}
    example = (PAIR.boxes, torch.ones(2, 2))
    torch.onnx.export(Scale(), example, file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    inputs = {"boxes": torch.ones(3, 4).numpy(), "factor": torch.tensor([[2.0, 3]]).numpy()}
    assert runtime.InferenceSession(file.getvalue()).run(None, inputs)[0].tolist() == [[3, 5, 3, 5]] * 3


def test_replaced_boxes_cannot_jump_back():
    with pytest.raises(UserError, match="use shift, scale or flip"):
        Pipeline("regress")(ONE.replace(boxes=ONE.boxes + 500))
    both = ONE.replace(boxes=ONE.boxes + 500, next_boxes=ONE.next_boxes + 500)
    assert torch.equal(Pipeline("regress")(both).boxes, ONE.next_boxes + 500)
    kept = Pipeline("nms")(PAIR)
    assert torch.equal(Pipeline("variance_vote")(kept.replace(boxes=kept.boxes + 5)).boxes, kept.boxes + 5)
    assert kept.replace(classes=[1]).voters is kept.replace(images=[1]).voters is None


def test_a_stage_that_moves_boxes_keeps_the_second_regression_and_the_voters(monkeypatch):
    monkeypatch.setitem(STAGES, "nudge", None)
    del STAGES["nudge"]
    register_stage("nudge")(lambda d: d.replace(boxes=d.boxes + 0.01)[d.scores > 0])
    assert torch.equal(Pipeline("nudge | regress")(ONE).boxes, ONE.next_boxes)
    assert Pipeline("nms | nudge | variance_vote")(PAIR).boxes[0, 3].item() == pytest.approx(92.98, abs=0.05)


def test_a_stage_that_shifts_takes_the_voters_along(monkeypatch):
    monkeypatch.setitem(STAGES, "lower", None)
    del STAGES["lower"]
    register_stage("lower")(lambda d: d.shift(0, 10))
    assert Pipeline("nms | lower | variance_vote")(PAIR).boxes[0, 3].item() == pytest.approx(102.98, abs=0.01)


def test_by_image_and_back():
    d = Detections(torch.arange(16).reshape(4, 4), [1, 2, 3, 4], [0] * 4, images=[2, 0, 2, 0])
    parts = d.by_image(4)
    assert [part.scores.tolist() for part in parts] == [[2, 4], [], [1, 3], []] and not parts[2].images.any()
    torch.testing.assert_close(Detections.join_images(parts).columns(), d[[1, 3, 0, 2]].columns())
    assert d[:0].by_image(0) == []
    with pytest.raises(UserError, match="outside 0 to 1"):
        d.by_image(2)


def test_a_slice_is_a_view_that_pickles_alone():
    d = Detections(*scene(10_000)[:3])
    assert d[:2].boxes.data_ptr() == d.boxes.data_ptr() and len(pickle.dumps(d[:2])) < 4000
