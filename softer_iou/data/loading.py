"""From a path to checked datasets."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from softer_iou.data.checks import Checker
from softer_iou.data.folders import fold
from softer_iou.data.formats import open_dataset
from softer_iou.data.problems import Problems, describe
from softer_iou.data.records import Dataset
from softer_iou.data.splits import choose_split, divide, in_order
from softer_iou.errors import UserError

logger = logging.getLogger(__name__)


def list_splits(path: str | Path) -> list[str]:
    """The names of a dataset's splits; `["all"]` where it has none."""
    return in_order(open_dataset(_absolute(path), Problems()).splits)


def load_dataset(path: str | Path, split: str | None = None, *, need_images: bool = True) -> Dataset:
    """Read and check one split: by default `val`, or the only one.

    Raises a `UserError` with the fatal problems, and logs one warning with the others. Without
    `need_images`, an image may be absent if its labels state its size, which is enough for scoring.
    """
    path, problems = _absolute(path), Problems()
    reader = open_dataset(path, problems)
    if problems.errors:  # the wanted split may be the file that cannot be read
        _report(path, problems)
    split = choose_split(split, in_order(reader.splits), path)
    dataset = Checker(reader, problems, need_images).dataset(split)
    if not dataset.images and not problems.errors:
        problems.error(path, "split without images; add some, or choose another split", split)
    _report(path, problems)
    return dataset


def load_training_splits(path: str | Path) -> tuple[Dataset, Dataset]:
    """Checked (train, val) with no image in common.

    Training takes `train`, else `trainval`, else the only split besides `val` and `test`, without the
    images that `val` or `test` also hold. Where that leaves no `val` of its own, a fifth is held out.
    """
    path, problems = _absolute(path), Problems()
    reader = open_dataset(path, problems)
    splits = in_order(reader.splits)
    choices = [name for name in ("train", "trainval") if name in splits][:1]
    choices = choices or [name for name in splits if name not in ("val", "test")] or splits
    if len(choices) > 1:
        _report(path, problems)
        raise UserError(f"{path} has the splits {', '.join(splits)}. Name the one to train on `train`.")
    checker = Checker(reader, problems)
    train = checker.dataset(choices[0])
    val = checker.dataset("val") if "val" in splits and train.split != "val" else None
    if val is not None and not _unshared(train, [image.path for image in val.images]):
        val = None  # it holds the whole training set
    held_out = [image.path for image in val.images] if val else []
    if "test" in splits and train.split != "test":
        test = _test_images(path, reader, problems)
        held_out += test if _unshared(train, test) else []
    kept = _unshared(train, held_out)
    for index in sorted(set(range(len(train.images))) - set(kept)) if train.split != "trainval" else ():
        problems.warn(train.images[index].path, _LEAK)
    train = train.subset(kept)
    if not problems.errors and not any((~image.crowd).any() for image in train.images):
        problems.error(path, "no objects to train on; see that the label files match the images", train.split)
    _report(path, problems)
    if val is None or not val.images:
        whole = train.split
        train, val = divide(train)
        logger.warning(
            "%s has no validation split of its own, so its split %r is divided by file name, the same way "
            "in every run: %d images for training, %d for validation.",
            *(path, whole, len(train.images), len(val.images)),
        )
    return train, val


_LEAK = "image that is also in `val` or `test`; left out of training"


def _test_images(path, reader, problems):
    return [entry.path for entry in reader.read("test")]


def _unshared(dataset: Dataset, others: Sequence[Path]) -> list[int]:
    """The indices of the images that are none of `others`."""
    paths = set(others)
    return [index for index, image in enumerate(dataset.images) if image.path not in paths]


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (`resolve` would follow links)


def _report(path: Path, problems: Problems) -> None:
    if problems.errors:
        raise UserError(f"The dataset {path} cannot be used.\n{describe(problems.errors, per_cause=20)}")
    if problems.warnings:
        logger.warning("In the dataset %s:\n%s", path, describe(problems.warnings, per_cause=5))
