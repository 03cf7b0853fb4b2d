"""PASCAL VOC: an XML file per image."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

from softer_iou.data.folders import fold, is_image, path_parts
from softer_iou.data.labels import NO_LABEL_FILE, NOT_THERE, LabelledImage, read_lines
from softer_iou.data.problems import Problems
from softer_iou.data.records import Format
from softer_iou.data.splits import group_by_folder, name_splits, plain_split, usual_name
from softer_iou.data.voc_xml import read_annotation

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip

_PLAIN_FOLDERS = frozenset({"annotations", "images", "jpegimages", "labels"})
_CLASS_FLAG = re.compile(r"\s+-?[01]$")  # whether the image shows the class that a list is named for
_SPLITS = frozenset({"train", "val", "test"})
_FEW_BACKGROUNDS = 10


class VocReader:
    """Pairs XML files with images by stem; takes splits from `ImageSets`, or else from folder names."""

    format: Format = "voc"

    def __init__(self, root: Path, files: Sequence[Path], problems: Problems) -> None:
        self.root = root
        self._marks = cache(lambda folder: _marks(folder.parts[len(root.parts) :]))
        self._annotations = {
            file: annotation
            for file in files
            if file.suffix.lower() == ".xml" and (annotation := read_annotation(file)) is not None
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
        bare = [entry.path for entry in entries if entry.label_file == entry.path]
        is_unlabelled_test = split == "test" and len(bare) == len(entries)
        if len(bare) > max(_FEW_BACKGROUNDS, len(entries) / 2) and not is_unlabelled_test:
            cause = (
                "split whose images mostly lack an XML file; move them away, or give backgrounds an empty one"
            )
            problems.error(bare[0].parent, cause, f"{len(bare)} of the {len(entries)} in `{split}`")
        return entries

    @cached_property
    def _images_of(self) -> dict[Path, list[Path]]:
        """The best-fitting images of each XML file. `<filename>` is often stale, so the stem comes first."""
        pairs = {}
        claimed = {_key(file.stem) for file in self._annotations}
        of_labels = self._all_marks(self._annotations)
        of_images = self._all_marks(image for same in self._images.values() for image in same)
        for file, annotation in self._annotations.items():
            *folders, written = path_parts(annotation.filename) or [""]
            images = self._images.get(_key(file.stem), [])
            if not images and _key(written) not in claimed:
                images = self._images.get(_key(written), [])
            own = self._marks(file.parent) or _marks(folders[-1:]) - _SPLITS  # images often change splits
            images = [
                each for each in images if not _differ(own, self._marks(each.parent), of_labels, of_images)
            ]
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
        if not any(members.values()):
            return group_by_folder(files, self.root, self.class_names)
        listed = {file for split in members.values() for file in split}
        for file in self._annotations:
            if file not in listed:
                problems.warn(file, "label file that no split's list names; not used")
        return members

    def _listed_members(self, files: Sequence[Path], problems: Problems) -> dict[str, list[Path]]:
        by_stem, of_files = _by_stem(files), self._all_marks(files)
        lists = self._read_lists(problems)
        of_lines = _marks(
            part for _, _, lines in lists for _, line in lines for part in path_parts(line)[-2:-1]
        )
        members: dict[str, list[Path]] = {split: [] for split, _, _ in lists if split in ("train", "val")}
        for split, listing, lines in lists:
            home = self._lists[listing].parts
            for row, line in lines:
                *folders, name = path_parts(line) or [line]
                found = [
                    file
                    for file in by_stem.get(_key(name)) or by_stem.get(_key(_CLASS_FLAG.sub("", name)), [])
                    if file.parts[: len(home)] == home
                    and not _differ(
                        _marks(folders[-1:]),
                        self._all_marks([file, *self._images_of.get(file, ())]),
                        of_lines,
                        of_files,
                    )
                ]
                if len(found) > 1:
                    found = [file for file in found if set(folders) <= set(file.parts)] or found
                    found = [file for file in found if file.stem == name] or found
                if found:
                    members.setdefault(split, []).extend(found)
                else:
                    problems.warn(listing, NOT_THERE, f"line {row}, {line}")
        return {split: list(dict.fromkeys(found)) for split, found in members.items()}

    def _read_lists(self, problems: Problems) -> list[tuple[str, Path, list[tuple[int, str]]]]:
        """Each list's split, file and numbered lines.

        `cat_train.txt` beside `train.txt` belongs to VOC's classification task, and is left out. VoTT writes
        only such lists, one for each class, which together make the split.
        """
        stems = {file.stem for file in self._lists}
        lists = []
        for file in self._lists:
            tag, _, last = file.stem.rpartition("_")
            if not tag or last not in stems:
                lines = read_lines(file, problems)
                is_per_class = plain_split(last) and all(_CLASS_FLAG.search(line) for _, line in lines)
                lists.append((last if is_per_class else file.stem, file, lines))
        names = sorted({name for name, _, _ in lists})
        splits = dict(zip(names, name_splits(names), strict=True))
        return [(splits[name], file, lines) for name, file, lines in lists]

    def _all_marks(self, files: Iterable[Path]) -> frozenset[str]:
        return frozenset().union(*map(self._marks, {file.parent for file in files}))


def _marks(folders: Iterable[str]) -> frozenset[str]:
    """The folder names that may set files of one name apart, such as `day2` or `val`."""
    return frozenset(usual_name(name) or fold(name) for name in set(folders)) - _PLAIN_FOLDERS


def _differ(
    ours: frozenset[str], theirs: frozenset[str], all_ours: frozenset[str], all_theirs: frozenset[str]
) -> bool:
    """Whether files of two kinds with these marks belong to different parts of the dataset.

    `day2` and `day1` do, if either is also a folder of the other kind. `xml` and `photos` do not.
    """
    only_ours, only_theirs = ours - theirs, theirs - ours
    if only_ours & _SPLITS and only_theirs & _SPLITS:
        return True
    return bool(only_ours and only_theirs and (only_ours & all_theirs or only_theirs & all_ours))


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
