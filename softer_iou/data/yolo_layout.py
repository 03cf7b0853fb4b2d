"""A YOLO dataset's class names and splits: Ultralytics' YAML file, Darknet's `.data` file, or neither."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from softer_iou.data.folders import Folders, path_parts
from softer_iou.data.labels import BAD_FILE, class_name, read_lines
from softer_iou.data.problems import Problems
from softer_iou.data.splits import plain_split

MAX_CLASSES = 100_000

_NAME_FILES = ("classes.txt", "labels.txt", "names.txt", "_darknet.labels")


@dataclass
class Layout:
    """What the description `file` says; without one, `file` is the dataset's folder."""

    file: Path
    bases: list[Path]  # what the paths in `splits` are relative to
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
        return len(file.parts), file.suffix.lower() == ".data", file.stem.lower() not in ("data", "dataset")

    layout = min(layouts, key=rank, default=Layout(root, [root]))
    for other in layouts:
        if rank(other) == rank(layout) and (other.names, other.splits, other.bases) != (
            layout.names,
            layout.splits,
            layout.bases,
        ):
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


def _ultralytics(file: Path, folders: Folders, problems: Problems) -> Layout | None:
    content = file.read_bytes()
    try:
        # The base loader builds only strings, lists and dicts, so a class named `no` or `007` keeps its name.
        document = yaml.load(content, yaml.BaseLoader)
        if not isinstance(document, dict) or not ("names" in document or {"nc", "train"} <= document.keys()):
            return None
        home, parts = file.parent, path_parts(path := _texts(document, "path", "")[0])
        bases = [folders.locate(path, [home]), home, folders.find(home.parent, parts) if parts else None]
        layout = Layout(
            file, list(filter(None, bases)), _yaml_names(document), has_keypoints="kpt_shape" in document
        )
        for key in document:
            if (split := plain_split(key)) and (sources := _texts(document, key)):
                layout.splits[split] = sources
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if b"names" in content:
            problems.error(file, BAD_FILE, " ".join(str(error).split()))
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
    layout = Layout(file, list(file.parents[: 2 if file.parent.name.lower() in ("cfg", "data") else 1]))
    if names := folders.locate(settings["names"], layout.bases):
        layout.names = _names_in(names, problems)
    else:
        problems.error(file, "class list that is missing; restore it or correct the path", settings["names"])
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
