"""Settling on one pipeline, with the choices that cross-validation needs to judge it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.search.choice import Choice, Outcome
from softer_iou.ablation.search.tuning import WHOLE, Tuner
from softer_iou.evaluation.matching import Matches
from softer_iou.postprocess import Pipeline


@dataclass(frozen=True)
class Selection:
    """What the tuning images decided.

    Attributes:
        baseline_name: which of the user's own pipelines is the one to beat.
        tuned: the choice to deploy.
        baseline_to_report, tuned_to_report: the choices for `Outcome.of`. Under cross-validation there is one
            for each fold, made without it.
    """

    baseline_name: str
    tuned: Choice
    baseline_to_report: list[Choice]
    tuned_to_report: list[Choice]


def select(
    tuner: Tuner,
    split: LabelledCandidates,
    baselines: Mapping[str, Pipeline],
    configured: Pipeline | None,
    contenders: Collection[Pipeline],
    own_threshold: float | None = None,
) -> Selection:
    """Choose on `split`, which is the one that `tuner` searches.

    Args:
        baselines: what the user has, by name. The best of them is the baseline.
        configured: a default of ours, which stays for as long as it leads.
        contenders: further pipelines that may win.
        own_threshold: a score threshold that the user set for the baseline, whose strictness is then kept.
    """
    name = max(baselines, key=lambda name: tuner.score(baselines[name]))
    baseline = baselines[name]

    def search(without: int) -> Pipeline:
        return tuner.search(tuner.holder(baseline, configured, without), baseline, contenders, without)

    def fit(pipeline: Pipeline, without: int = WHOLE) -> Choice:
        choice = Choice.fit(pipeline, split, chosen := split.folds != without)
        return (
            choice if own_threshold is None else choice.as_strict_as(baseline, own_threshold, split, chosen)
        )

    winner, holder = search(WHOLE), tuner.holder(baseline, configured)
    if not tuner.folds:
        tuned = fit(winner)
        return Selection(name, tuned, [fit(baseline)], [tuned])

    def by_fold(pipelines: list[Pipeline]) -> list[Choice]:
        return [fit(pipeline, fold) for fold, pipeline in enumerate(pipelines)]

    unseen = by_fold([*map(search, tuner.folds)] if winner != holder else [holder] * len(tuner.folds))
    matches = Matches.of(Outcome.of(unseen, split).comparable, split.truth, tuner.metric)
    if matches.ap(np.ones((1, len(split)), np.uint8))[0] < tuner.score(holder) + 1e-9:
        winner, unseen = holder, by_fold([holder] * len(tuner.folds))  # the search only fits noise here
    return Selection(name, fit(winner), by_fold([baseline] * len(tuner.folds)), unseen)
