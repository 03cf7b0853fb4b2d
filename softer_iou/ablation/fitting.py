"""`fit` for a results file or a frozen model: make the run's folder, learn what needs pixels, and ablate."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path

from softer_iou.ablation.collecting import as_candidates
from softer_iou.ablation.job import ablate
from softer_iou.ablation.report.findings import Findings
from softer_iou.ablation.study import Options
from softer_iou.ablation.subject import Source, open_subject, training_plan
from softer_iou.data.class_map import read_class_map
from softer_iou.data.loading import learned_white_level
from softer_iou.data.policy import Plan, record_splits
from softer_iou.detectors.fit_record import DETECTIONS, FitRecord
from softer_iou.detectors.frozen import HeadSettings, train_heads
from softer_iou.detectors.models import create_detector
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.renamed import Renamed
from softer_iou.errors import UserError
from softer_iou.evaluation import TiedResults, open_results
from softer_iou.files import claim_folder
from softer_iou.nn.corrector import MAX_SOURCES
from softer_iou.postprocess import Detections

_OPTIONS = Options(refine=False)  # refinement is never chosen, and its rows would run the model again


def fit_detections(sources: Sequence[Source], output: Path, options: Options = _OPTIONS) -> Findings | None:
    """Fit to the results file that each source names; several make an ensemble.

    The run keeps its own copy of the boxes.
    """
    if len(sources) > MAX_SOURCES:
        raise UserError(f"An ensemble has at most {MAX_SOURCES} results files, not {len(sources)}.")
    names = [Path(source.detections or "").name for source in sources]
    tied, plan = _tie_all(sources)
    datasets = [part for _, part in plan if part is not None]
    parts = [
        [each.detections(part) if each else Detections([], [], []) for each in tied] for part in datasets
    ]
    candidates = as_candidates([_joined(part, names) for part in parts], datasets)
    boxes, class_maps = candidates.detections, [each.class_map if each else {} for each in tied]
    record = replace(
        _record(sources[0]),
        class_names=list(plan.tuning.class_names),
        fingerprint=hashlib.sha256(
            boxes.boxes.numpy().tobytes() + boxes.scores.numpy().tobytes()
        ).hexdigest(),
    )
    if len(sources) == 1:
        record = replace(record, class_map=class_maps[0])
    else:
        pairs = zip(names, class_maps, strict=True)
        record = replace(record, sources=[{"name": name, "class_map": own} for name, own in pairs])
    fitted = [each.fitted for each in tied if each and each.fitted]
    with claim_folder(output):
        record.start(output)
        candidates.save(output / DETECTIONS)
        # `train` is for what the detector learned on. A corrector's own file records its images.
        roles = {"corrector" if role == "train" else role: part for role, part in plan}
        record_splits(output, roles, reduce(or_, fitted) if fitted else None)
        return ablate(Source(output), options, output / "ablation")


def _tie_all(sources: Sequence[Source]) -> tuple[list[TiedResults | None], Plan]:
    """Each file's boxes, or None for an ensemble's empty one, and the images that all of them cover."""
    filled = [each for each in sources if len(sources) == 1 or not _is_empty(each)] or sources[:1]
    for learn in (True, False):  # where only some have boxes for `train`, none learns on it
        subjects = [open_subject(source, learn) for source in filled]
        splits = [[part and (part.split, len(part.images)) for _, part in each.plan] for each in subjects]
        if all(own == splits[0] for own in splits):
            results = iter(subject.results for subject in subjects)
            return [next(results) if source in filled else None for source in sources], subjects[0].plan
    covered = (" and ".join(part[0] for part in own if part) for own in splits)
    listing = "; ".join(f"{each.detections}: {own}" for each, own in zip(filled, covered, strict=True))
    raise UserError(f"The results files cover different images ({listing}). Name one split with --split.")


def _is_empty(source: Source) -> bool:
    return not len(open_results(source.detections or "").candidates.detections)


def _joined(parts: Sequence[Detections], names: Sequence[str]) -> Detections:
    """One detector's boxes as they are, and several detectors' as an ensemble's, by image."""
    if len(parts) == 1:
        return parts[0]
    for part, name in zip(parts, names, strict=True):
        if ((part.scores < 0) | (part.scores > 1)).any():
            raise UserError(
                f"An ensemble needs scores from 0 to 1, and {name} has others. Divide percentages by 100, "
                "and apply a sigmoid to logits."
            )
    joined = Detections.join_sources(parts)
    return joined[joined.images.argsort(stable=True)]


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
