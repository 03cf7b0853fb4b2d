"""One whole ablation, from the user's options to the files of its report."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np

from softer_iou.ablation.learning.seen import learned_images
from softer_iou.ablation.report.files import write_report
from softer_iou.ablation.report.findings import Findings
from softer_iou.ablation.study import Options, run_study
from softer_iou.ablation.subject import Source, Subject, open_subject
from softer_iou.data import Dataset
from softer_iou.data.holdout import halve, select
from softer_iou.data.policy import record_splits
from softer_iou.data.run_record import tuning_of
from softer_iou.errors import UserError
from softer_iou.files import claim_folder
from softer_iou.postprocess import Pipeline
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.training import launch

# From this size on, half of a lone split is enough to tune on, and cross-validation only adds time.
_HALVED_FROM = 1000
# A results file is tuned on this many images, or on as many more as hold this many boxes.
_ENOUGH_IMAGES, _ENOUGH_CANDIDATES = 1000, 1_000_000


def ablate(source: Source, options: Options, output: Path) -> Findings | None:
    """Tune the post-processing of `source`, and write `best.yaml` and the report into `output`.

    Launched processes share the pass of the network. Only the first goes on from there, and gets findings.
    """
    subject = open_subject(source)
    datasets = _datasets(subject, options)
    if subject.results and len(datasets) > 1:
        datasets[0] = _enough_of(datasets[0], subject.results.tie.results.candidates)
    _refuse_tuning_images(source, subject, datasets[-1])
    if detector := subject.detector(datasets):  # a mistake should not wait for the network's pass
        for spec in options.pipelines:
            Pipeline(spec).check(detector.fields | {"image_wh"})
    is_first = launch.is_first()
    with claim_folder(output) if is_first else nullcontext():
        splits = subject.label(datasets, output)
        if subject.results and not detector:
            subject.results.tie.results.forget_boxes()
        launch.disband()
        if not is_first:
            return None
        study = run_study(subject, splits, options, output)
        findings = write_report(study, subject.run, output, source)
        record_splits(output, {"tuning": datasets[0], "reporting": datasets[-1]}, subject.run.fitted)
    return findings


def _datasets(subject: Subject, options: Options) -> list[Dataset]:
    """The tuning and the reporting images, or one split to cross-validate over."""
    tuning, reporting = subject.plan.tuning, subject.plan.reporting
    if reporting is not None:
        return [tuning, reporting]
    seen = [learned_images(pipeline, tuning) for pipeline in options.learned_rows(1).values()]
    if seen and 0 < (unseen := ~np.any(seen, axis=0)).mean() < 1:
        tuning = select(tuning, unseen)  # so that the removers can be compared too
    return [*halve(tuning)] if len(tuning.images) >= _HALVED_FROM else [tuning]


def _enough_of(tuning: Dataset, stored: Candidates) -> Dataset:
    """Evenly spread images of a large split. More would add time and memory, and hardly change the choice."""
    per_image = len(stored.detections) / max(len(stored.image_ids), 1)
    count = min(len(tuning.images), max(_ENOUGH_IMAGES, int(_ENOUGH_CANDIDATES / max(per_image, 1))))
    return tuning.subset(np.linspace(0, len(tuning.images) - 1, count).round().astype(int))


def _refuse_tuning_images(source: Source, subject: Subject, reporting: Dataset) -> None:
    """A `best.yaml` would flatter its own pipeline on the images that chose it."""
    if source.run and subject.run.tuned_on:
        tuned_on = tuning_of(source.run.parent)[0]
        if tuned_on and tuned_on.holds(reporting).any():
            raise UserError(
                f"{source.run} was tuned on images of {reporting.split!r}. Give its run's folder or the "
                "config that it came from, or report on another --split."
            )
