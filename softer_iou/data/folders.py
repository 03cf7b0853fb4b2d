"""Finding a dataset's files, whichever system wrote their names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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


def join(base: Path, written: str) -> Path:
    """Where a path from any system points when it is read from `base`, whether or not anything is there."""
    is_absolute = re.match(r"[/\\]|[A-Za-z]:[/\\]", written)
    return Path(
        os.path.normpath((Path(base.anchor) if is_absolute else base) / "/".join(path_parts(written)))
    )


def tails(parts: Sequence[str]) -> list[Sequence[str]]:
    """The endings of a path that never step up, longest first, down to the empty one."""
    endings = [parts[start:] for start in range(len(parts) + 1)[-_LONGEST_TAIL:]]
    return [ending for ending in endings if ".." not in ending]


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
            names = self._listing(base).get(fold(part), [])
            if part not in names and len(names) != 1:
                return None
            base = base / (part if part in names else names[0])
        return base

    def existing(self, path: Path) -> Path | None:
        """`find`, for an absolute path."""
        for start in (path, *path.parents):
            if os.path.exists(start):  # noqa: PTH110 (this one never raises)
                return self.find(start, path.parts[len(start.parts) :])
        return None

    def locate(
        self, names: Iterable[str], places: Sequence[Sequence[Path]], guesses: Sequence[Path] = ()
    ) -> dict[str, Path]:
        """The images that one label file names, for those that are there.

        The paths of the machine that made the labels still work once the dataset has moved, since a path is
        matched by its longest tail. Names that share a folder are placed together, so that an image which is
        missing from its folder is never taken from another one.

        Args:
            names: The paths as they are written.
            places: Groups of folders that the paths may start from, likeliest first.
            guesses: Further folders. One counts only for a whole path that no other guess holds.
        """
        by_folder = defaultdict(list)
        for name in names:
            by_folder[name[: max(name.rfind("/"), name.rfind("\\")) + 1]].append(name)
        bases = [base for place in places for base in place]
        found: dict[str, Path] = {}
        moved: set[Sequence[str]] = set()  # where the dataset was when its labels were written
        for folder, members in by_folder.items():
            parts = tuple(path_parts(folder))
            here, dropped = self._by_tail(parts, members, places)
            found |= here
            if here and dropped:
                moved.add(parts[:dropped])
        for folder, members in by_folder.items():
            parts = tuple(path_parts(folder))
            if found.keys().isdisjoint(members) and not any(parts[: len(old)] == old for old in moved):
                as_written = [self.existing(join(base, folder)) for base in bases]
                found |= self._files_in(as_written, members) or self._files_in(
                    [self.find(guess, parts) for guess in guesses], members, unique=True
                )
        return found

    def children(self, folder: Path) -> list[Path]:
        """What lies directly in `folder`, by name."""
        names = sorted(name for same in self._listing(folder).values() for name in same)
        return [folder / name for name in names if not _is_debris(name)]

    def _by_tail(
        self, parts: Sequence[str], names: Sequence[str], places: Sequence[Sequence[Path]]
    ) -> tuple[dict[str, Path], int]:
        """The files in the longest tail of a folder's path that is here, and how many parts that drops."""
        for tail in tails(parts):
            is_here = False
            for place in places:
                folders = list(filter(None, (self.find(base, tail) for base in place)))
                if found := self._files_in(folders, names):
                    return found, len(parts) - len(tail)
                is_here |= any(map(self._is_for_images, folders))
            if is_here:
                break
        return {}, 0

    def _files_in(
        self, folders: Sequence[Path | None], names: Sequence[str], unique: bool = False
    ) -> dict[str, Path]:
        found = {}
        for name in names:
            last = path_parts(name)[-1:]
            files = [file for folder in folders if folder and last and (file := self.find(folder, last))]
            if files and (len(files) == 1 or not unique):
                found[name] = files[0]
        return found

    def _is_for_images(self, folder: Path) -> bool:
        names = self._listing(folder)
        return any(is_image(Path(name)) for name in names) if names else folder.is_dir()

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for entry in folder.iterdir() if os.path.isdir(folder) else ():  # noqa: PTH112 (likewise)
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
