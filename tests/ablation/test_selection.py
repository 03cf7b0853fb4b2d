"""When the tuner may replace what the user has, and how a lone split is cross-validated."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ablation.fake import FakeDetector, labels_as_detections

from softer_iou import Detections, Pipeline
from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.search.choice import Choice, Outcome
from softer_iou.ablation.search.selection import select
from softer_iou.ablation.search.tuning import Tuner
from softer_iou.evaluation import evaluate

NMS = Pipeline("nms | top(100)")


def choose(split, baseline, configured=None, contenders=(), cross_validate=False):
    tuner = Tuner(split, "AP", 100, cross_validate=cross_validate)
    return select(tuner, split, {"own": baseline}, configured, contenders), tuner


@pytest.fixture(scope="module")
def noisy(splits):
    dataset = splits[0].subset(range(20))
    return LabelledCandidates(FakeDetector([dataset]).detections(dataset), dataset)


def test_a_gain_on_one_image_does_not_move_the_tuner(small_splits):
    found = labels_as_detections(small_splits[0])
    # One box is loose and has a tight twin with a lower score, which NMS removes.
    twin = found[0].replace(scores=[0.8])
    found.boxes[0, 2] -= 0.3 * (twin.boxes[0, 2] - twin.boxes[0, 0])
    candidates = Detections.cat([twin, found])
    chosen, tuner = choose(LabelledCandidates(candidates, small_splits[0]), NMS)
    assert chosen.tuned.pipeline == NMS
    assert tuner.score(Pipeline("soft_nms | top(100)")) > tuner.score(NMS)


def test_a_pipeline_stays_until_it_is_beaten_itself(noisy):
    winner = choose(noisy, NMS)[0].tuned.uncalibrated
    as_good, poor = "threshold(0)" | winner, Pipeline("nms(0.9) | top(100)")
    assert winner != NMS
    assert choose(noisy, as_good)[0].tuned.uncalibrated == as_good
    assert choose(noisy, NMS, configured=as_good)[0].tuned.uncalibrated == as_good
    assert choose(noisy, NMS, configured=poor)[0].tuned.uncalibrated == winner


@pytest.mark.parametrize("seed", range(6))
def test_the_choice_never_trails_the_users_pipeline_on_the_tuning_images(splits, seed):
    dataset = splits[0].subset(np.random.default_rng(seed).permutation(100)[: 3 + 2 * seed])
    split = LabelledCandidates(FakeDetector([dataset]).detections(dataset), dataset)
    own = Pipeline("rescore | nms | top(100)")
    chosen, tuner = choose(split, own, contenders=[NMS, Pipeline("soft_nms | top(100)")])
    assert tuner.score(chosen.tuned.uncalibrated) >= tuner.score(own)


def test_a_default_that_loses_more_at_iou_50_than_it_gains_is_not_kept(splits):
    """Its second regression makes most boxes exact, and throws every sixth off its object."""
    dataset = splits[0].subset(range(40))
    exact = labels_as_detections(dataset)
    sides = (exact.boxes[:, 2:] - exact.boxes[:, :2]).repeat(1, 2)
    thrown = (torch.arange(len(exact)) % 6 == 0)[:, None]
    given = exact.replace(
        boxes=exact.boxes + sides * torch.tensor([0, 0, 0.19, 0]),
        next_boxes=exact.boxes + 500 * thrown,
        next_std=sides,
        next_iou=exact.scores,
        scores=1 - 0.1 * thrown[:, 0],
    )
    default, own = Pipeline("regress"), Pipeline([])
    tuner = Tuner(LabelledCandidates(given, dataset), "AP", 100)
    assert tuner.score(own) < tuner.score(default) < tuner.score(own) + 16
    assert tuner.holder(own, default) == own


def test_a_users_own_threshold_keeps_its_strictness(noisy):
    chosen = select(Tuner(noisy, "AP", 100), noisy, {"own": NMS}, None, (), own_threshold=0.7)
    assert chosen.baseline_to_report[0].score_threshold == 0.7 != chosen.tuned.score_threshold
    kept = noisy.run(chosen.tuned.pipeline).scores >= chosen.tuned.score_threshold
    assert kept.sum() == (noisy.run(NMS).scores >= 0.7).sum() > 0


def test_each_fold_gets_a_choice_that_its_labels_cannot_change(noisy):
    chosen = choose(noisy, NMS, cross_validate=True)[0]
    images = [*noisy.dataset.images]
    relabelled = noisy.dataset.subset(range(20))
    for index in np.flatnonzero(noisy.folds == 0):
        relabelled.images[index] = replace(images[index], boxes=images[index].boxes + 2)
    other = choose(LabelledCandidates(noisy.candidates, relabelled), NMS, cross_validate=True)[0]
    assert len(chosen.tuned_to_report) == 5 and chosen.tuned.uncalibrated != NMS
    assert other.tuned_to_report[0] == chosen.tuned_to_report[0]
    assert other.tuned_to_report[1] != chosen.tuned_to_report[1]


def test_folds_whose_pipelines_score_on_other_scales_are_pooled_fairly(noisy):
    """This rescoring keeps the order, so the pooled AP must be that of either pipeline."""
    halved = noisy.candidates.replace(pred_iou=torch.full_like(noisy.candidates.scores, 0.5))
    split = LabelledCandidates(halved, noisy.dataset)
    pipelines = [NMS, "rescore(4)" | NMS, NMS, NMS, "rescore(2)" | NMS]
    outcome = Outcome.of([Choice.fit(pipeline, split) for pipeline in pipelines], split)
    expected = evaluate(split.run(NMS), split.dataset)["AP"]
    assert evaluate(outcome.comparable, split.dataset)["AP"] == pytest.approx(expected)
    assert evaluate(outcome.final, split.dataset)["AP"] != pytest.approx(expected)
