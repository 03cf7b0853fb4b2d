"""The ablation itself: settle everything on the tuning images, then score it on images that had no say."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from softer_iou.ablation.collecting import run_live
from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.learning.corrector import corrector_lacks, learn_correctors
from softer_iou.ablation.learning.remover import remover_pipeline
from softer_iou.ablation.learning.seen import learned_images
from softer_iou.ablation.report.findings import Findings, Images, Row, Unavailable
from softer_iou.ablation.search.choice import Choice, Outcome
from softer_iou.ablation.search.methods import (
    CONFIGURED,
    CORRECTED,
    ENSEMBLE_METHODS,
    GIVEN,
    METHODS,
    NMS,
    TUNED,
    capped,
    lacking,
    single_detectors,
)
from softer_iou.ablation.search.selection import select
from softer_iou.ablation.search.tuning import Tuner
from softer_iou.ablation.subject import Subject
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import paired_change, resample
from softer_iou.evaluation.coco import METRICS, CocoEvaluator, mean_percent, summarize
from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.uncertainty import MIN_BOXES
from softer_iou.postprocess import Pipeline

logger = logging.getLogger(__name__)

_FEW_IMAGES = 30


@dataclass(frozen=True)
class Options:
    """What to compare and what to tune for."""

    pipelines: Sequence[str] = ()  # further rows, which also compete in the tuning
    metric: str = "AP"
    budget_ms: float | None = None
    refine: bool = True  # include the default rows with `refine`, which need a second pass of the network
    removers: Sequence[Path] = ()  # files of learned removers, each a row

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise UserError(f"There is no metric {self.metric!r}. Choose from {', '.join(METRICS)}.")
        for spec in self.pipelines:
            Pipeline(spec)

    def learned_rows(self, cap: int) -> dict[str, Pipeline]:
        return {f"Learned: {path.parent.name}": remover_pipeline(path, cap) for path in self.removers}


@dataclass(frozen=True)
class Study:
    """The findings, and what the baseline and the tuned pipeline give on the `reporting` images."""

    findings: Findings
    reporting: LabelledCandidates
    before: Outcome
    after: Outcome


def run_study(
    subject: Subject, splits: Sequence[LabelledCandidates], options: Options, output: Path
) -> Study:
    """Tune, then score every row.

    Args:
        splits: the tuning and the reporting images, or one split to cross-validate over.
        output: the folder for the correctors that are learned.
    """
    tuning, reporting = splits[0], splits[-1]
    cap = max(split.truth.cap for split in splits)
    rows, unavailable = _rows(subject, reporting, options, cap)
    contenders = [
        pipeline for pipeline in rows.values() if not learned_images(pipeline, tuning.dataset).any()
    ]
    correctors = learn_correctors(tuning, subject.learning, output) if subject.can_correct else {}
    merge = " | fuse" if subject.run.sources else ""
    rows |= {name: capped(f"correct({file!r}) | soft_nms{merge}", cap) for name, file in correctors.items()}
    if subject.can_correct and not correctors:
        unavailable.append(Unavailable(CORRECTED, "correct", corrector_lacks(subject.learning or tuning)))

    _run_live(subject, reporting, rows.values())
    _run_live(subject, tuning, [rows[name] for name in (GIVEN, CONFIGURED) if name in rows])

    logger.info("Tuning for %s on %d images", options.metric, len(tuning))
    searched = [*correctors.values()], len(splits) == 1, len(subject.run.sources)
    tuner = Tuner(tuning, options.metric, cap, options.budget_ms, *searched)
    has = [GIVEN, NMS] if subject.results else [GIVEN] if GIVEN in rows else [CONFIGURED]
    has = [*single_detectors(subject.run, cap)] or has
    baselines = {name: rows[name] for name in has if name in rows and rows[name] in contenders}
    configured = rows.get(CONFIGURED) if rows.get(CONFIGURED) in contenders else None
    chosen = select(
        tuner, tuning, baselines or {NMS: rows[NMS]}, configured, contenders, subject.run.own_threshold
    )
    before, after = (
        Outcome.of(each, reporting) for each in (chosen.baseline_to_report, chosen.tuned_to_report)
    )

    logger.info("Scoring %d pipelines on %d images", len(rows) + 1, len(reporting))
    rows = {chosen.baseline_name: rows[chosen.baseline_name]} | rows | {TUNED: chosen.tuned.pipeline}
    findings = Findings(
        metric=options.metric,
        tuning=_images(tuning),
        reporting=_images(reporting),
        folds=len(tuner.folds),
        max_detections=cap,
        network_ms=tuning.network_ms,
        budget_ms=options.budget_ms,
        sweeps=tuner.sweeps(),
        trials=tuner.trials,
        rows=list(_score(rows, after, reporting, options.metric)),
        unavailable=unavailable,
        score_threshold=chosen.tuned.score_threshold,
        threshold_rule="with the best F1" if subject.run.own_threshold is None else "as strict as your own",
        at_threshold=after.matches.at_threshold(after.thresholds),
        notes=list(_notes(subject, splits, chosen.tuned)),
    )
    return Study(findings, reporting, before, after)


def _rows(
    subject: Subject, reporting: LabelledCandidates, options: Options, cap: int
) -> tuple[dict[str, Pipeline], list[Unavailable]]:
    """The pipelines that can be scored, by name, and those that cannot. One that was asked for must run."""
    run, fields = subject.run, reporting.candidates.fields
    if detector := subject.detector([reporting.dataset]):
        fields |= detector.fields
    asked = {str(Pipeline(spec)): capped(spec, cap) for spec in options.pipelines}
    own = {name: Pipeline(spec) for name, spec in [(GIVEN, run.given), (CONFIGURED, run.configured)] if spec}
    for pipeline in (*own.values(), *asked.values()):
        pipeline.check(fields)
    methods = {
        name: capped(spec, cap) for name, spec in (ENSEMBLE_METHODS if run.sources else METHODS).items()
    }
    own = single_detectors(run, cap) or own
    rows, unavailable = {}, []
    for name, pipeline in (methods | options.learned_rows(cap) | own | asked).items():
        lacks = lacking(pipeline, fields, reporting)
        if not lacks and learned_images(pipeline, reporting.dataset).any():
            lacks = "reporting images that it has not learned on"
        if lacks:
            unavailable.append(Unavailable(name, str(pipeline), lacks))
        elif options.refine or "context" not in pipeline.needs or name not in methods:
            rows[name] = pipeline
    return rows, unavailable


def _run_live(subject: Subject, split: LabelledCandidates, pipelines: Iterable[Pipeline]) -> None:
    """Give `split` the results of those pipelines that its stored candidates cannot give."""
    unsupported = [pipeline for pipeline in pipelines if not split.supports(pipeline)]
    if unsupported and (detector := subject.detector([split.dataset])):
        split.live |= run_live(detector, split.dataset, unsupported, subject.run.white_level)


def _images(split: LabelledCandidates) -> Images:
    return Images(split.dataset.split, [image.id for image in split.dataset.images])


def _score(
    rows: dict[str, Pipeline], tuned: Outcome, split: LabelledCandidates, metric: str
) -> Iterator[Row]:
    """The table's rows; the first of `rows` is the baseline. All are scored on the same bootstrap samples."""
    evaluator, weights, baseline = CocoEvaluator(split.truth), resample(len(split)), None
    for name, pipeline in rows.items():
        final = tuned.comparable if name == TUNED else split.run(pipeline)
        draws = Matches.of(final, split.truth, metric).ap(weights)
        if np.isnan(draws[0]):
            raise UserError(f"{metric} counts no object of the reporting images. Choose another --metric.")
        baseline = draws if baseline is None else baseline
        change, interval = paired_change(baseline, draws)
        precision = evaluator.precision(final)
        yield Row(
            name=name,
            pipeline=str(pipeline),
            metrics=summarize(precision),
            ap_by_iou=[mean_percent(at_iou[..., 0]) for at_iou in precision],
            change=change,
            interval=interval,
            boxes_per_image=len(final) / len(split),
            ms_per_image=split.latency_ms(pipeline),
        )


def _notes(subject: Subject, splits: Sequence[LabelledCandidates], tuned: Choice) -> Iterator[str]:
    if not len(splits[-1].candidates):
        yield "The detector found nothing in the reporting images, so every row scores 0."
    elif subject.results and not subject.can_correct and splits[-1].looks_suppressed():
        yield (
            "These boxes look already suppressed: almost none overlaps another of its class by more than IoU "
            "0.75. Export them with the detector's own NMS turned off, or try `softer-iou fit --detections`."
        )
    if (fewest := min(map(len, splits))) < _FEW_IMAGES:
        yield f"With only {fewest} images, the intervals are wide, and only a large gain can be seen."
    if "box_std" in splits[0].candidates.fields and tuned.pipeline == tuned.uncalibrated:
        yield f"σ is not calibrated: that takes {MIN_BOXES} correct detections on the tuning images."
