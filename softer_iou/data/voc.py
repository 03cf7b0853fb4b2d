"""PASCAL VOC: an XML file per image."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from softer_iou.data.folders import fold, is_image, path_parts
from softer_iou.data.labels import (
    BAD_FILE,
    BAD_OBJECT,
    NO_LABEL_FILE,
    NOT_THERE,
    Label,
    LabelledImage,
    class_name,
    flag,
    number,
    read_lines,
    stated_size,
)
from softer_iou.data.problems import Problems
from softer_iou.data.records import Format
from softer_iou.data.splits import group_by_folder, name_splits, plain_split, split_of

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip


class _Annotation(NamedTuple):
    filename: str
    size: tuple[int, int] | None
    labels: list[Label]
    faults: list[tuple[str, str]]  # (cause, detail), reported when the file's split is read


class VocReader:
    """Pairs XML files with images by stem; takes splits from `ImageSets`, or else from folder names."""

    format: Format = "voc"

    def __init__(self, root: Path, files: Sequence[Path], problems: Problems) -> None:
        self._root = root
        self._annotations = {
            file: annotation
            for file in files
            if file.suffix.lower() == ".xml" and (annotation := _parse(file)) is not None
        }
        texts = [file for file in files if file.suffix.lower() == ".txt"]
        self._lists = {file: home for file in texts if (home := _home_of_list(file))}
        self._lists = self._lists or {
            file: root for file in texts if file.parent == root and plain_split(file.stem)
        }
        self._images = _by_stem([file for file in files if is_image(file) and not _is_mask(file)])
        self._members = self._find_members(problems) if self._annotations else {}

    @property
    def splits(self) -> list[str]:
        return list(self._members)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        names = {label.name for annotation in self._annotations.values() for label in annotation.labels}
        return VOC_CLASSES if names <= set(VOC_CLASSES) else tuple(sorted(names))

    def category_ids(self, split: str) -> tuple[int, ...]:
        return tuple(range(len(self.class_names)))

    def read(self, split: str, problems: Problems) -> list[LabelledImage]:
        entries = []
        for file in self._members[split]:
            if file not in self._annotations:
                problems.warn(file, NO_LABEL_FILE)
                entries.append(LabelledImage(file.stem, file, file))
                continue
            annotation = self._annotations[file]
            for cause, detail in annotation.faults:
                problems.error(file, cause, detail)
            images = self._images_of[file]
            if len(images) > 1:
                cause = "label file that fits several images; remove or rename all but one"
                problems.error(file, cause, ", ".join(map(str, images)))
            path = images[0] if images else file.with_suffix(".jpg")
            entries.append(
                LabelledImage(path.stem, path, file, bool(images), annotation.size, annotation.labels)
            )
        return entries

    @cached_property
    def _images_of(self) -> dict[Path, list[Path]]:
        """The best-fitting images of each XML file. `<filename>` is often stale, so the stem comes first."""
        pairs = {}
        claimed = {_key(file.stem) for file in self._annotations}
        for file, annotation in self._annotations.items():
            written = (path_parts(annotation.filename) or [""])[-1]
            images = self._images.get(_key(file.stem), [])
            if not images and _key(written) not in claimed:
                images = self._images.get(_key(written), [])
            if images and (split := split_of(file.parent, self._root)):
                images = [image for image in images if split_of(image.parent, self._root) in (split, None)]
            if len(images) > 1:
                fits = [
                    (
                        image.parent == file.parent,
                        len(set(image.parent.parts) & set(file.parent.parts)),
                        image.stem == file.stem,
                        image.parent.name.lower() in ("jpegimages", "images"),
                        image.name == written,
                    )
                    for image in images
                ]
                best = max(fits)
                images = [image for image, fit in zip(images, fits, strict=True) if fit == best]
            pairs[file] = images
        return pairs

    def _find_members(self, problems: Problems) -> dict[str, list[Path]]:
        """Each split's XML files, and the images that have none."""
        paired = {image for images in self._images_of.values() for image in images}
        folders = {image.parent for image in paired}
        bare = [i for same in self._images.values() for i in same if i not in paired and i.parent in folders]
        files = [*self._annotations, *bare]
        members = self._listed_members(files, problems)
        if not members:
            return group_by_folder(files, self._root)
        listed = {file for split in members.values() for file in split}
        for file in self._annotations:
            if file not in listed:
                problems.warn(file, "label file that no split's list names; not used")
        return members

    def _listed_members(self, files: Sequence[Path], problems: Problems) -> dict[str, list[Path]]:
        stems = {file.stem for file in self._lists}
        # `cat_train.txt` beside `train.txt` belongs to VOC's classification task.
        names = sorted(stem for stem in stems if "_" not in stem or stem.rpartition("_")[2] not in stems)
        split_names = dict(zip(names, name_splits(names), strict=True))
        by_stem = _by_stem(files)
        members: dict[str, list[Path]] = defaultdict(list)
        for listing, home in self._lists.items():
            if listing.stem not in split_names:
                continue
            for row, line in read_lines(listing, problems):
                *folders, name = path_parts(line) or [line]
                found = [
                    file
                    for file in by_stem.get(_key(name), [])
                    if file.parts[: len(home.parts)] == home.parts
                ]
                if len(found) > 1:
                    found = [file for file in found if set(folders) <= set(file.parts)] or found
                    found = [file for file in found if file.stem == name] or found
                if found:
                    members[split_names[listing.stem]] += found
                else:
                    problems.warn(listing, NOT_THERE, f"line {row}, {line}")
        return members


def _key(name: str) -> str:
    """A file name, folded and without an image's or XML file's extension."""
    stem, dot, extension = fold(name).rpartition(".")
    return stem if dot and (extension == "xml" or is_image(Path(name))) else fold(name)


def _by_stem(files: Sequence[Path]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for file in files:
        index[_key(file.stem)].append(file)
    return index


def _home_of_list(file: Path) -> Path | None:
    """The folder whose images a list in `ImageSets` or `ImageSets/Main` names."""
    folder = file.parent.parent if file.parent.name.lower() == "main" else file.parent
    return folder.parent if folder.name.lower() == "imagesets" else None


def _is_mask(image: Path) -> bool:
    return image.parts[-2].lower() in ("segmentationclass", "segmentationobject")


def _parse(file: Path) -> _Annotation | None:
    """The file's labels, or None if it is some other kind of XML."""
    try:
        root = ElementTree.fromstring(file.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        return _Annotation("", None, [], [(BAD_FILE, f"not well-formed XML in UTF-8: {error}")])
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation" and root.find("object/bndbox") is None:
        return None
    labels, faults = [], []
    for index, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        where = f"object {index}"
        try:
            box = element.find("bndbox")
            if box is None:
                raise ValueError("no <bndbox>")
            corners = {tag: box.findtext(tag) for tag in ("xmin", "ymin", "xmax", "ymax")}
            if absent := [tag for tag, text in corners.items() if text is None]:
                raise ValueError(f"no <{absent[0]}>")
            x1, y1, x2, y2 = map(number, corners.values())
            name = class_name(element.findtext("name"))
            labels.append(Label(where, name, (x1, y1, x2, y2), difficult=flag(element.findtext("difficult"))))
        except ValueError as error:
            faults.append((BAD_OBJECT, f"{where}: {error}"))
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    return _Annotation(root.findtext("filename", "").strip(), size, labels, faults)
