"""YOLO: a text file per image, with a row per object in fractions of the image's size."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from softer_iou.data.folders import Folders, is_image, path_parts
from softer_iou.data.labels import (
    BAD_OBJECT,
    NO_LABEL_FILE,
    NOT_THERE,
    Label,
    LabelledImage,
    enclosing_box,
    number,
    read_lines,
)
from softer_iou.data.problems import Problems
from softer_iou.data.records import Format
from softer_iou.data.splits import group_by_folder, plain_split
from softer_iou.data.yolo_layout import MAX_CLASSES, read_layout


class YoloReader:
    """Takes splits from the description, else from lists such as `train.txt`, else from folder names."""

    format: Format = "yolo"

    def __init__(self, root: Path, files: Sequence[Path], folders: Folders, problems: Problems) -> None:
        self._folders = folders
        self._label_folders = cache(self._find_label_folders)
        self._layout = layout = read_layout(root, files, folders, problems)
        if layout.file != root and not layout.splits:
            root = layout.bases[0]
            files = folders.walk(root)
        self._sources: dict[str, list[Path]] = {}  # per split: folders and list files, or else images
        self._lost: list[str] = []  # what the description names for training, but is not there
        if layout.splits:
            self._locate_splits(problems)
        else:
            self._guess_splits(root, files)
        if not layout.names:
            problems.warn(root, "no class names in a data.yaml or classes.txt; classes are named by number")

    @property
    def splits(self) -> list[str]:
        return list(self._sources)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        if self._layout.names:
            return self._layout.names
        used = {
            label.name
            for split in self.splits
            for each in self.read(split, Problems())
            for label in each.labels
        }
        return tuple(map(str, range(max(map(int, used), default=0) + 1)))

    def category_ids(self, split: str) -> tuple[int, ...]:
        return tuple(range(len(self.class_names)))

    def read(self, split: str, problems: Problems) -> list[LabelledImage]:
        for written in self._lost if split == "train" else ():
            problems.error(self._layout.file, "training images that are missing; correct the path", written)
        entries: list[LabelledImage] = []
        walked: list[Path] = []
        for source in self._sources[split]:
            if source.suffix.lower() == ".txt":
                entries += self._read_list(source, problems)
            else:
                walked += [source] if is_image(source) else filter(is_image, self._folders.walk(source))
        entries += [self._entry(image, problems) for image in walked]
        used = {entry.label_file for entry in entries}
        for folder in dict.fromkeys(image.parent for image in walked):
            for file in self._folders.children(self._label_folders(folder)[0]):
                if file.suffix.lower() == ".txt" and file not in used and _holds_labels(file):
                    problems.warn(file, "label file that matches no image; not used")
        return entries

    def _locate_splits(self, problems: Problems) -> None:
        layout = self._layout
        for split, sources in layout.splits.items():
            for written in sources:
                if found := self._folders.locate(written, layout.bases):
                    self._sources.setdefault(split, []).append(found)
                elif split == "train":
                    self._sources.setdefault(split, [])
                    self._lost.append(written)
                else:  # Roboflow names all three splits, also those that it leaves out
                    problems.warn(layout.file, "split whose path is missing; skipped", f"{split}: {written}")

    def _guess_splits(self, root: Path, files: Sequence[Path]) -> None:
        if not any(file.suffix.lower() == ".txt" for file in files):
            return
        images = list(filter(is_image, files))
        labelled = {image.parent for image in images if self._label_file(image)}
        if not labelled:
            return
        for file in files:
            if file.suffix.lower() == ".txt" and file.parent == root and (split := plain_split(file.stem)):
                self._sources.setdefault(split, []).append(file)
        images = [
            image
            for image in images
            if image.parent in labelled or "images" in image.parts[len(root.parts) :]
        ]
        self._sources = self._sources or group_by_folder(images, root)

    def _read_list(self, listing: Path, problems: Problems) -> list[LabelledImage]:
        entries, bases = [], [listing.parent, *self._layout.bases]
        for row, line in read_lines(listing, problems):
            if image := self._folders.locate(line, bases):
                entries.append(self._entry(image, problems))
                continue
            *parents, name = path_parts(line) or [line]
            image = (self._folders.locate("/".join(parents), bases) or listing.parent) / name
            if label_file := self._label_file(image):
                entries.append(LabelledImage(image.stem, image, label_file, found=False))
            else:
                problems.warn(listing, NOT_THERE, f"line {row}, {line}")
        return entries

    def _entry(self, image: Path, problems: Problems) -> LabelledImage:
        file = self._label_file(image)
        entry = LabelledImage(image.stem, image, file or image)
        if file is None:
            problems.warn(image, NO_LABEL_FILE)
            return entry
        for row, line in read_lines(file, problems):
            try:
                entry.labels.append(self._label(f"line {row}", line))
            except ValueError as error:
                problems.error(file, BAD_OBJECT, f"line {row}: {error}")
        return entry

    def _label(self, where: str, line: str) -> Label:
        index, *values = map(number, line.split())
        names = self._layout.names
        count = len(names) or MAX_CLASSES
        if not (index.is_integer() and 0 <= index < count):
            raise ValueError(f"class {index:g} is not one of 0 to {count - 1}")
        if self._layout.has_keypoints:
            values = values[:4]
        if len(values) == 4:
            x, y, width, height = values
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) >= 6 and len(values) % 2 == 0:
            box = enclosing_box([values])
        else:
            raise ValueError(
                f"{len(values) + 1} values, but a row is `class x y width height`, or a class and a polygon"
            )
        if max(values) > 2:
            raise ValueError(
                f"{max(values):g} is no fraction of the image's size; divide pixels by that size"
            )
        return Label(where, names[int(index)] if names else str(int(index)), box)

    def _label_file(self, image: Path) -> Path | None:
        found = (
            self._folders.find(folder, [f"{image.stem}.txt"]) for folder in self._label_folders(image.parent)
        )
        return next(filter(None, found), None)

    def _find_label_folders(self, folder: Path) -> list[Path]:
        """Where the labels of a folder's images may be: `labels` in the place of `images`, or beside them."""
        mirrors = [
            self._folders.find(each.parent, ["labels", *folder.parts[len(each.parts) :]])
            for each in (folder, *folder.parents)
            if each == folder or each.name.lower() in ("images", "jpegimages")
        ]
        return list(filter(None, [*mirrors, self._folders.find(folder, ["labels"]), folder]))


def _holds_labels(file: Path) -> bool:
    """Whether a text file starts like a label file, unlike a class list or a README."""
    rows = [line.split() for _, line in read_lines(file, Problems())[:1]]
    return any(row[0][0].isdecimal() and len(row) >= 5 for row in rows)
