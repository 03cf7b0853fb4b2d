"""Keeping images out of training: those of `val` and `test`, a fifth of a lone split, or a fold."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from softer_iou.data.identity import Image, are_among, copy_groups, photograph_name
from softer_iou.data.labels import Reader
from softer_iou.data.problems import Problems
from softer_iou.data.records import Dataset, ImageRecord
from softer_iou.errors import UserError

HELD_OUT_SPLITS = ("val", "test")
VAL_SHARE = 0.2


def select(dataset: Dataset, wanted: np.ndarray) -> Dataset:
    """The images for which `wanted` is true."""
    return dataset.subset(np.flatnonzero(wanted).tolist())


def has_objects(dataset: Dataset) -> bool:
    """Whether any object counts in scoring, as crowds and `difficult` ones do not."""
    return not all((image.crowd | image.difficult).all() for image in dataset.images)


def training_choices(splits: Sequence[str]) -> list[str]:
    """The splits with the best claim to be trained on; more than one means that the set does not say."""
    for name in ("train", "trainval"):
        if name in splits:
            return [name]
    return [name for name in splits if name not in HELD_OUT_SPLITS] or list(splits)


def holds_all(split: Sequence[Image], train: Sequence[Image]) -> bool:
    """Whether `split` holds every training image, and so is the same set under another name."""
    return bool(train) and bool(are_among(train, split).all())


def keep_apart(train: Dataset, reader: Reader, problems: Problems) -> tuple[Dataset, bool]:
    """`train` without the pictures of `val` and `test`, and whether `val` is then fit to validate on.

    A split that holds every training image takes nothing away.
    """
    leaked = np.zeros(len(train.images), bool)
    has_val = False
    for split in HELD_OUT_SPLITS:
        if split == train.split or split not in reader.splits:
            continue
        shared = are_among(train.images, [entry for entry in reader.read(split, Problems()) if entry.found])
        if len(shared) and shared.all():
            cause = "split that holds all the training images, so that its scores say nothing of new ones"
            problems.warn(train.images[0].path.parent, cause, split)
            continue
        has_val |= split == "val"
        leaked |= shared
        for image in select(train, shared).images:
            problems.warn(image.path, f"image in both `{train.split}` and `{split}`; left out of training")
    return select(train, ~leaked), has_val


def _name_key(image: ImageRecord) -> bytes:
    return hashlib.sha256(photograph_name(image.path).encode(errors="replace")).digest()


def fifth_by_name(dataset: Dataset) -> np.ndarray:
    """Whether each image is in the fifth that a hash of the file names picks, alike on every machine."""
    keys = [_name_key(image) for image in dataset.images]
    # Images with and without objects are divided apart, so that even a tiny set has objects on both sides.
    labelled = {key for key, image in zip(keys, dataset.images, strict=True) if len(image.boxes)}
    background = set(keys) - labelled
    held_out = {
        *sorted(labelled)[: max(1, round(VAL_SHARE * len(labelled)))],
        *sorted(background)[: round(VAL_SHARE * len(background))],
    }
    return np.array([key in held_out for key in keys], dtype=bool)


def divide(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """(train, val): `val` is the fifth that the file names pick, with every copy of its pictures."""
    groups = copy_groups(dataset.images)
    held_out = np.isin(groups, groups[fifth_by_name(dataset)])
    train, val = select(dataset, ~held_out), select(dataset, held_out)
    if not any(len(image.boxes) for image in train.images):
        raise UserError(
            "Training needs at least two images with objects that are not copies of each other, as one is "
            "held out for validation."
        )
    return replace(train, split="train"), replace(val, split="val")


def halve(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Two halves with no picture in common, the same on every run."""
    in_first = folds(dataset, 2) == 0
    return select(dataset, in_first), select(dataset, ~in_first)


def folds(dataset: Dataset, count: int = 5) -> np.ndarray:
    """Each image's fold for cross-validation, from 0 to `count` - 1, the same on every run and machine.

    Copies of a picture share a fold. Pictures are dealt out, most objects first, to the fold with the fewest
    objects so far. With fewer pictures than `count`, the last folds stay empty.
    """
    groups = copy_groups(dataset.images)
    objects = np.bincount(groups, [(~(image.crowd | image.difficult)).sum() for image in dataset.images])
    sizes = np.bincount(groups)
    fold_of = np.zeros(len(sizes), np.int64)
    fold_objects, fold_sizes = np.zeros(count), np.zeros(count)
    for group in sorted(np.unique(groups), key=lambda g: (-objects[g], _name_key(dataset.images[g]))):
        fold = np.lexsort((fold_sizes, fold_objects))[0] if objects[group] else fold_sizes.argmin()
        fold_of[group] = fold
        fold_objects[fold] += objects[group]
        fold_sizes[fold] += sizes[group]
    return fold_of[groups]
