from dataclasses import replace

import numpy as np
import pytest
import torch

from softer_iou import Detections
from softer_iou.data import load_dataset
from softer_iou.evaluation.label_checks import check_labels
from softer_iou.evaluation.loose_labels import judge_looseness
from softer_iou.inference.labels import MENDED_FROM
from softer_iou.ops.geometry import paired_iou


def labels_and_model(loose_share, model_error, claimed_error):
    torch.manual_seed(0)
    true, is_loose = torch.tensor([0.0, 0, 100, 100]).expand(2000, 4), torch.rand(2000) < loose_share
    labels = true + 12 * torch.randn(2000, 4) * is_loose[:, None]
    spread = (0.4 * torch.randn(2000, 4)).exp()  # the model knows which edges are hard
    doubts, boxes = judge_looseness(
        labels, true + model_error * spread * torch.randn(2000, 4), claimed_error * spread
    )
    return true, is_loose, labels, torch.where(doubts[:, None] >= MENDED_FROM, boxes, labels)


@pytest.mark.parametrize("share", [0.2, 1.0])
def test_loose_labels_are_mended_and_sound_ones_stay(share):
    true, is_loose, labels, mended = labels_and_model(share, 2.0, 4.0)
    assert paired_iou(mended, true)[is_loose].mean() > 0.88 > 0.72 > paired_iou(labels, true)[is_loose].mean()
    assert (mended != labels).any(1)[~is_loose].sum() <= 0.02 * (~is_loose).sum()


@pytest.mark.parametrize("claimed_error", [4.0, 15.0])
def test_a_model_that_is_weaker_than_the_labels_leaves_them_alone(claimed_error):
    _, _, labels, mended = labels_and_model(0, 15.0, claimed_error)
    assert (mended != labels).any(1).float().mean() < 0.01


def as_rows(dataset):
    parts = [Detections(image.boxes, torch.ones(len(image.boxes)), image.classes) for image in dataset.images]
    rows = Detections.join_images(parts)
    return rows.replace(next_boxes=rows.boxes, next_std=torch.ones(len(rows), 4))


def test_each_kind_of_fault_is_found_and_nothing_else(scenes):
    clean = load_dataset(scenes, "train")
    found, images = as_rows(clean), list(clean.images)
    assert check_labels(clean, found, found) == []

    def with_rows(image, rows):
        return replace(
            image,
            **{
                name: getattr(image, name)[rows]
                for name in ("boxes", "classes", "crowd", "difficult", "areas")
            },
        )

    images[0] = with_rows(images[0], [])
    images[1] = with_rows(images[1], [*range(len(images[1].boxes)), 0])
    alone = next(i for i in range(2, 48) if (images[i].classes == images[i].classes[0]).sum() == 1)
    images[alone] = replace(
        images[alone], classes=np.r_[(images[alone].classes[0] + 1) % 3, images[alone].classes[1:]]
    )
    faulty = replace(clean, images=images)
    findings = check_labels(faulty, as_rows(faulty), found)
    assert {(images.index(each.record), each.kind) for each in findings} == {
        (0, "missing"),
        (1, "duplicate"),
        (alone, "wrong_class"),
    }
    by_kind = {each.kind: each for each in findings}
    assert by_kind["wrong_class"].suggested_class == clean.images[alone].classes[0]
    assert np.isclose(by_kind["missing"].suggested, clean.images[0].boxes, atol=0.01).all(1).any()
