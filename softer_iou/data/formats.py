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

    Where a folder holds several formats VOC comes first, as the others can be chosen by naming their file.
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
    while openers:
        reader = openers.pop(0)(problems)
        if reader.splits:
            for other in (opener(Problems()) for opener in openers):
                if other.splits:
                    cause = (
                        "labels in two formats; to choose the other, give its JSON or YAML file as the path"
                    )
                    problems.warn(
                        path, cause, f"{reader.format.upper()} is read, {other.format.upper()} is not"
                    )
            return reader
    if not problems.errors:
        sample = next((file for file in files if file.suffix.lower() == ".json"), None)
        is_labelme = sample is not None and b'"shapes"' in sample.read_bytes()
        problems.error(path, _NO_LABELS, "holds LabelMe's JSON" if is_labelme else "")
    return None
