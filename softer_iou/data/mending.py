"""Writing a copy of a dataset in which some boxes have moved, and nothing else has changed."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from softer_iou.data.coco import mend_coco
from softer_iou.data.labels import Move
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.voc_xml import mend_voc
from softer_iou.data.yolo_rows import mend_yolo
from softer_iou.errors import UserError
from softer_iou.files import is_empty

_MENDERS = {"coco": mend_coco, "voc": mend_voc, "yolo": mend_yolo}
_YOLO_LISTS = (".yaml", ".yml", ".data", ".names", ".txt")  # files that may describe a YOLO dataset


def check_target(source: DatasetFolder, target: Path) -> None:
    """Raise UserError unless `target` can take a copy without touching the dataset or anything else."""
    if not (is_empty(target) if target.is_dir() else not target.exists()):
        raise UserError(f"{target} is not an empty folder, and nothing is overwritten: choose another --fix.")
    if source.path.is_dir() and target.resolve().is_relative_to(source.path.resolve()):
        raise UserError(f"{target} lies inside the dataset, which is never changed: choose another --fix.")


def write_mended(
    source: DatasetFolder, moves: Mapping[Path, Sequence[Move]], target: Path
) -> tuple[Path, list[Move]]:
    """Copy the dataset into `target`, with the `moves` of each label file.

    Returns:
        The copy's path, as `--data` takes it, and the moves that were made. A box that is turned, or that
        comes from a polygon or a mask, is not moved.
    """
    files, target, made = _files(source), target.absolute(), []
    top = Path(os.path.commonpath([*(file.parent for file in files), *[source.path] * source.path.is_dir()]))
    for file in files:
        copy = target / file.relative_to(top)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file in moves:
            content, own = _MENDERS[source.reader.format](file.read_bytes(), moves[file])
            copy.write_bytes(content)
            made += own
        elif source.reader.format == "yolo" and file.suffix.lower() in _YOLO_LISTS:
            # An absolute path would lead other tools back to the original's labels.
            copy.write_bytes(file.read_bytes().replace(os.fsencode(top), os.fsencode(target)))
        else:
            shutil.copyfile(file, copy)
    path = target / source.path.relative_to(top)
    _verify(source, DatasetFolder(path), target)
    return path, made


def _files(source: DatasetFolder) -> list[Path]:
    """All that the named folder holds, and the images and labels, wherever they are."""
    entries = [entry for split in source.splits for entry in source.entries(split)]
    files = [file for entry in entries for file in (entry.path, entry.label_file)]
    if source.path.is_dir():
        files += [folder / name for folder, _, names in source.path.walk() for name in names]
    else:
        siblings = source.path.parent.iterdir() if source.reader.format == "yolo" else ()
        files += [source.path, *(file for file in siblings if file.suffix.lower() in _YOLO_LISTS)]
    return [file for file in dict.fromkeys(files) if file.is_file()]


def _verify(source: DatasetFolder, copy: DatasetFolder, target: Path) -> None:
    def contents(folder: DatasetFolder) -> list[list[tuple[str, int]]]:
        return [
            sorted((each.path.name, len(each.labels)) for each in folder.entries(s)) for s in folder.splits
        ]

    is_own = all(each.label_file.is_relative_to(target) for s in copy.splits for each in copy.entries(s))
    if not is_own or contents(copy) != contents(source):
        raise UserError(
            f"The copy in {target} does not read as the original does. Give --data the one folder that holds "
            "the images, the labels and their description."
        )
