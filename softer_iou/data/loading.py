"""From a path to checked datasets."""

import logging
import os
from pathlib import Path

from softer_iou.data.checks import Checker
from softer_iou.data.formats import open_dataset
from softer_iou.data.holdout import keep_apart, training_choices
from softer_iou.data.images import FULL_RANGE, find_white_level
from softer_iou.data.labels import LabelledImage, Reader
from softer_iou.data.problems import Problem, Problems, describe
from softer_iou.data.records import Dataset
from softer_iou.data.splits import choose_split, in_order
from softer_iou.errors import UserError

logger = logging.getLogger(__name__)


class DatasetFolder:
    """A dataset that is opened once, and whose splits are each read when they are first needed.

    Without `need_images`, an image may be absent if its labels state its size, which is enough for scoring.
    """

    def __init__(self, path: str | Path, need_images: bool = True) -> None:
        self.path, self.reader, self._problems = _open(path)
        self.splits = in_order(self.reader.splits)
        self._need_images = need_images
        self._entries: dict[str, list[LabelledImage]] = {}
        self._checked: dict[str, tuple[Dataset, Problems]] = {}
        self._said: set[Problem] = set()

    @classmethod
    def of(cls, data: "str | Path | DatasetFolder", need_images: bool = True) -> "DatasetFolder":
        """`data` itself if it is open already."""
        return data if isinstance(data, DatasetFolder) else cls(data, need_images)

    def choose(self, split: str | None) -> str:
        """The split that the user means: by default `val`, or the only one."""
        if self._problems.errors and (split or "val") not in self.splits:  # it may be the unreadable file
            raise _refusal(self.path, self._problems)
        return choose_split(split, self.splits, self.path)

    def entries(self, split: str) -> list[LabelledImage]:
        """The split's images as its labels list them. No image is opened, and no problem is reported."""
        if split not in self._entries:
            self._entries[split] = self.reader.read(split, Problems())
        return self._entries[split]

    def peek(self, split: str) -> Dataset:
        """The split as far as it can be read, with no problem reported."""
        if split not in self._checked:
            problems = Problems()
            problems.extend([*self._problems.errors, *self._problems.warnings])
            dataset = Checker(self.reader, problems, self._need_images).dataset(split)
            self._checked[split] = dataset, problems
        return self._checked[split][0]

    def is_damaged(self, split: str) -> bool:
        """Whether the split has a fatal problem."""
        self.peek(split)
        return bool(self._checked[split][1].errors)

    def load(self, split: str) -> Dataset:
        """The checked split. Raises a `UserError` with its fatal problems, and logs the others once."""
        dataset, problems = self.peek(split), self._checked[split][1]
        if not dataset.images and not problems.errors:
            problems.error(self.path, "split without images; add some, or choose another split", split)
        self._report(problems)
        return dataset

    def load_for_training(self) -> tuple[Dataset, bool]:
        """The checked training images, without those of `val` and `test`, and whether `val` is usable."""
        choices = training_choices(self.splits)
        if len(choices) > 1:
            cause = "no split to train on; name one `train`, or give its label file or folder as the path"
            self._problems.error(self.path, cause, ", ".join(choices))
            raise _refusal(self.path, self._problems)
        whole, problems = self.peek(choices[0]), self._checked[choices[0]][1]
        train, has_val = _for_training(whole, self.path, self.reader, problems)
        self._report(problems)
        return train, has_val and (self.is_damaged("val") or bool(self.peek("val").images))

    def _report(self, problems: Problems) -> None:
        if problems.errors:
            raise _refusal(self.path, problems)
        if new := [problem for problem in problems.warnings if problem not in self._said]:
            logger.warning("In the dataset %s:\n%s", self.path, describe(new, per_cause=5))
            self._said.update(new)


def list_splits(path: str | Path) -> list[str]:
    """The names of a dataset's splits; `["all"]` where it has none."""
    return DatasetFolder(path).splits


def load_dataset(path: str | Path, split: str | None = None, *, need_images: bool = True) -> Dataset:
    """Read and check one split: by default `val`, or the only one.

    Raises a `UserError` with the fatal problems, and logs one warning with the others. Without
    `need_images`, an image may be absent if its labels state its size, which is enough for scoring.
    """
    folder = DatasetFolder(path, need_images)
    return folder.load(folder.choose(split))


def check_dataset(path: str | Path) -> tuple[list[Dataset], Problems]:
    """Every split, as far as it can be read, and every problem that loading or training would meet."""
    path, problems = _absolute(path), Problems()
    reader = open_dataset(path, problems)
    if reader is None:
        return [], problems
    checker = Checker(reader, problems, thorough=True)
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


def learned_white_level(dataset: Dataset) -> int:
    """The white level for a run on `dataset` to store: 0 if it has no 16-bit image, and so sets none."""
    if dataset.white_level != FULL_RANGE or find_white_level((image.path for image in dataset.images), 0):
        return dataset.white_level
    return 0
