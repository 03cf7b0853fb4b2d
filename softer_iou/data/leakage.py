"""Choosing the training images so that none of them is validated or tested on."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from softer_iou.data.labels import Reader
from softer_iou.data.problems import Problems
from softer_iou.data.records import Dataset


def training_choices(splits: Sequence[str]) -> list[str]:
    """The splits with the best claim to be trained on; more than one means that the set does not say."""
    for name in ("train", "trainval"):
        if name in splits:
            return [name]
    return [name for name in splits if name not in ("val", "test")] or list(splits)


def keep_apart(train: Dataset, reader: Reader, problems: Problems) -> tuple[Dataset, bool]:
    """`train` without the images of `val` and `test`, and whether `val` is then fit to validate on.

    A split that holds every training image is the same set under another name, and takes nothing away.
    """
    leaked: set[int] = set()
    has_val = False
    for split in ("val", "test"):
        if split == train.split or split not in reader.splits:
            continue
        paths = [entry.path for entry in reader.read(split, Problems()) if entry.found]
        shared = _shared(train, paths)
        if shared and len(shared) == len(train.images):
            cause = "split that holds all the training images, so that its scores say nothing of new ones"
            problems.warn(train.images[0].path.parent, cause, split)
            continue
        has_val |= split == "val"
        leaked.update(shared)
        for index in shared:
            cause = f"image in both `{train.split}` and `{split}`; left out of training"
            problems.warn(train.images[index].path, cause)
    return train.subset(index for index in range(len(train.images)) if index not in leaked), has_val


def _shared(dataset: Dataset, others: Iterable[Path]) -> list[int]:
    """The indices of the images that are among `others`, themselves or as a copy of the same name."""
    by_name = defaultdict(list)
    for path in others:
        by_name[path.name].append(path)
    return [
        index
        for index, image in enumerate(dataset.images)
        if any(
            other == image.path or (other.is_file() and filecmp.cmp(other, image.path, shallow=False))
            for other in by_name.get(image.path.name, ())
        )
    ]
