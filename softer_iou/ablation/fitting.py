"""`fit` for a results file or a frozen model: make the run's folder, learn what needs pixels, and ablate."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from softer_iou.ablation.collecting import as_candidates
from softer_iou.ablation.job import ablate
from softer_iou.ablation.report.findings import Findings
from softer_iou.ablation.study import Options
from softer_iou.ablation.subject import Source, open_subject, training_plan
from softer_iou.data.class_map import read_class_map
from softer_iou.data.loading import learned_white_level
from softer_iou.data.policy import record_splits
from softer_iou.detectors.fit_record import DETECTIONS, FitRecord
from softer_iou.detectors.frozen import HeadSettings, train_heads
from softer_iou.detectors.models import create_detector
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.renamed import Renamed
from softer_iou.files import claim_folder

_OPTIONS = Options(refine=False)  # refinement is never chosen, and its rows would run the model again


def fit_detections(source: Source, output: Path, options: Options = _OPTIONS) -> Findings | None:
    """Fit to the results file that `source` names. The run keeps its own copy of the boxes."""
    subject = open_subject(source, learn=True)
    assert subject.results is not None
    datasets = [part for _, part in subject.plan if part is not None]
    candidates = as_candidates([subject.results.detections(part) for part in datasets], datasets)
    boxes = candidates.detections
    record = replace(
        _record(source),
        class_names=list(subject.run.class_names),
        class_map=subject.results.class_map,
        fingerprint=hashlib.sha256(
            boxes.boxes.numpy().tobytes() + boxes.scores.numpy().tobytes()
        ).hexdigest(),
    )
    with claim_folder(output):
        record.start(output)
        candidates.save(output / DETECTIONS)
        # `train` is for what the detector learned on. A corrector's own file records its images.
        roles = {"corrector" if role == "train" else role: part for role, part in subject.plan}
        record_splits(output, roles, subject.results.fitted)
        return ablate(Source(output), options, output / "ablation")


def fit_model(
    model: str | FrozenModel,
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    weights: str | None = None,
    input_size: int | None = None,
    class_map: str | Mapping[str, str] | None = None,
    train_split: str | None = None,
    tune_split: str | None = None,
    report_split: str | None = None,
    settings: HeadSettings | None = None,
    options: Options = _OPTIONS,
) -> Findings | None:
    """Train heads on a frozen model's own maps, tune, and write the run and its report into `output`.

    Called again with the same arguments, it continues where it was interrupted.

    Args:
        model: a spec such as `hf:facebook/detr-resnet-50`, or a `ModuleDetector`.
        weights, input_size: with a spec, as for `create_detector`.
        data: the labelled dataset.
        class_map: the dataset's name for classes that the model spells otherwise.
        train_split, tune_split, report_split: by default `train`, `val` and `test`.
        settings: the heads' schedule and the disk budget.

    Returns:
        The content of `report.json`.
    """
    folder, splits = Path(output), (train_split, tune_split, report_split)
    record = _record(Source(None, None, None, Path(data), {}, *splits))
    plan = training_plan(record)
    assert plan.train is not None
    detector = create_detector(model, weights, input_size) if isinstance(model, str) else model
    renamed = Renamed(detector, plan.train.class_names, read_class_map(class_map))
    record = replace(
        record,
        class_names=list(renamed.class_names),
        class_map=renamed.class_map,
        fingerprint=renamed.fingerprint,
        white_level=learned_white_level(plan.train),
        model=detector.spec if model is not detector else "",
        weights=weights and str(Path(weights).resolve()),
        input_size=input_size,
    )
    with claim_folder(folder):
        record.start(folder)
        record_splits(folder, plan)
        train_heads(renamed, plan.train, folder, settings)
        return ablate(Source(folder, model=detector), options, folder / "ablation")


def _record(source: Source) -> FitRecord:
    return FitRecord(
        data=os.path.abspath(Path(source.data or "").expanduser()),  # noqa: PTH100 (links stay as named)
        class_names=[],
        train_split=source.train_split,
        tune_split=source.tune_split,
        report_split=source.report_split,
    )
