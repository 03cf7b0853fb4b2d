"""Telling which format a path holds."""

from pathlib import Path

from softer_iou.data.coco import CocoReader
from softer_iou.data.folders import Folders
from softer_iou.data.labels import Reader
from softer_iou.data.problems import Problems, describe
from softer_iou.data.voc import VocReader
from softer_iou.errors import UserError

_FORMATS = (
    "The formats read are COCO (a JSON file with `images`, `annotations` and `categories`), PASCAL VOC (an "
    "XML file per image) and YOLO (a text file per image, in the Ultralytics or Darknet layout). Export or "
    "convert the labels to one of them, and name the folder that holds images and labels."
)


def open_dataset(path: Path, problems: Problems) -> Reader:
    """The reader for a dataset's folder, COCO file or YOLO description; `UserError` if there is none."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a dataset's folder, COCO JSON file or YOLO data.yaml.")
    folders = Folders()
    if path.is_dir():
        root, files = path, folders.walk(path)
    else:
        root, files = path.parent, [path]
        if root.name.lower().startswith(("annot", "label")):
            root = root.parent
    readers: list[Reader] = [VocReader(root, files, problems), CocoReader(root, files, folders, problems)]
    for reader in readers:
        if reader.splits:
            return reader
    raise UserError(f"{describe(problems.errors, 10)} {_FORMATS}")
