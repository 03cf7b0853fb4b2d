"""Finding a dataset's files, whichever system wrote their names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from softer_iou.data.images import IMAGE_SUFFIXES
from softer_iou.errors import UserError

MAX_FILES = 5_000_000

_LONGEST_TAIL = 64


def fold(name: str) -> str:
    """A name without the differences that Windows and macOS ignore: letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def path_parts(written: str) -> list[str]:
    """The components of a path that was written with either kind of slash."""
    return [part for part in written.replace("\\", "/").split("/") if part not in ("", ".")]


class Folders:
    """Look-ups in the file system that list each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def walk(self, root: Path) -> list[Path]:
        """The files under `root` in a fixed order, through links, without hidden files and zip debris."""
        files = []
        for file in _walk(root, ()):
            files.append(file)
            if len(files) > MAX_FILES:
                raise UserError(f"{root} holds more than {MAX_FILES:,} files. Name the dataset's own folder.")
        return files

    def find(self, base: Path, parts: Sequence[str]) -> Path | None:
        """`base/parts...` if it exists; a name matches exactly, or else as the only one that folds alike."""
        for part in parts:
            if part == "..":
                base = base.parent
                continue
            names = self._listing(base).get(fold(part), [])
            if part not in names and len(names) != 1:
                return None
            base = base / (part if part in names else names[0])
        return base

    def locate(self, written: str, bases: Sequence[Path]) -> Path | None:
        """What a path in a label file means here: the longest tail of it that exists under one of `bases`.

        So the paths of the machine that made the labels still work once the dataset has moved. An absolute
        path that exists counts as it stands.
        """
        parts = path_parts(written)
        if Path(written).is_absolute() and os.path.exists(written):  # noqa: PTH110 (this one never raises)
            return Path(written)
        tails = [parts[start:] for start in range(len(parts))[-_LONGEST_TAIL:]] or [[]]
        return next(filter(None, (self.find(base, tail) for tail in tails for base in bases)), None)

    def children(self, folder: Path) -> list[Path]:
        """What lies directly in `folder`, by name."""
        names = sorted(name for same in self._listing(folder).values() for name in same)
        return [folder / name for name in names if not _is_debris(name)]

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for entry in folder.iterdir() if folder.is_dir() else ():
                self._listings[folder][fold(entry.name)].append(entry.name)
        return self._listings[folder]


def _is_debris(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "lost+found")


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):  # a link back up
        return
    with os.scandir(folder) as entries:
        listing = sorted((entry.name, entry.is_dir()) for entry in entries)
    for name, is_folder in listing:
        if _is_debris(name):
            continue
        if is_folder:
            yield from _walk(folder / name, (*above, real))
        else:
            yield folder / name
