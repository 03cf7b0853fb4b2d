"""A YOLO dataset's class names and splits: Ultralytics' YAML file, Darknet's `.data` file, or neither."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from softer_iou.data.folders import Folders, join, path_parts, tails
from softer_iou.data.labels import BAD_FILE, class_name, read_lines
from softer_iou.data.problems import Problems
from softer_iou.data.splits import plain_split, usual_name
from softer_iou.files import load_yaml

MAX_CLASSES = 100_000

_DESCRIPTIONS = ("data", "dataset")
_NAME_FILES = ("classes.txt", "labels.txt", "names.txt", "_darknet.labels")


@dataclass
class Layout:
    """What the description `file` says; without one, `file` is the dataset's folder."""

    file: Path
    start: Path  # what the description says that the paths in `splits` are relative to
    homes: list[Path]  # the folders that the user named, by giving them or the description in them
    names: tuple[str, ...] = ()
    splits: dict[str, list[str]] = field(default_factory=dict)  # image folders or list files, as written
    has_keypoints: bool = False


def read_layout(root: Path, files: Sequence[Path], folders: Folders, problems: Problems) -> Layout:
    """The layout that the outermost description among `files` gives, or else the names files alone."""
    layouts = [
        layout
        for suffixes, read in (((".yaml", ".yml"), _ultralytics), ((".data",), _darknet))
        for file in files
        if file.suffix.lower() in suffixes and (layout := read(file, folders, problems))
    ]

    def rank(layout: Layout) -> tuple[int, bool, bool]:
        file = layout.file
        return len(file.parts), file.suffix.lower() == ".data", file.stem.lower() not in _DESCRIPTIONS

    layout = min(layouts, key=rank, default=Layout(root, root, []))
    layout.homes = list(dict.fromkeys([*layout.homes, root]))
    for other in layouts:
        differs = (other.names, other.splits, other.start) != (layout.names, layout.splits, layout.start)
        if rank(other) == rank(layout) and differs:
            cause = "two descriptions of the dataset; give the one to use as the path"
            problems.error(layout.file, cause, str(other.file))
    if not layout.names:
        lists = [
            file for file in files if file.suffix.lower() == ".names" or file.name.lower() in _NAME_FILES
        ]
        for file in lists:
            names = _names_in(file, problems)
            layout.names = layout.names or names
            if names and names != layout.names:
                problems.error(file, "class lists that differ; keep the right one", f"and {lists[0]}")
    return layout


def locate_sources(layout: Layout, folders: Folders, is_labelled: Callable[[Path], bool]) -> dict[str, Path]:
    """Where each path in `layout.splits` is, or would be if it were there.

    A dataset that was moved or copied still names its old place. So a path that leads out of `layout.homes`
    is matched there by its longest tail, and all other paths into that old place then follow it.
    """
    targets = {written: join(layout.start, written) for each in layout.splits.values() for written in each}
    at_home = {each for each in targets.values() if any(map(each.is_relative_to, layout.homes))}
    taken = set(filter(None, map(folders.existing, at_home)))
    # Where some paths are right as they stand, another one that is missing was lost, and has not moved.
    strays = [each for each in dict.fromkeys(targets.values()) if not (taken and each in at_home)]
    moves: dict[Path, Path] = {}
    for target in strays:
        for tail, home in product(tails(target.parts[1:])[:-1], layout.homes):
            old, copy = target.parents[len(tail) - 1], folders.find(home, tail)
            drops_split = plain_split(old.name) and not any(map(usual_name, tail))
            if (
                copy
                and copy not in taken
                and not drops_split
                and (is_labelled(copy) or not folders.existing(target))
            ):
                moves.setdefault(old, home)
                taken.add(copy)
                break
    for written, target in targets.items():
        moved = [new / target.relative_to(old) for old, new in moves.items() if target.is_relative_to(old)]
        if moved and target in strays:
            targets[written] = next(filter(folders.existing, moved), moved[0])
    return {written: folders.existing(target) or target for written, target in targets.items()}


def _ultralytics(file: Path, folders: Folders, problems: Problems) -> Layout | None:
    content = file.read_bytes()
    try:
        document = load_yaml(content, "it", as_text=True)
        if not isinstance(document, dict) or not ("names" in document or {"nc", "train"} <= document.keys()):
            if not document and file.stem.lower() in _DESCRIPTIONS:
                raise ValueError("it is empty")
            return None
        home, path = file.parent, _texts(document, "path", "")[0]
        # Ultralytics looks from where it runs, and then in a `datasets` folder there or beside it.
        starts = [
            join(base, path) for base in (home, home / "datasets", home.parent / "datasets", home.parent)
        ]
        start = next(filter(None, map(folders.existing, starts)), starts[0])
        layout = Layout(file, start, [home], _yaml_names(document), has_keypoints="kpt_shape" in document)
        for key in document:
            if (split := plain_split(key)) and (sources := _texts(document, key)):
                layout.splits[split] = sources
    except ValueError as error:
        if b"names" in content or file.stem.lower() in _DESCRIPTIONS:
            problems.error(file, BAD_FILE, str(error))
        return None
    return layout


def _texts(document: dict[str, Any], key: str, *default: str) -> list[str]:
    """The path or paths under `key`."""
    value = document.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"`{key}` must be a path or a list of paths")
    return [each for each in values if each.lower() not in ("", "~", "null", "none")] or list(default)


def _yaml_names(document: dict[str, Any]) -> tuple[str, ...]:
    names, stated = document.get("names"), _texts(document, "nc", "")[0]
    if stated and not (stated.isdecimal() and int(stated) <= MAX_CLASSES):
        raise ValueError(f"`nc` must be the number of classes, at most {MAX_CLASSES:,}")
    if not names:
        return tuple(map(str, range(int(stated or 0))))
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise ValueError(f"the keys of `names` must be 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list):
        raise ValueError("`names` must be a list, such as [cat, dog], or map indices to names")
    if stated and int(stated) != len(names):
        raise ValueError(f"`nc` is {stated}, but there are {len(names)} names")
    return _distinct(names)


def _darknet(file: Path, folders: Folders, problems: Problems) -> Layout | None:
    pairs = (line.partition("=") for _, line in read_lines(file, problems) if not line.startswith("#"))
    settings = {key.strip().lower(): value.strip() for key, _, value in pairs}
    if "names" not in settings:
        return None
    # Paths are relative to where Darknet ran, which is usually just above its `cfg` or `data` folder.
    homes = list(file.parents[: 2 if file.parent.name.lower() in ("cfg", "data") else 1])
    layout, written = Layout(file, homes[-1], homes), settings["names"]
    inside = [folders.find(home, tail) for tail in tails(path_parts(written))[:-1] for home in homes]
    if names := next(filter(None, inside), None) or folders.existing(join(layout.start, written)):
        layout.names = _names_in(names, problems)
    else:
        problems.error(file, "class list that is missing; restore it or correct the path", written)
    layout.splits = {
        split: [value] for key, value in settings.items() if value and (split := plain_split(key))
    }
    return layout


def _names_in(file: Path, problems: Problems) -> tuple[str, ...]:
    try:
        return _distinct([line for _, line in read_lines(file, problems)])
    except ValueError as error:
        problems.error(file, BAD_FILE, str(error))
        return ()


def _distinct(written: Sequence[Any]) -> tuple[str, ...]:
    names: dict[str, int] = {}
    for index, name in enumerate(map(class_name, written)):
        if names.setdefault(name, index) != index:
            raise ValueError(f"classes {names[name]} and {index} are both named {name!r}")
    if not names:
        raise ValueError("no class names")
    return tuple(names)
