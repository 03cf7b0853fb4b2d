"""The one place that decides which images train, tune and report.

Networks learn on `train`, choices are made on `val`, and `test` only reports. No picture is in two of these
parts, and none that a model's weights were fitted on is tuned on, reported on or scored.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from softer_iou.data.fresh_splits import FreshSplits
from softer_iou.data.holdout import HELD_OUT_SPLITS, divide, folds, halve, has_objects, holds_all, select
from softer_iou.data.identity import FittedImages, are_among
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.records import Dataset
from softer_iou.data.run_record import fitted_images, record_splits, recorded_images, run_of
from softer_iou.errors import UserError

__all__ = [
    "FittedImages",
    "Plan",
    "fitted_images",
    "folds",
    "load_training_splits",
    "plan_splits",
    "record_splits",
    "recorded_images",
    "remover_images",
    "run_of",
    "scoring_split",
]

logger = logging.getLogger(__name__)

Learn = bool | Literal["required"]


@dataclass
class Plan:
    """Images by role, with no picture in two roles. Iterating gives (role, dataset or None).

    Attributes:
        train: The images to learn on, or None if none were asked for or there are none.
        tuning: The images to make choices on.
        reporting: The images to report on. None means that only one split is usable: cross-validate over
            `tuning` with `folds`.
    """

    train: Dataset | None
    tuning: Dataset
    reporting: Dataset | None

    def __iter__(self) -> Iterator[tuple[str, Dataset | None]]:
        return iter(vars(self).items())


def load_training_splits(path: str | Path) -> tuple[Dataset, Dataset]:
    """Checked (train, val) with no picture in common.

    Training takes `train`, else `trainval`, else the only split besides `val` and `test`, without the
    pictures that `val` or `test` also hold. Where there is no `val` of its own, a fifth is held out.
    """
    folder = DatasetFolder(path)
    train, has_val = folder.load_for_training()
    if has_val:
        if not has_objects(val := folder.load("val")):
            raise UserError(
                f"The split 'val' of {folder.path} has no objects, so a model could not be scored on it. "
                "Label its images, or remove the split, and a fifth of the training images is held out."
            )
        return train, val
    return _divide_aloud(train, folder)


def scoring_split(
    data: str | Path | DatasetFolder,
    split: str | None = None,
    *,
    fitted: FittedImages | None = None,
    need_images: bool = True,
    hold_out: bool = True,
) -> Dataset:
    """The images on which to score a model whose weights learned on `fitted`.

    `split` defaults to `val`, or to the only split. In a set without a `val` of its own, `val` is what
    training holds out. The pictures of `fitted` are left out, unless `split` is `train` itself.
    Without `hold_out`, a `val` that holds every training image is scored whole.
    """
    folder = DatasetFolder.of(data, need_images)
    splits = FreshSplits(folder, fitted, hold_out)
    name = splits.named(split) if split else "val" if splits.has_val else folder.choose(None)
    if split and name == "train":
        if fitted is not None and fitted.holds(folder.load(name)).any():
            logger.warning("These are the model's training images: their scores say nothing of new ones.")
        return folder.load(name)
    return splits.load(name)


def plan_splits(
    data: str | Path | DatasetFolder,
    *,
    train: str | None = None,
    tune: str | None = None,
    report: str | None = None,
    learn: Learn = False,
    usable: Callable[[Dataset], bool] | None = None,
    among: Collection[str] | None = None,
    fitted: FittedImages | None = None,
    need_images: bool = True,
) -> Plan:
    """Give each role its images.

    Args:
        data: The dataset.
        train: The user's `--train-split`, which implies `learn`.
        tune: The user's `--tune-split`; by default `val`.
        report: The user's `--split`; by default `test`. If it is the tuning split, that split stands alone.
        learn: Whether to look for a split to learn on. With "required", a split is divided to get one.
        usable: Whether a results file covers a split. Splits that the user names are not asked about.
        among: The same by name, which saves reading the other splits.
        fitted: The pictures that the model's weights learned on.
        need_images: Whether an absent image file is an error.

    Raises:
        UserError: A named split does not exist, or a role is left without a labelled object.
    """
    folder = DatasetFolder.of(data, need_images)
    required = learn == "required"
    # Nothing is known to be held out from the detector behind a results file, so all of its images serve.
    from_file = usable is not None or among is not None
    splits = FreshSplits(folder, fitted, hold_out=not from_file or fitted is not None or required)
    train, tune, report = (name and splits.named(name) for name in (train, tune, report))

    def is_covered(name: str) -> bool:
        name = splits.stored_name(name)
        return (among is None or name in among) and (usable is None or usable(folder.peek(name)))

    def is_usable(name: str) -> bool:
        return name != train and splits.offers(name) and is_covered(name) and splits.has_objects(name)

    wanted_report = report
    report = report or next((name for name in ("test", "val") if name != tune and is_usable(name)), None)
    holds_out_val = required and splits.source not in (None, *HELD_OUT_SPLITS) and not splits.has_val
    if not tune and (is_usable("val") or (holds_out_val and report == "test" and not train)):
        tune = "val"
    names = list(dict.fromkeys(name for name in (tune, report) if name))
    if not names:
        names = [name for name in folder.splits if is_covered(name)][:1] if from_file else []
    parts = [splits.load(name) for name in names or [splits.source or folder.choose(None)]]
    tuning, reporting = _apart(parts[0], parts[1], bool(wanted_report)) if parts[1:] else (parts[0], None)

    pool = train or (splits.source if learn and splits.source and is_covered(splits.source) else None)
    learning = _without(folder.load(pool), tuning, reporting) if pool else None
    if learning is not None and not has_objects(learning):
        learning = None
    if learning is None and (required or train):
        learning, tuning = _divide_aloud(tuning, folder)
    for purpose, part in [("tune", tuning), ("report", reporting)]:
        if part is not None and not has_objects(part):
            raise UserError(
                f"No labelled object to {purpose} on in {len(part.images)} images of {part.split!r}. "
                "Give more images, or name other splits with --tune-split and --split."
            )
    return Plan(learning, tuning, reporting)


def remover_images(plan: Plan, most: int) -> list[Dataset]:
    """The images for a duplicate remover to learn on, and those to check it on.

    Every fourth tuning image is for checking. Learning takes at most `most` evenly spaced images of `train`,
    or else of the other tuning images. Half of a lone split is then left for an ablation to report on.
    """
    tuning = plan.tuning if plan.train or plan.reporting else halve(plan.tuning)[0]
    is_checked = folds(tuning, 4) == 0
    pool = plan.train or select(tuning, ~is_checked)
    if not has_objects(pool):
        raise UserError(
            f"No image of {pool.split!r} is left to learn on: all are kept to check or report on."
        )
    count = min(most, len(pool.images))
    return [pool.subset(i * len(pool.images) // count for i in range(count)), select(tuning, is_checked)]


def _without(dataset: Dataset, *others: Dataset | None) -> Dataset:
    barred = [image for other in others if other is not None for image in other.images]
    shared = are_among(dataset.images, barred)
    if shared.any() and not shared.all():
        logger.info("%d images of %r are left out, as a later part holds them.", shared.sum(), dataset.split)
    return select(dataset, ~shared)


def _apart(tuning: Dataset, reporting: Dataset, keep_both: bool) -> tuple[Dataset, Dataset | None]:
    """`tuning` without the pictures of `reporting`; or one split alone, where the other only repeats it."""
    repeats = holds_all(tuning.images, reporting.images)
    if keep_both or not repeats:
        own = _without(tuning, reporting)
        if has_objects(own) or not has_objects(tuning):
            return own, reporting
    logger.warning("%r and %r hold the same pictures, so they count as one.", tuning.split, reporting.split)
    return (tuning if repeats and not keep_both else reporting), None


def _divide_aloud(dataset: Dataset, folder: DatasetFolder) -> tuple[Dataset, Dataset]:
    train, val = divide(dataset)
    logger.warning(
        "%s has no separate splits to train and to validate on, so its split %r is divided by file name, the "
        "same way in every run: %d images for training, %d for validation.",
        *(folder.path, dataset.split, len(train.images), len(val.images)),
    )
    return train, val
