"""Naming splits."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from softer_iou.data.folders import fold
from softer_iou.errors import UserError

WHOLE = "all"
OUTSIDE = "other"

_USUAL = ("train", "val", "test", "trainval")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[_-]?val)|(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)"
    r"|(?P<test>test(?:ing)?))(?:set)?(?![a-z])"
)


def usual_name(name: str) -> str | None:
    """The usual split that a name such as `Validation` or `instances_val2017` stands for, if any."""
    matches = list(_SPLIT_WORD.finditer(name.lower()))
    return matches[-1].lastgroup if matches else None


def plain_split(name: str) -> str | None:
    """Like `usual_name`, for a name that says nothing more, except perhaps a year."""
    match = _SPLIT_WORD.fullmatch(name.lower().rstrip("0123456789"))
    return match.lastgroup if match else None


def folder_splits(folders: Iterable[Path], root: Path, classes: Iterable[str]) -> dict[Path, str | None]:
    """The split that each of a dataset's folders stands for, by its name or that of one above it.

    `train` among `bus`, `car` and the like is a class, and no split. Within a split's folder, only several
    split names side by side divide it again.
    """
    paths = {folder: folder.parts[len(root.parts) :] for folder in folders}
    children: dict[tuple[str, ...], set[str]] = {}
    for parts in paths.values():
        for depth, name in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(name)
    class_names = set(map(fold, classes))
    named = {parent: _splits_among(names, class_names) for parent, names in children.items()}
    result: dict[Path, str | None] = dict.fromkeys(paths)
    for folder, parts in paths.items():
        for depth, name in enumerate(parts):
            siblings = named[parts[:depth]]
            if name in siblings and (result[folder] is None or len(set(siblings.values())) > 1):
                result[folder] = siblings[name]
    return result


def _splits_among(siblings: set[str], classes: set[str]) -> dict[str, str]:
    splits = {name: split for name in siblings if (split := usual_name(name))}
    others = siblings - splits.keys()
    if classes & set(map(fold, others)) or (len(others) > 1 and set(splits.values()) == {"train"}):
        return {name: split for name, split in splits.items() if fold(name) not in {"train", *classes}}
    return splits


def without_splits(name: str) -> str:
    """`name` with a star for each word that names a split, so that two splits' files compare equal."""
    return _SPLIT_WORD.sub("*", name.lower())


def name_splits(names: Sequence[str]) -> list[str]:
    """Shorten each name to its usual one, except where two would become the same."""
    usual = [usual_name(name) for name in names]
    return [
        short if short and usual.count(short) == 1 else name for name, short in zip(names, usual, strict=True)
    ]


def group_by_folder(files: Iterable[Path], root: Path, classes: Iterable[str]) -> dict[str, list[Path]]:
    """Files by the split that their folder stands for."""
    by_folder: dict[Path, list[Path]] = {}
    for file in files:
        by_folder.setdefault(file.parent, []).append(file)
    named = folder_splits(by_folder, root, classes)
    rest = OUTSIDE if any(named.values()) else WHOLE
    groups: dict[str, list[Path]] = {}
    for folder, members in by_folder.items():
        groups.setdefault(named[folder] or rest, []).extend(members)
    return groups


def in_order(splits: Iterable[str]) -> list[str]:
    """train, val, test and trainval, then the others by name."""
    return sorted(splits, key=lambda name: (_USUAL.index(name) if name in _USUAL else len(_USUAL), name))


def choose_split(wanted: str | None, splits: Sequence[str], path: Path) -> str:
    """The split that `wanted` names, in any of its spellings; by default `val`, or the only one."""
    if wanted is None and len(splits) == 1:
        return splits[0]
    name = wanted or "val"
    for candidate in (name, name.lower(), plain_split(name)):
        if candidate and candidate in splits:
            return candidate
    raise UserError(f"{path} has no split {name!r}. Choose one with --split: {', '.join(splits)}.")
