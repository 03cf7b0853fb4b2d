"""YOLO: a text file per image, with a row per object in fractions of the image's size."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from softer_iou.data.folders import Folders, is_image, join, path_parts, tails
from softer_iou.data.labels import BAD_OBJECT, NO_LABEL_FILE, NOT_THERE, LabelledImage, read_lines
from softer_iou.data.problems import Problems
from softer_iou.data.records import Format
from softer_iou.data.splits import group_by_folder, plain_split, usual_name
from softer_iou.data.yolo_layout import locate_sources, read_layout
from softer_iou.data.yolo_rows import are_tracked, read_row


class YoloReader:
    """Takes splits from the description, else from lists such as `train.txt`, else from folder names."""

    format: Format = "yolo"

    def __init__(self, root: Path, files: Sequence[Path], folders: Folders, problems: Problems) -> None:
        self.root, self._folders = root, folders
        self._label_folders = cache(self._find_label_folders)
        self._layout = layout = read_layout(root, files, folders, problems)
        if layout.file != root and not layout.splits:
            root = layout.start if layout.start.is_dir() and not self._is_labelled(root) else root
            files = folders.walk(root)
        self._sources: dict[str, list[Path]] = {}  # per split: folders and list files, or else images
        self._lost: dict[str, list[str]] = {}  # per split: what the description names, but is not there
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
        for written in self._lost.get(split, ()):
            cause = "split whose images are missing; correct or delete the path"
            problems.error(self._layout.file, cause, f"{split}: {written}")
        entries: list[LabelledImage] = []
        walked: list[Path] = []
        for source in self._sources[split]:
            if source.suffix.lower() == ".txt":
                entries += self._read_list(source, problems)
            else:
                walked += [source] if is_image(source) else filter(is_image, self._folders.walk(source))
        entries += [self._entry(image, problems) for image in walked]
        self._read_labels(entries, problems)
        used = {entry.label_file for entry in entries}
        for folder in dict.fromkeys(image.parent for image in walked):
            for file in self._folders.children(self._label_folders(folder)[0]):
                if file.suffix.lower() == ".txt" and file not in used and _holds_labels(file):
                    problems.warn(file, "label file that matches no image; not used")
        return entries

    def _locate_splits(self, problems: Problems) -> None:
        places = locate_sources(self._layout, self._folders, self._is_labelled)
        for split, sources in self._layout.splits.items():
            lost = [written for written in sources if not self._folders.existing(places[written])]
            # Ultralytics needs no `test`, and Roboflow names `../valid/images` also where it exports none.
            is_optional = split == "test" or sources == ["../valid/images"]
            if lost == sources and is_optional and not any(self._has_remains(places[each]) for each in lost):
                problems.warn(
                    self._layout.file, "split that is named but absent; skipped", f"{split}: {lost[0]}"
                )
            else:
                self._sources[split] = [places[written] for written in sources if written not in lost]
                self._lost[split] = lost

    def _has_remains(self, lost: Path) -> bool:
        """Whether a missing image folder's labels, or the split's folder around it, are still there."""
        labels = Path(*("labels" if part == "images" else part for part in lost.parts))
        around = usual_name(lost.parent.name) and lost.parent not in self._layout.homes
        return any(map(self._folders.existing, [labels, lost.parent] if around else [labels]))

    def _is_labelled(self, source: Path) -> bool:
        """Whether `source` is a list file, or a folder with an image that has a label file."""
        return source.is_file() or any(map(self._label_file, filter(is_image, self._folders.walk(source))))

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
        self._sources = self._sources or group_by_folder(images, root, self._layout.names)

    def _read_list(self, listing: Path, problems: Problems) -> list[LabelledImage]:
        entries, lines = [], read_lines(listing, problems)
        bases = list(dict.fromkeys([listing.parent, *self._layout.homes]))
        if listing.is_relative_to(self._layout.start):
            bases.insert(1, self._layout.start)
        found = self._folders.locate([line for _, line in lines], [bases])
        for folder in dict.fromkeys(image.parent for image in found.values()):
            if self._is_in_original(folder, listing):
                cause = "listed images that only the original of this copy has; copy them too"
                problems.error(listing, cause, str(folder))
        for row, line in lines:
            if line in found:
                entries.append(self._entry(found[line], problems))
            elif image := self._labelled_place(line, bases):
                entries.append(
                    LabelledImage(image.stem, image, self._label_file(image) or image, found=False)
                )
            else:
                problems.warn(listing, NOT_THERE, f"line {row}, {line}")
        return entries

    def _is_in_original(self, folder: Path, listing: Path) -> bool:
        """Whether `folder` lies in another set with the same list, while this one has images of its own."""
        if any(map(folder.is_relative_to, [listing.parent, *self._layout.homes])):
            return False
        twins = (self._folders.find(each, [listing.name]) for each in folder.parents)
        is_copy = any(twin and not twin.samefile(listing) for twin in twins)
        return is_copy and self._is_labelled(self._layout.homes[0])

    def _labelled_place(self, written: str, bases: Sequence[Path]) -> Path | None:
        """Where a listed image that is missing would be, if its label file is there."""
        places = [base.joinpath(*tail) for tail in tails(path_parts(written))[:-1] for base in bases]
        return next(filter(self._label_file, [*places, join(bases[0], written)]), None)

    def _entry(self, image: Path, problems: Problems) -> LabelledImage:
        if (file := self._label_file(image)) is None:
            problems.warn(image, NO_LABEL_FILE)
        return LabelledImage(image.stem, image, file or image)

    def _read_labels(self, entries: Sequence[LabelledImage], problems: Problems) -> None:
        files = [
            (each, read_lines(each.label_file, problems)) for each in entries if each.label_file != each.path
        ]
        tracked = are_tracked(line for _, lines in files for _, line in lines)
        for entry, lines in files:
            seen = set()
            for row, line in lines:
                try:
                    label = read_row(f"line {row}", line, self._layout, tracked)
                except ValueError as error:
                    problems.error(entry.label_file, BAD_OBJECT, f"line {row}: {error}")
                    continue
                if (label.name, label.box) in seen:
                    problems.warn(entry.label_file, "row that repeats another; used once", label.where)
                else:
                    seen.add((label.name, label.box))
                    entry.labels.append(label)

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
            if each.name.lower() in ("images", "jpegimages")
        ]
        if folder not in self._layout.homes:  # what lies beside the dataset is not its own
            mirrors.append(self._folders.find(folder.parent, ["labels"]))
        return list(filter(None, [*mirrors, self._folders.find(folder, ["labels"]), folder]))


def _holds_labels(file: Path) -> bool:
    """Whether a text file starts like a label file, unlike a class list or a README."""
    rows = [line.split() for _, line in read_lines(file, Problems())[:1]]
    return any(row[0][0].isdecimal() and len(row) >= 5 for row in rows)
