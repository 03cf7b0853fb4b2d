"""The one way to tie a results file to a dataset, or to plain image files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.data.holdout import select
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.policy import FittedImages, Learn, Plan, fitted_images, plan_splits, run_of
from softer_iou.errors import UserError
from softer_iou.evaluation.class_reading import ClassReading, apply_class_map, read_classes
from softer_iou.evaluation.evidence import check_form, check_units, spread, take_samples
from softer_iou.evaluation.locate import Known, Located, locate
from softer_iou.evaluation.loose_files import locate_files
from softer_iou.evaluation.placement import (
    covered_splits,
    nothing_found,
    place_results,
    places_in,
    report_coverage,
    stored_splits,
)
from softer_iou.evaluation.results import Results, open_results
from softer_iou.postprocess import Detections


class Tie:
    """Results whose images and classes are settled against some datasets of one folder.

    Args:
        results: The boxes.
        located: Where their images are.
        datasets: The labelled images to check the boxes and to settle the classes on.
        class_map: From `read_class_map`.

    Attributes:
        class_map: The dataset's class name for each of the detector's labels, or "" for one that is left
            out. Store it, to read the same detector's later files with `tie_to_files`.

    Raises:
        UserError: The boxes are plainly in another form, or the classes cannot be settled.
    """

    def __init__(
        self, results: Results, located: Located, datasets: Sequence[Dataset], class_map: Mapping[str, str]
    ) -> None:
        self.results, self._located = results, located
        check_units(results)
        samples = []
        for dataset in datasets:
            places = self._places(dataset)
            records = {index: dataset.images[places[index]] for index in spread(sorted(places))}
            samples.append(list(take_samples(results, records).values()))
        check_form(results, [sample for part in samples for sample in part])
        # COCO's splits may each number the classes in their own way.
        self._readings: dict[tuple[int | str, ...], ClassReading] = {}
        for ids in dict.fromkeys(dataset.category_ids for dataset in datasets):
            alike = [index for index, dataset in enumerate(datasets) if dataset.category_ids == ids]
            evidence = [sample for index in alike for sample in samples[index]]
            self._readings[ids] = read_classes(results, datasets[alike[0]], evidence, class_map)
        self._by_split = {dataset.split: self._readings[dataset.category_ids] for dataset in datasets}
        self._first = self._readings[datasets[0].category_ids]
        self.class_map = self._first.class_map

    def covers(self, dataset: Dataset) -> np.ndarray:
        """Whether the results name each image of `dataset`."""
        return np.isin(np.arange(len(dataset.images)), list(self._places(dataset).values()))

    def detections(self, dataset: Dataset) -> Detections:
        """The boxes of `dataset`, indexing its images and classes; by image, then in stored order.

        `dataset` is any part of the splits that were tied, with its classes in any order. Each box has
        its `image_wh`.
        """
        sizes = [(image.width, image.height) for image in dataset.images]
        reading = self._by_split.get(dataset.split, self._first)
        return _gather(self.results, self._places(dataset), sizes, reading.names, dataset.class_names)

    def _places(self, dataset: Dataset) -> dict[int, int]:
        return places_in(self._located, dataset)


@dataclass
class TiedResults:
    """The images by role that a results file covers, and its boxes on them.

    Attributes:
        plan: The splits. Its `train` holds only the images that the results name.
        tie: The settled images and classes.
        fitted: The pictures that the detector learned on, if they are known.
    """

    plan: Plan
    tie: Tie
    fitted: FittedImages | None = None

    @property
    def class_map(self) -> dict[str, str]:
        """See `Tie.class_map`."""
        return self.tie.class_map

    def detections(self, dataset: Dataset) -> Detections:
        """See `Tie.detections`."""
        return self.tie.detections(dataset)


def tie_results(
    results: Results,
    data: str | Path,
    *,
    train: str | None = None,
    tune: str | None = None,
    report: str | None = None,
    learn: Learn = False,
    class_map: Mapping[str, str] | None = None,
    fitted: FittedImages | None = None,
    need_images: bool = False,
) -> TiedResults:
    """Plan the splits that `results` cover, and settle their images and classes.

    The arguments are those of `plan_splits`, and `class_map` is from `read_class_map`. For a file that lies
    in a run's folder, what that run learned on joins `fitted`.

    Raises:
        UserError: The results fit no split or fit two, their boxes are plainly in another form, or their
            classes cannot be settled.
    """
    folder = DatasetFolder(data, need_images)
    placement = place_results(results, folder, stored_splits(folder, report, tune, train))
    if (run := run_of(results.path)) and (own := fitted_images(run, data)):
        fitted = own | fitted
    covered = covered_splits(placement)
    plan = plan_splits(
        folder,
        train=train,
        tune=tune,
        report=report,
        learn=learn,
        among=covered or folder.splits,
        fitted=fitted,
    )
    if plan.train is not None and not train and not places_in(placement.located, plan.train):
        plan.train = None  # as where the results are for the images that a run held out of a lone split
    parts = [part for part in (plan.tuning, plan.reporting, plan.train) if part is not None]
    for part in parts:
        if results.candidates.image_ids and not places_in(placement.located, part):
            raise nothing_found(results, folder, part.split if part.split in folder.splits else None)
    tie = Tie(results, placement.located, parts, class_map or {})
    if plan.train is not None:
        plan.train = select(plan.train, tie.covers(plan.train))
    report_coverage(results, placement, parts, scored=[plan.tuning, plan.reporting])
    return TiedResults(plan, tie, fitted)


@dataclass
class TiedFiles:
    """Results that are tied to image files.

    Attributes:
        results: The boxes.
        class_names: The classes that the detections index.
        places: For each file, the indices of the results' images that it is; empty without boxes.
    """

    results: Results
    class_names: Sequence[str]
    places: dict[Path, list[int]]
    _names: list[str] = field(repr=False)

    def detections(self, file: Path, *, width: int, height: int) -> Detections:
        """The file's boxes in its pixels, in stored order, with `images` all 0."""
        places = dict.fromkeys(self.places[file], 0)
        return _gather(self.results, places, [(width, height)], self._names, self.class_names)


def tie_to_files(
    results: Results,
    files: Sequence[Path],
    class_names: Sequence[str],
    class_map: Mapping[str, str],
    data: str = "",
) -> TiedFiles:
    """Tie results to images that have no labels: by file name, and else by stem as id.

    Args:
        results: The boxes.
        files: The images.
        class_names: The classes that the detections should index.
        class_map: The `class_map` that was settled for this detector.
        data: A dataset. If it holds all of `files`, the results may also use its image ids.

    Raises:
        UserError: No image is among `files`, a name fits several, or no class is known.
    """
    check_units(results)
    candidates, located = results.candidates, locate_files(results, files, data)
    if candidates.image_ids and not located:
        first = (candidates.file_names or candidates.image_ids)[0]
        raise UserError(
            f"None of the images of {results.path}, such as {first!r}, is among those given. Each detection "
            "needs a file_name, or its image's file stem as its image_id."
        )
    places: dict[Path, list[int]] = {file: [] for file in files}
    for index, file in sorted(located):
        places[file].append(index)
    return TiedFiles(results, class_names, places, apply_class_map(results, class_names, class_map).names)


def read_results(
    path: str | Path, dataset: Dataset, class_map: Mapping[str, str] | None = None
) -> Detections:
    """Read results that are all about `dataset`, as detections that index its images and classes.

    Raises:
        UserError: As `open_results` and `Tie` do, and for an image that the dataset does not have.
    """
    results = open_results(path)
    candidates, known = results.candidates, [Known(str(image.id), image.path) for image in dataset.images]
    located = max(locate(candidates, {dataset.split: known}), key=lambda found: len(found[dataset.split]))
    if unknown := [name for i, name in enumerate(candidates.image_ids) if i not in located[dataset.split]]:
        raise UserError(
            f"{len(unknown)} of the {len(candidates.image_ids)} images in {path} are not in the split "
            f"{dataset.split!r}, such as {unknown[0]!r}."
        )
    return Tie(results, located, [dataset], class_map or {}).detections(dataset)


def _gather(
    results: Results,
    places: Mapping[int, int],
    sizes: Sequence[tuple[int, int]],
    names: Sequence[str],
    class_names: Sequence[str],
) -> Detections:
    """The rows of the placed images whose classes, called `names`, are among `class_names`."""
    stored, ordered = results.candidates.detections, sorted(places, key=places.__getitem__)
    parts = [results.rows_of(index) for index in ordered]
    rows = np.concatenate([np.empty(0, np.int64), *parts])
    images = np.repeat(np.array([places[i] for i in ordered], np.int64), [len(part) for part in parts])
    position = {name: index for index, name in enumerate(class_names)}
    classes = np.array([position.get(name, -1) for name in names], np.int64)[stored.classes.numpy()[rows]]
    kept = classes >= 0
    rows, images, classes = (column[kept] for column in (rows, images, classes))
    found = stored[torch.from_numpy(rows)]
    image_wh = torch.tensor(sizes, dtype=torch.float32).reshape(-1, 2)[images]
    if results.stored_as == "fractions":
        found = found.scale(image_wh)
    return found.replace(
        images=torch.from_numpy(images), classes=torch.from_numpy(classes), image_wh=image_wh
    )
