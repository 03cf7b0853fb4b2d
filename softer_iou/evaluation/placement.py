"""Which splits of a dataset a results file is about, where their ids or file names repeat."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from softer_iou.data import Dataset, ImageRecord
from softer_iou.data.holdout import HELD_OUT_SPLITS, training_choices
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.splits import plain_split
from softer_iou.errors import UserError
from softer_iou.evaluation.evidence import fits_both, is_clearly_better, spread, take_samples
from softer_iou.evaluation.locate import Known, Located, locate
from softer_iou.evaluation.results import Results

logger = logging.getLogger(__name__)

# Results for this share of some images are taken to cover them all, as a file omits those without boxes.
_WHOLE = 0.9
# A split that is covered this much less than another only shares a few pictures with it.
_STRAY = 0.25


@dataclass
class Placement:
    """One reading of a results file's images, in which each is at most one picture.

    Attributes:
        folder: The dataset.
        located: The splits that hold some of the images, and where.
        by_stem: Whether ids were read as file stems.
    """

    folder: DatasetFolder
    located: Located
    by_stem: bool = False

    @cached_property
    def images(self) -> set[int]:
        """The indices of the results' images that have a place."""
        return {index for found in self.located.values() for index in found}

    def share(self, split: str) -> float:
        """How much of the split the results cover, from 0 to 1."""
        return len(set(self.located.get(split, {}).values())) / max(len(self.folder.entries(split)), 1)

    def records(self, indices: Collection[int]) -> dict[int, ImageRecord]:
        """The record of each of these images that has one."""
        records: dict[int, ImageRecord] = {}
        for split, found in self.located.items():
            by_path = {image.path: image for image in self.folder.peek(split).images}
            records |= {index: by_path[found[index]] for index in indices if found.get(index) in by_path}
        return records


def place_results(
    results: Results, folder: DatasetFolder, named: Collection[str] = (), likely: str = ""
) -> Placement:
    """Find the results' images in the dataset.

    Where an id or a name fits different pictures, the `named` splits decide; then how many of the images a
    reading finds; then how well the boxes fit its labels; then whether it has the `likely` split; then
    whether it covers its splits whole.

    Raises:
        UserError: No image is in the dataset, or the results are about either, or both, of two such splits.
    """
    candidates = results.candidates
    known = {name: [Known(str(e.id), e.path) for e in folder.entries(name)] for name in folder.splits}
    options: list[Placement] = []
    for number, located in enumerate(locate(candidates, known)):
        located = _within_stated_splits(located, candidates.image_splits, folder)
        for first in located:
            group = _compatible(located, [first, *named, likely, *HELD_OUT_SPLITS, *located], folder)
            if all(option.located != group for option in options):
                options.append(Placement(folder, group, by_stem=number > 0))
    if not options:
        if candidates.image_ids:
            raise nothing_found(results, folder, next(iter(named), None))
        return Placement(folder, {})
    _refuse_joined(results, options)

    def keep(test: Callable[[Placement], bool]) -> None:
        if len(options) > 1:
            options[:] = [option for option in options if test(option)] or options

    most_named = max(len(option.located.keys() & set(named)) for option in options)
    keep(lambda option: len(option.located.keys() & set(named)) == most_named)
    most = max(len(option.images) for option in options)
    keep(lambda option: len(option.images) >= _WHOLE * most)
    if len(options) > 1:
        fits = _fits(results, options)
        keep(lambda option: not any(is_clearly_better(other, fits[id(option)]) for other in fits.values()))
    keep(lambda option: len(option.images) == most)
    keep(lambda option: likely in option.located)
    keep(lambda option: not option.by_stem)
    keep(lambda option: all(option.share(split) >= _WHOLE for split in option.located))
    rivals = [split for split in (*named, likely) if any(split in option.located for option in options)]
    if len(options) > 1 and (not rivals or any(split not in options[0].located for split in rivals)):
        first, second = (next(iter(option.located)) for option in options[:2])
        raise UserError(
            f"The splits {first!r} and {second!r} use the same image ids or names, so {results.path} could "
            "be for either. Name its split with --split alone."
        )
    if options[0].by_stem:
        logger.info("Reading the image ids of %s as the images' file stems.", results.path)
    return options[0]


def places_in(located: Located, dataset: Dataset) -> dict[int, int]:
    """The position in `dataset` of each of the results' images that it holds."""
    position = {image.path: index for index, image in enumerate(dataset.images)}
    # The parts of a divided split have names of their own, so any split may hold their images.
    own = {
        index: position[path] for index, path in located.get(dataset.split, {}).items() if path in position
    }
    return own or {
        index: position[path]
        for found in located.values()
        for index, path in found.items()
        if path in position
    }


def stored_splits(folder: DatasetFolder, *wanted: str | None) -> list[str]:
    """The dataset's names for the splits that the user named, without a `val` that is only held out."""
    has_val = "val" in folder.splits
    return [
        folder.choose(name)
        for name in wanted
        if name and (has_val or name in folder.splits or plain_split(name) != "val")
    ]


def covered_splits(placement: Placement) -> list[str]:
    """The splits that the results are about, the best covered first."""
    shares = {
        split: placement.share(split) for split in placement.folder.splits if split in placement.located
    }
    least = _STRAY * max(shares.values(), default=0)
    kept = [split for split, share in shares.items() if share >= least or split not in HELD_OUT_SPLITS]
    return sorted(kept, key=lambda split: -shares[split])


def report_coverage(
    results: Results, placement: Placement, used: Sequence[Dataset], scored: Sequence[Dataset | None]
) -> None:
    """Log how many of the results' images are not `used`, and how many `scored` images have no results."""
    for dataset in filter(None, scored):
        if (count := len(set(places_in(placement.located, dataset).values()))) < _WHOLE * len(dataset.images):
            logger.warning(
                "%s has boxes for %d of the %d images of %r; the others' objects count as missed.",
                *(results.path, count, len(dataset.images), dataset.split),
            )
    taken = {index for dataset in used for index in places_in(placement.located, dataset)}
    if left_out := len(results.candidates.image_ids) - len(taken):
        names = " or ".join(repr(dataset.split) for dataset in used)
        logger.info("%d images of %s are not in %s, and are left out.", left_out, results.path, names)


def nothing_found(results: Results, folder: DatasetFolder, split: str | None) -> UserError:
    """The refusal of results that have no image in the split, or in the whole dataset."""
    candidates = results.candidates
    name = next(filter(None, candidates.file_names), "")
    entries = [entry for each in ([split] if split else folder.splits) for entry in folder.entries(each)]
    ours = (entries[0].path.name if name else entries[0].id) if entries else None
    place = f"the split {split!r}" if split else folder.path
    return UserError(
        f"The images of {results.path} are not in {place}, such as "
        f"{name or candidates.image_ids[0]!r}; its {'file names' if name else 'ids'} look like {ours!r}. "
        "Check --data and --split."
    )


def _within_stated_splits(located: Located, stated: list[str], folder: DatasetFolder) -> Located:
    """Without the splits that hold no image, and without any but an image's own where the file states it."""
    source = training_choices(folder.splits)[0]
    own = {name: name if name in folder.splits else plain_split(name) for name in set(stated)}
    for name, split in own.items():
        if split not in folder.splits and split in ("train", "val") and source not in HELD_OUT_SPLITS:
            own[name] = source  # the parts into which a lone split is divided
    kept = {
        split: {index: path for index, path in found.items() if not stated or own[stated[index]] == split}
        for split, found in located.items()
    }
    return {split: found for split, found in kept.items() if found}


def _compatible(located: Located, order: list[str], folder: DatasetFolder) -> Located:
    """The first split of `order`, and each later one in which no image is another picture than so far."""
    group: Located = {}
    pictures: dict[int, object] = {}
    for split in dict.fromkeys(split for split in order if split in located):
        # Absent files of two splits may be expected at one path; their labels tell them apart.
        absent = {
            entry.path: [label.box for label in entry.labels]
            for entry in folder.entries(split)
            if not entry.found
        }
        own = {index: (path, absent.get(path)) for index, path in located[split].items()}
        if all(pictures.get(index, picture) == picture for index, picture in own.items()):
            group[split] = located[split]
            pictures |= own
    return group


def _refuse_joined(results: Results, options: list[Placement]) -> None:
    """Refuse results in which one id or name has the boxes of two splits' pictures."""
    for first, second in combinations(options, 2):
        indices = spread(sorted(first.images & second.images)) if first.by_stem == second.by_stem else []
        if indices and fits_both(results, first.records(indices), second.records(indices)):
            one, other = (next(iter(option.located)) for option in (first, second))
            raise UserError(
                f"The splits {one!r} and {other!r} use the same image ids or names, and {results.path} has "
                "the boxes of both under them. Give each detection a file_name with its split's folder, or "
                "give one split's results alone."
            )


def _fits(results: Results, options: list[Placement]) -> dict[int, np.ndarray]:
    """By each option's `id`, how well the boxes fit its labels on each of the same images."""
    indices = spread(sorted(set.intersection(*(option.images for option in options))))
    fits = {}
    for option in options:
        samples = take_samples(results, option.records(indices))
        fits[id(option)] = np.array([samples[index].fit() if index in samples else 0.0 for index in indices])
    return fits
