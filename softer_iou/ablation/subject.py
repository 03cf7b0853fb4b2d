"""From what the user names, a run or a config or a results file, to the labelled candidates to work on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from softer_iou.ablation.collecting import by_dataset, collect
from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.data import Dataset
from softer_iou.data.policy import FittedImages, Plan, fitted_images, plan_splits
from softer_iou.detectors import Detector
from softer_iou.detectors.fit_record import DETECTIONS, FitRecord, fit_folder
from softer_iou.detectors.frozen import CANDIDATES_FILE
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.opening import open_run
from softer_iou.detectors.results_file import ResultsFile
from softer_iou.detectors.run import FOR_OTHER_BOXES, Run
from softer_iou.detectors.views import Views
from softer_iou.detectors.with_branch import WithBranch
from softer_iou.errors import UserError
from softer_iou.evaluation import TiedResults, max_detections, open_results, tie_results
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.postprocess.parser import NO_STEPS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The options of `ablate` and `learn-nms` that say whose boxes to use, and on which images.

    Attributes:
        run: a run's folder, or a Detectron2 config.
        detections: a results file. With `run`, that model's IoU branch judges its boxes.
        model: the module that a run was fitted to from Python.
        tile, flip: in place of the run's views.
    """

    run: Path | None = None
    weights: str | None = None
    detections: Path | None = None
    data: Path | None = None
    class_map: Mapping[str, str] = field(default_factory=dict)
    train_split: str | None = None
    tune_split: str | None = None
    report_split: str | None = None
    model: FrozenModel | None = None
    tile: int | None = None
    flip: bool | None = None


@dataclass(frozen=True)
class Subject:
    """A source, opened.

    Attributes:
        plan: its images by role, with the classes of `run`.
        results: the boxes, where they come from a file.
        learning: the detector's own boxes on the images that a `fit` learns on.
        can_correct: whether a corrector is learned. That takes whole images, and a pipeline that we apply.
    """

    run: Run
    plan: Plan
    results: TiedResults | None = None
    learning: LabelledCandidates | None = None
    can_correct: bool = True

    def label(
        self, datasets: Sequence[Dataset], folder: Path, features: bool = False
    ) -> list[LabelledCandidates]:
        """The candidates of each of `datasets`. Those of a network are kept in `folder`."""
        if (detector := self.detector(datasets)) is None:
            assert self.results is not None
            stored = self.results.tie.results.candidates
            parts = [self.results.detections(dataset) for dataset in datasets]
        else:
            given_file = self.results.tie.results.path if self.results else None
            stored = collect(detector, datasets, folder, self.run.white_level, features, given_file)
            parts = by_dataset(stored, datasets)
        times = stored.iou_head_ms, stored.network_ms
        return [LabelledCandidates(*pair, *times) for pair in zip(parts, datasets, strict=True)]

    def detector(self, datasets: Sequence[Dataset]) -> Detector | None:
        """What makes the candidates of `datasets`, or None if they are only read from a file."""
        if self.results is None or self.run.detector is None:
            return self.run.detector and self.run.views.around(self.run.detector)
        network, branch = self.run.network_and_branch()
        by_path: dict[Path, Detections] = {}
        for dataset in datasets:
            parts = self.results.detections(dataset).by_image(len(dataset.images))
            by_path |= {image.path: part for image, part in zip(dataset.images, parts, strict=True)}
        return WithBranch(ResultsFile(by_path, self.run.class_names), branch, network.dtype, network)


def open_subject(source: Source, learn: bool = False) -> Subject:
    """Read the labels, settle the splits and load the model. With `learn`, the plan may have a `train`."""
    if source.run is None:
        results = _tie(source, learn)
        run = Run(results.plan.tuning.class_names, given=NO_STEPS)
        subject = Subject(run, results.plan, results, can_correct=False)
    elif folder := fit_folder(source.run):
        subject = _open_fit(folder, source, learn)
    else:
        subject = _open_detectron2(source.run, source, learn)
    if subject.results and (source.tile or source.flip):
        raise UserError("--tile and --flip run a detector, and these boxes come from a results file.")
    views = Views() if subject.results else subject.run.views.changed(source.tile, source.flip)
    run = replace(
        subject.run, views=views, image_side=subject.run.image_side or subject.plan.tuning.usual_side
    )
    return replace(subject, run=run, can_correct=subject.can_correct and not views)


def _open_fit(folder: Path, source: Source, learn: bool) -> Subject:
    if source.weights or source.detections or source.class_map:
        raise UserError(f"{folder} records its detector and classes: to change them, run `softer-iou fit`.")
    record, run = FitRecord.read(folder), open_run(folder, model=source.model)
    source = _with_defaults(source, record.data, record.tune_split, record.report_split)
    if run.detector is None:
        own = replace(source, detections=folder / DETECTIONS, train_split=record.train_split)
        results = _tie(own, learn=True)
        plan = _with_classes(results.plan, run)
        learning = LabelledCandidates(results.detections(plan.train), plan.train) if plan.train else None
        return Subject(run, plan, results, learning)
    plan = _with_classes(_plan(source, learn, run.fitted), run)
    run = run if run.has_white_level else replace(run, white_level=plan.tuning.white_level)
    return Subject(run, plan, learning=_training_boxes(folder, record, run))


def _training_boxes(folder: Path, record: FitRecord, run: Run) -> LabelledCandidates | None:
    """The frozen model's own boxes on the images that its heads learned on, while those are still there."""
    if not Path(record.data).exists():
        return None
    dataset = training_plan(record).train
    assert dataset is not None
    stored = Candidates.load(folder / CANDIDATES_FILE)
    position = {str(image.id): index for index, image in enumerate(dataset.images)}
    if not position.keys() >= set(stored.image_ids):
        return None
    dataset = dataset.subset(position[each] for each in stored.image_ids).with_classes(run.class_names)
    return LabelledCandidates(stored.detections, dataset)


def training_plan(record: FitRecord) -> Plan:
    """The splits of a fit to a frozen model."""
    names: dict[str, Any] = {
        "train": record.train_split,
        "tune": record.tune_split,
        "report": record.report_split,
    }
    return plan_splits(record.data, learn="required", **names)


def _open_detectron2(config: Path, source: Source, learn: bool) -> Subject:
    from softer_iou.detectors.detectron2.classes import in_model_classes
    from softer_iou.detectors.detectron2.run import open_config, training_data

    trained_on, (_, *splits), folder = training_data(config, source.weights)
    if not (source.data or trained_on):
        raise UserError(f"{config} does not record a dataset. Give the labelled one with --data.")
    source = _with_defaults(source, trained_on, *splits)
    fitted = fitted_images(folder, source.data) if folder else None
    results = _tie(source, learn, fitted) if source.detections else None
    plan = results.plan if results else _plan(source, learn, fitted)
    run = open_config(
        config,
        source.weights,
        dataset_classes=plan.tuning.class_names,
        class_map=None if results else source.class_map,
        white_level=plan.tuning.white_level,
        cap=max(max_detections(part) for part in (plan.tuning, plan.reporting or plan.tuning)),
    )
    run = replace(run, fitted=fitted)
    if results:
        configured = run.untuned_for_other_boxes()
        run = replace(
            run,
            given=NO_STEPS,
            configured=configured,
            own_threshold=None,
            identity=run.identity + FOR_OTHER_BOXES,
        )
    return Subject(run, _with_classes(plan, run, in_model_classes), results)


def _with_defaults(source: Source, data: str, tune: str | None, report: str | None) -> Source:
    """`source` with its run's dataset and splits, where the user names none."""
    if not (source.data or Path(data).exists()):
        raise UserError(f"The run's dataset {data} is no longer there. Give the labelled one with --data.")
    if source.data or source.tune_split or source.report_split:
        return replace(source, data=source.data or Path(data))
    return replace(source, data=Path(data), tune_split=tune, report_split=report)


def _plan(source: Source, learn: bool, fitted: FittedImages | None) -> Plan:
    assert source.data is not None
    names: dict[str, Any] = {
        "train": source.train_split,
        "tune": source.tune_split,
        "report": source.report_split,
    }
    return plan_splits(source.data, learn=learn, fitted=fitted, **names)


def _tie(source: Source, learn: bool, fitted: FittedImages | None = None) -> TiedResults:
    assert source.detections is not None and source.data is not None
    return tie_results(
        open_results(source.detections),
        source.data,
        train=source.train_split,
        tune=source.tune_split,
        report=source.report_split,
        learn=learn,
        class_map=source.class_map,
        fitted=fitted,
        need_images=source.run is not None and fit_folder(source.run) is None,
    )


def _with_classes(plan: Plan, run: Run, convert: Callable[..., Dataset] = Dataset.with_classes) -> Plan:
    train, reporting = (part and convert(part, run.class_names) for part in (plan.train, plan.reporting))
    return Plan(train, convert(plan.tuning, run.class_names), reporting)
