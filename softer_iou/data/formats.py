"""Telling which format a path holds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from softer_iou.data.coco import CocoReader
from softer_iou.data.folders import Folders
from softer_iou.data.labels import Reader
from softer_iou.data.problems import Problems
from softer_iou.data.voc import VocReader
from softer_iou.data.yolo import YoloReader

_NO_LABELS = (
    "no labels in a format that is read: COCO (a JSON file with `images`, `annotations` and `categories`), "
    "PASCAL VOC (an XML file per image) or YOLO (a text file per image, in the Ultralytics or Darknet "
    "layout); export or convert to one of them, and name the folder that holds both images and labels"
)


def open_dataset(path: Path, problems: Problems) -> Reader | None:
    """The reader for a dataset's folder, COCO file or YOLO description; or None, with the reason noted.

    Of several formats, the one that labels most images is read, so that a stray file cannot hide the set.
    In a tie VOC comes first, as the others can be chosen by naming their file.
    """
    if not path.exists():
        problems.error(path, "no such path; name a dataset's folder, COCO JSON file or YOLO data.yaml")
        return None
    folders = Folders()
    root, files = (path, folders.walk(path)) if path.is_dir() else (path.parent, [path])
    coco_root = root.parent if root.name.lower().startswith(("annot", "label")) else root
    openers: list[Callable[[Problems], Reader]] = [
        partial(VocReader, root, files),
        partial(CocoReader, coco_root, files, folders),
        partial(YoloReader, root, files, folders),
    ]
    found = []
    for opener in openers:
        reader = opener(own := Problems())
        if reader.splits:
            found.append((reader, own))
        else:  # a file too damaged to show what it is may be the one that the user means
            problems.extend(own.errors)
    if len(found) > 1:
        found.sort(key=lambda pair: -_count_labelled(pair[0]))
        chosen, *others = (reader.format.upper() for reader, _ in found)
        cause = "labels in several formats; to choose, name the JSON or YAML file, or move the others away"
        problems.warn(path, cause, f"{chosen} is read, and not {' or '.join(others)}")
    if found:
        reader, own = found[0]
        problems.extend(own.errors + own.warnings)
        return reader
    if not problems.errors:
        sample = next((file for file in files if file.suffix.lower() == ".json"), None)
        is_labelme = sample is not None and b'"shapes"' in sample.read_bytes()
        problems.error(path, _NO_LABELS, "holds LabelMe's JSON" if is_labelme else "")
    return None


def _count_labelled(reader: Reader) -> int:
    return len(
        {each.path for split in reader.splits for each in reader.read(split, Problems()) if each.labels}
    )
