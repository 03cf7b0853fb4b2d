"""Which images a results file is scored on, alone or against another."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from softer_iou.data import Dataset
from softer_iou.data.fresh_splits import FreshSplits
from softer_iou.data.holdout import select
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.policy import FittedImages, fitted_images, recorded_images, run_of, scoring_split
from softer_iou.errors import UserError
from softer_iou.evaluation.placement import (
    Placement,
    covered_splits,
    nothing_found,
    place_results,
    places_in,
    report_coverage,
    stored_splits,
)
from softer_iou.evaluation.results import Results
from softer_iou.evaluation.tie import Tie
from softer_iou.postprocess import Detections

logger = logging.getLogger(__name__)

# The share of another file's images that a file may lack because its detector found nothing there. A file
# with many boxes an image has a low score threshold, and then hardly an image is without any.
_MAY_LACK, _DENSE_MAY_LACK, _DENSE = 0.25, 0.05, 5


@dataclass
class Scored:
    """The images to score, and the boxes of each file on them."""

    dataset: Dataset
    detections: Detections
    baseline: Detections | None


def tie_for_scoring(
    results: Results,
    data: str | Path,
    split: str | None = None,
    against: Results | None = None,
    class_map: Mapping[str, str] | None = None,
    images: Literal["all", "common"] | None = None,
) -> Scored:
    """Choose the images on which to score `results`, and `against` with them.

    `split` defaults to `val` if the results cover it, and otherwise to the split that they do cover. Where a
    file lies in a run's folder, the images that the run learned on are left out. `images` settles two files
    that cover different images: score "all" of them, or those in "common".

    Raises:
        UserError: As `tie_results` does; for ids that the dataset lacks; and for two files that plainly cover
            different images, without `images`.
    """
    folder = DatasetFolder(data, need_images=False)
    files = [results] if against is None else [results, against]
    runs = [run_of(each.path) for each in files]
    fitted: FittedImages | None = None
    for run in filter(None, runs):
        if (own := fitted_images(run, data)) is not None:
            fitted = own | fitted
    named = stored_splits(folder, split)
    placements = [place_results(results, folder, named)]
    covered = covered_splits(placements[0])
    splits = FreshSplits(folder, fitted, hold_out=fitted is not None)
    if split is None and covered and not (splits.has_val and splits.stored_name("val") in covered):
        split = "test" if "test" in covered else covered[0]
    dataset = scoring_split(folder, split, fitted=fitted, hold_out=fitted is not None)
    if against is not None:
        placements.append(place_results(against, folder, likely=splits.stored_name(dataset.split)))

    for each, placement, own_run in zip(files, placements, runs, strict=True):
        _check_images(each, placement, dataset)
        if own_run is not None:
            dataset = _as_recorded(dataset, own_run, placement)
    ties = [
        Tie(each, placement.located, [dataset], _keys_for(each, files, class_map or {}))
        for each, placement in zip(files, placements, strict=True)
    ]
    if against is not None and images != "all":
        given = [tie.covers(dataset) for tie in ties]
        for covers, own_run in zip(given, runs, strict=True):
            if own_run is not None:  # a run was also given the images in which it found nothing
                covers |= _recorded(dataset, own_run)
        if images == "common":
            dataset = select(dataset, given[0] & given[1])
            if not dataset.images:
                raise UserError(f"{results.path} and {against.path} have no image in common.")
            logger.warning("Scoring only the %d images that both files have boxes for.", len(dataset.images))
        else:
            _check_alike(ties, given, dataset)
    for each, placement in zip(files, placements, strict=True):
        report_coverage(each, placement, [dataset], [dataset])
    found = [tie.detections(dataset) for tie in ties]
    return Scored(dataset, found[0], found[1] if against is not None else None)


def _keys_for(results: Results, files: list[Results], class_map: Mapping[str, str]) -> Mapping[str, str]:
    """The class map, unless it is about the other file's classes alone."""

    def is_named(each: Results) -> bool:
        return not class_map.keys().isdisjoint(each.candidates.class_names or each.candidates.category_ids)

    return class_map if is_named(results) or not any(map(is_named, files)) else {}


def _as_recorded(dataset: Dataset, run: Path, placement: Placement) -> Dataset:
    """Without the images that were added after the run was scored, and that its results do not name."""
    held = _recorded(dataset, run)
    named = list(places_in(placement.located, dataset).values())
    if not held.any() or not held[named].all():
        return dataset
    return select(dataset, held)


def _recorded(dataset: Dataset, run: Path) -> np.ndarray:
    """Whether the run records each image as one that it was scored on."""
    parts = [part for role, part in recorded_images(run).items() if role != "train"]
    return FittedImages(frozenset().union(*(part.marks for part in parts))).holds(dataset)


def _check_images(results: Results, placement: Placement, dataset: Dataset) -> None:
    """Refuse results with no image to score, or with ids that show them to be for another dataset."""
    candidates, folder = results.candidates, placement.folder
    if candidates.image_ids and not places_in(placement.located, dataset):
        raise nothing_found(results, folder, dataset.split if dataset.split in folder.splits else None)
    unknown = [name for index, name in enumerate(candidates.image_ids) if index not in placement.images]
    if unknown and not (candidates.file_names or candidates.image_splits):
        raise UserError(
            f"{len(unknown)} of the {len(candidates.image_ids)} images in {results.path} are not in the "
            f"split {dataset.split!r}, such as {unknown[0]!r}; the split's ids look like "
            f"{dataset.images[0].id!r}. Check --data, and name these results' split with --split."
        )


def _check_alike(ties: list[Tie], given: list[np.ndarray], dataset: Dataset) -> None:
    labelled = np.array([len(image.boxes) > 0 for image in dataset.images])
    for tie, own, other in zip(ties, given, given[::-1], strict=True):
        lacking = int((other & ~own & labelled).sum())
        is_dense = len(tie.detections(dataset)) >= _DENSE * max(own.sum(), 1)
        if lacking > (_DENSE_MAY_LACK if is_dense else _MAY_LACK) * (other & labelled).sum():
            raise UserError(
                f"{tie.results.path} has no boxes for {lacking} of the {other.sum()} images of "
                f"{dataset.split!r} that the other file covers, so the two do not compare. Give --images "
                "common if its detector was not run on them, or --images all if it found nothing there."
            )
