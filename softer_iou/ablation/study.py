"""The ablation itself: settle everything on the tuning images, then score it on the reporting ones."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from softer_iou.ablation.bench import Bench
from softer_iou.ablation.findings import Findings, Images, Row, Unavailable
from softer_iou.ablation.inputs import Inputs
from softer_iou.ablation.learning import has_learned_on, remover_pipeline
from softer_iou.ablation.methods import BASELINE, CONFIGURED, METHODS, TUNED, capped, describe_missing
from softer_iou.ablation.network_pass import run_live
from softer_iou.ablation.tuning import Tuner
from softer_iou.errors import UserError
from softer_iou.evaluation.bootstrap import paired_change, resample
from softer_iou.evaluation.coco import METRICS, CocoEvaluator, mean_percent, summarize
from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.uncertainty import MIN_BOXES, EdgeErrors
from softer_iou.postprocess import Detections, Pipeline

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


@dataclass(frozen=True)
class Choice:
    """A pipeline with what was fitted for it on the tuning images."""

    uncalibrated: Pipeline
    pipeline: Pipeline
    score_threshold: float

    @classmethod
    def fit(cls, pipeline: Pipeline, bench: Bench) -> "Choice":
        """Find the threshold with the best F1 and, given enough boxes with σ, calibrate those it outputs.

        The calibration is the last stage, so it changes no vote, box or score.
        """
        final = bench.run(pipeline)
        matches = Matches.of(final, bench.truth, "AP50")
        edges, calibrated = EdgeErrors.of(final, matches), pipeline
        if len(edges) >= MIN_BOXES:
            scale, power = edges.fit()
            calibrated = Pipeline(f"{pipeline} | calibrate(scale={scale:.4g}, power={power:.3g})")
        return cls(pipeline, calibrated, matches.best_threshold())


@dataclass(frozen=True)
class Study:
    """The findings, and the two pipelines that the diagnostics set side by side."""

    findings: Findings
    baseline: Choice
    tuned: Choice


def run_study(inputs: Inputs, options: Options) -> Study:
    """Tune, then score every row. Raises UserError for an unusable pipeline."""
    tuning, reporting, source = inputs.tuning, inputs.reporting, inputs.source
    cap = max(tuning.truth.cap, reporting.truth.cap)
    available = source.available if source else reporting.candidates.fields
    asked = {CONFIGURED: capped(source.pipeline, cap)} if source else {}
    asked |= {str(Pipeline(spec)): capped(spec, cap) for spec in options.pipelines}
    for pipeline in asked.values():
        pipeline.check(available)
    defaults = {name: capped(spec, cap) for name, spec in METHODS.items()}
    learned = {f"Learned: {path.parent.name}": remover_pipeline(path, cap) for path in options.removers}
    defaults |= learned
    unavailable = [
        Unavailable(name, str(pipeline), describe_missing(pipeline.needs - available))
        for name, pipeline in defaults.items()
        if pipeline.needs - available
    ]
    for name, pipeline in (defaults | asked).items():
        if has_learned_on(pipeline, reporting.dataset):
            unavailable.append(
                Unavailable(name, str(pipeline), "reporting images that it has not learned on")
            )
    rows = {
        name: pipeline
        for name, pipeline in defaults.items()
        if pipeline.needs <= available and (options.refine or "context" not in pipeline.needs)
    } | asked
    rows = {
        name: pipeline for name, pipeline in rows.items() if name not in {row.name for row in unavailable}
    }

    logger.info("Tuning for %s on %d images", options.metric, len(tuning.dataset.images))
    tuner = Tuner(tuning, options.metric, cap, options.budget_ms)
    baseline = Choice.fit(rows[BASELINE], tuning)
    fair = {name: p for name, p in rows.items() if not has_learned_on(p, tuning.dataset)}
    tuned = Choice.fit(tuner.search(list(fair.values()), fair.get(CONFIGURED)), tuning)
    rows[TUNED] = tuned.pipeline
    sweeps = tuner.sweeps()

    logger.info("Scoring %d pipelines on %d other images", len(rows), len(reporting.dataset.images))
    matches = Matches.of(reporting.run(tuned.pipeline), reporting.truth, "AP50")
    findings = Findings(
        metric=options.metric,
        tuning=_images(tuning),
        reporting=_images(reporting),
        max_detections=cap,
        network_ms=inputs.network_ms,
        budget_ms=options.budget_ms,
        trials=tuner.trials,
        rows=list(_score(rows, inputs, options.metric)),
        unavailable=unavailable,
        score_threshold=tuned.score_threshold,
        at_threshold=matches.at_threshold(tuned.score_threshold),
        sweeps=sweeps,
        notes=list(_notes(inputs, tuned)),
    )
    return Study(findings, baseline, tuned)


def _images(bench: Bench) -> Images:
    return Images(bench.dataset.split, [image.id for image in bench.dataset.images])


def _score(rows: dict[str, Pipeline], inputs: Inputs, metric: str) -> Iterator[Row]:
    """The table's rows; the first of `rows` is the baseline. All are scored on the same bootstrap samples."""
    bench = inputs.reporting
    evaluator, count = CocoEvaluator(bench.truth), len(bench.dataset.images)
    weights = resample(count)
    live: dict[Pipeline, tuple[Detections, float]] = {}
    if inputs.source and (unsupported := [p for p in rows.values() if not bench.supports(p)]):
        live = run_live(inputs.source, bench.dataset, unsupported)
    baseline = None
    for name, pipeline in rows.items():
        if pipeline in live:
            final, ms = live[pipeline][0], live[pipeline][1] + bench.head_ms(pipeline)
        else:
            final, ms = bench.run(pipeline), bench.latency_ms(pipeline)
        draws = Matches.of(final, bench.truth, metric).ap(weights)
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
            boxes_per_image=len(final) / count,
            ms_per_image=ms,
        )


def _notes(inputs: Inputs, tuned: Choice) -> Iterator[str]:
    if not len(inputs.reporting.candidates):
        yield "The detector found nothing in the reporting images, so every row scores 0."
    elif inputs.source is None and inputs.reporting.looks_suppressed():
        yield (
            "These boxes look already suppressed: almost none overlaps another of its class by more than IoU "
            "0.75. Little is left to compare; export them again with the detector's own NMS turned off."
        )
    if (fewest := min(inputs.tuning.truth.num_images, inputs.reporting.truth.num_images)) < _FEW_IMAGES:
        yield f"With only {fewest} images on one side, the tuning and the intervals are rough guides."
    if "box_std" in inputs.tuning.candidates.fields and tuned.pipeline == tuned.uncalibrated:
        yield f"σ is not calibrated: that takes {MIN_BOXES} correct detections on the tuning images."
