import pickle

import numpy as np
import pytest
import torch

from softer_iou import Detections, Pipeline, UserError

THREE = Detections(np.arange(12).reshape(3, 4), [0.9, 0.8, 0.7], [4.0, 5.0, 6.0], pred_iou=[0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("index", "classes"),
    [
        (1, [5]),
        (slice(1, None), [5, 6]),
        ([2, 0], [6, 4]),
        ([], []),
        (torch.tensor([-1, 0]), [6, 4]),
        (THREE.scores > 0.75, [4, 5]),
        (np.array([False, True, False]), [5]),
    ],
)
def test_indexing(index, classes):
    chosen = THREE[index]
    assert chosen.classes.tolist() == classes and chosen.boxes.shape == (len(classes), 4)
    assert chosen.fields == {"pred_iou"} and len(chosen.pred_iou) == len(classes)


def test_replace_keeps_the_class_score_and_the_original():
    changed = THREE.replace(scores=[0, 0, 0], pred_iou=None)
    assert torch.equal(changed.class_scores, THREE.scores) and not changed.scores.any()
    assert changed.pred_iou is None and not changed.fields and THREE.fields == {"pred_iou"}


def test_cat_and_pickle():
    assert pickle.loads(pickle.dumps(Detections.cat([THREE[2], THREE[:2]]))).classes.tolist() == [6, 4, 5]
    assert len(Detections.cat([])) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Detections([0, 0, 1, 1], [0.5], [0]), "boxes must have shape"),
        (lambda: THREE.replace(box_std=[1, 1, 1]), r"box_std must have shape \(3, 4\)"),
        (lambda: THREE.replace(scores=None), "needs scores"),
        (lambda: THREE.replace(classes=THREE.scores), "whole numbers"),
        (lambda: THREE.replace(classes=["cat", "dog", "cat"]), "classes must be numbers"),
        (lambda: THREE.replace(score=[1, 1, 1]), "no field 'score'"),
        (lambda: Detections.cat([THREE, THREE.replace(pred_iou=None)]), "fields differ"),
        (lambda: Detections.from_one_stage(torch.zeros(3, 5)), r"5 \+ K"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(UserError, match=message):
        make()


def yolov8_output():
    """(4 + K, n) for three classes: two objects of the first class, one of the last, and background."""
    rows = torch.tensor([[40.0, 30, 8, 6, 0.01, 0.01, 0.02]]).repeat(20, 1)
    rows[3, 4], rows[5, 4], rows[9] = 0.75, 0.5, torch.tensor([5, 5, 10, 8, 0.01, 0.125, 0.875])
    return rows.T


@pytest.mark.parametrize("layout", ["yolov8", "yolov8_rows"])
def test_one_stage_output_without_objectness(layout):
    output = yolov8_output() if layout == "yolov8" else yolov8_output().T
    d = Detections.from_one_stage(torch.stack([output, output]), layout=layout, multiply=True)
    assert d.scores.tolist() == [0.75, 0.5, 0.875] * 2 and d.classes.tolist() == [0, 0, 2] * 2
    assert d.boxes[2].tolist() == [0, 1, 10, 9] and d.images.tolist() == [0, 0, 0, 1, 1, 1]
    torch.testing.assert_close(
        Detections.from_one_stage(output.tolist(), layout=layout).columns(), d[:3].columns()
    )


@pytest.mark.parametrize(
    ("output", "layout", "message"),
    [
        (yolov8_output(), "yolov5", "first four rows"),
        (yolov8_output().T, "yolov5", "not an objectness"),
        (yolov8_output(), "yolov8_rows", "not from 0 to 1"),
        (yolov8_output().T, "yolov8", "not from 0 to 1"),
        (torch.full((1, 84, 8400), 0.5), "yolov5", "only 84 candidates"),
        ([[0, 0, 9, 9, 0.9, 17], [0, 0, 9, 9, 0.8, 0]], "yolov5", "class ids"),
        (yolov8_output(), "yolo", "no layout 'yolo'"),
    ],
)
def test_one_stage_output_of_another_layout_is_refused(output, layout, message):
    with pytest.raises(UserError, match=message):
        Detections.from_one_stage(output, layout=layout)


def test_one_stage_rows():
    rows = torch.tensor(
        [[5, 5, 10, 10, 0.6, 1, 0], [5, 5, 10, 8, 0.75, 0.25, 0.5], [50, 50, 4, 4, 0.01, 1, 0]]
    )
    result = Pipeline("nms(agnostic=True)")(Detections.from_one_stage(torch.stack([rows, rows]).half()))
    assert result.boxes.tolist() == [[0, 1, 10, 9]] * 2 and result.images.tolist() == [0, 1]
    assert (result.classes[0], result.scores[0], result.class_scores[0]) == (1, 0.75, 0.5)
    assert Detections.from_one_stage(rows, multiply=True).scores.tolist() == pytest.approx([0.6, 0.375])
    assert len(Detections.from_one_stage(rows, min_objectness=0.9)) == 0
