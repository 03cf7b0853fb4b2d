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


def test_one_stage_rows():
    rows = torch.tensor(
        [[5, 5, 10, 10, 0.6, 1, 0], [5, 5, 10, 8, 0.75, 0.25, 0.5], [50, 50, 4, 4, 0.01, 1, 0]]
    )
    result = Pipeline("nms(agnostic=True)")(Detections.from_one_stage(torch.stack([rows, rows]).half()))
    assert result.boxes.tolist() == [[0, 1, 10, 9]] * 2 and result.images.tolist() == [0, 1]
    assert (result.classes[0], result.scores[0], result.class_scores[0]) == (1, 0.75, 0.5)
    assert Detections.from_one_stage(rows, multiply=True).scores.tolist() == pytest.approx([0.6, 0.375])
    assert len(Detections.from_one_stage(rows, min_objectness=0.9)) == 0
