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

_HOW_TO_CHOOSE = "to choose, name the JSON or YAML file, or move the others away"
_NO_LABELS = (
    "no labels in a format that is read: COCO (a JSON file with `images`, `annotations` and `categories`), "
    "PASCAL VOC (an XML file per image) or YOLO (a text file per image, in the Ultralytics or Darknet "
    "layout); export or convert to one of them, and name the folder that holds both images and labels"
)


def open_dataset(path: Path, problems: Problems) -> Reader | None:
    """The reader for a dataset's folder, COCO file or YOLO description; or None, with the reason noted.

    Of several formats, the one that labels most images is read, so that a stray file cannot hide the set.
    In a tie VOC comes first, as the others can be chosen by naming their file. Formats that label much the
    same images, but differently, are an error.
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
        objects = {reader: _count_objects(reader) for reader, _ in found}
        found.sort(key=lambda pair: -len(objects[pair[0]]))
        chosen, *others = (reader for reader, _ in found)
        for other in others:
            ours, theirs = objects[chosen], objects[other]
            unlike = [image for image in theirs if image in ours and ours[image].isdisjoint(theirs[image])]
            names = chosen.format.upper(), other.format.upper()
            if unlike and 2 * len(theirs) >= len(ours):
                cause = f"labels in several formats that disagree; {_HOW_TO_CHOOSE}"
                problems.error(path, cause, "{} and {} on {}".format(*names, unlike[0]))
            else:
                cause = f"labels in several formats; {_HOW_TO_CHOOSE}"
                problems.warn(path, cause, "{} is read, and not {}".format(*names))
    if found:
        reader, own = found[0]
        problems.extend(own.errors + own.warnings)
        return reader
    if not problems.errors:
        sample = next((file for file in files if file.suffix.lower() == ".json"), None)
        is_labelme = sample is not None and b'"shapes"' in sample.read_bytes()
        problems.error(path, _NO_LABELS, "holds LabelMe's JSON" if is_labelme else "")
    return None


def _count_objects(reader: Reader) -> dict[Path, set[int]]:
    """Each labelled image's number of objects, with and without those that converters often drop."""
    return {
        each.path: {len(each.labels), sum(not (label.crowd or label.difficult) for label in each.labels)}
        for split in reader.splits
        for each in reader.read(split, Problems())
        if each.labels
    }
