"""From a path to checked datasets."""

import logging
import os
from pathlib import Path

from softer_iou.data.checks import Checker
from softer_iou.data.formats import open_dataset
from softer_iou.data.labels import Reader
from softer_iou.data.leakage import keep_apart, training_choices
from softer_iou.data.problems import Problems, describe
from softer_iou.data.records import Dataset
from softer_iou.data.splits import choose_split, divide, in_order
from softer_iou.errors import UserError

logger = logging.getLogger(__name__)


def list_splits(path: str | Path) -> list[str]:
    """The names of a dataset's splits; `["all"]` where it has none."""
    _, reader, _ = _open(path)
    return in_order(reader.splits)


def load_dataset(path: str | Path, split: str | None = None, *, need_images: bool = True) -> Dataset:
    """Read and check one split: by default `val`, or the only one.

    Raises a `UserError` with the fatal problems, and logs one warning with the others. Without
    `need_images`, an image may be absent if its labels state its size, which is enough for scoring.
    """
    path, reader, problems = _open(path)
    if problems.errors and (split or "val") not in reader.splits:  # it may be the file that cannot be read
        raise _refusal(path, problems)
    split = choose_split(split, in_order(reader.splits), path)
    dataset = Checker(reader, problems, need_images).dataset(split)
    if not dataset.images and not problems.errors:
        problems.error(path, "split without images; add some, or choose another split", split)
    _report(path, problems)
    return dataset


def load_training_splits(path: str | Path) -> tuple[Dataset, Dataset]:
    """Checked (train, val) with no image in common.

    Training takes `train`, else `trainval`, else the only split besides `val` and `test`, without the
    images that `val` or `test` also hold. Where there is no `val` of its own, a fifth is held out.
    """
    path, reader, problems = _open(path)
    choices = training_choices(in_order(reader.splits))
    if len(choices) > 1:
        cause = "no split to train on; name one `train`, or give its label file or folder as the path"
        problems.error(path, cause, ", ".join(choices))
        raise _refusal(path, problems)
    checker = Checker(reader, problems)
    train, has_val = _for_training(checker.dataset(choices[0]), path, reader, problems)
    val = checker.dataset("val") if has_val else None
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


def check_dataset(path: str | Path) -> tuple[list[Dataset], Problems]:
    """Every split, as far as it can be read, and every problem that loading or training would meet."""
    path, problems = _absolute(path), Problems()
    reader = open_dataset(path, problems)
    if reader is None:
        return [], problems
    checker = Checker(reader, problems)
    datasets = {split: checker.dataset(split) for split in in_order(reader.splits)}
    _for_training(datasets[training_choices(list(datasets))[0]], path, reader, problems)
    return list(datasets.values()), problems


def _for_training(train: Dataset, path: Path, reader: Reader, problems: Problems) -> tuple[Dataset, bool]:
    train, has_val = keep_apart(train, reader, problems)
    if not problems.errors and all(image.crowd.all() for image in train.images):
        problems.error(path, "no objects to train on; see that the label files match the images", train.split)
    return train, has_val


def _open(path: str | Path) -> tuple[Path, Reader, Problems]:
    path, problems = _absolute(path), Problems()
    reader = open_dataset(path, problems)
    if reader is None:
        raise _refusal(path, problems)
    return path, reader, problems


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (`resolve` would follow links)


def _refusal(path: Path, problems: Problems) -> UserError:
    return UserError(f"The dataset {path} cannot be used.\n{describe(problems.errors, per_cause=20)}")


def _report(path: Path, problems: Problems) -> None:
    if problems.errors:
        raise _refusal(path, problems)
    if problems.warnings:
        logger.warning("In the dataset %s:\n%s", path, describe(problems.warnings, per_cause=5))
