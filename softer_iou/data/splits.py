"""Naming splits."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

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


def split_of(folder: Path, root: Path) -> str | None:
    """The split that the innermost folder with such a name, below `root`, stands for."""
    return next(filter(None, map(usual_name, reversed(folder.parts[len(root.parts) :]))), None)


def name_splits(names: Sequence[str]) -> list[str]:
    """Shorten each name to its usual one, except where two would become the same."""
    usual = [usual_name(name) for name in names]
    return [
        short if short and usual.count(short) == 1 else name for name, short in zip(names, usual, strict=True)
    ]


def group_by_folder(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Files by the split that their folder stands for."""
    by_folder: dict[Path, list[Path]] = {}
    for file in files:
        by_folder.setdefault(file.parent, []).append(file)
    named = {folder: split_of(folder, root) for folder in by_folder}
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
