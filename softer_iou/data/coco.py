"""COCO: a JSON file per split."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from softer_iou.data.coco_layout import image_places, load_documents, name_files
from softer_iou.data.folders import Folders, path_parts
from softer_iou.data.labels import (
    BAD_OBJECT,
    Label,
    LabelledImage,
    Move,
    class_name,
    enclosing_box,
    flag,
    number,
    stated_size,
    turned_box,
)
from softer_iou.data.problems import Problems
from softer_iou.data.records import Dataset, Format, complete_ids
from softer_iou.data.splits import in_order
from softer_iou.files import write_text

_BAD_ENTRY = "image or category entry that cannot be read; correct or delete it"


class CocoReader:
    """Reads the COCO files among `files`, and looks for their images around them, up to `root`."""

    format: Format = "coco"

    def __init__(self, root: Path, files: Sequence[Path], folders: Folders, problems: Problems) -> None:
        self.root, self._folders, self._problems = root, folders, problems
        self._documents = load_documents(root, files, problems)
        self._files = name_files(root, self._documents)
        self._categories = {split: self._read_categories(self._files[split]) for split in self.splits}

    @property
    def splits(self) -> list[str]:
        return in_order(self._files)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        def order(name: str) -> tuple[float, str]:
            text = str(self._first_ids[name])
            return (int(text), "") if text.removeprefix("-").isdecimal() else (float("inf"), text)

        return tuple(sorted(self._first_ids, key=order))

    def category_ids(self, split: str) -> tuple[int | str, ...]:
        own = self._categories[split]
        taken = {str(id_) for id_ in own.values()}
        ids = dict(own)
        for name, id_ in self._first_ids.items():
            if name not in ids and str(id_) not in taken:
                ids[name] = id_
                taken.add(str(id_))
        return complete_ids(self.class_names, ids)

    def read(self, split: str, problems: Problems) -> list[LabelledImage]:
        file = self._files[split]
        entries = self._read_images(file, problems)
        by_id = {str(entry.id): entry for entry in entries}
        names = {str(id_): name for name, id_ in self._categories[split].items()}
        for index, annotation in enumerate(self._documents[file]["annotations"]):
            where = f"annotations[{index}]"
            try:
                image_id, category_id = _id(annotation, "image_id"), _id(annotation, "category_id")
                if str(image_id) not in by_id:
                    raise ValueError(f"no image has the id {image_id!r}")
                if str(category_id) not in names:
                    raise ValueError(f"no category has the id {category_id!r}")
                by_id[str(image_id)].labels.append(_label(annotation, where, names[str(category_id)]))
            except ValueError as error:
                problems.error(file, BAD_OBJECT, f"{where}: {error}")
        return entries

    @cached_property
    def _first_ids(self) -> dict[str, int | str]:
        """Each class's id in the first split that declares it."""
        ids: dict[str, int | str] = {}
        for categories in self._categories.values():
            ids |= {name: id_ for name, id_ in categories.items() if name not in ids}
        return ids

    def _read_categories(self, file: Path) -> dict[str, int | str]:
        """Name to id. Roboflow's unused parent category may have its child's name, and then gives way."""
        document = self._documents[file]
        names: dict[str, str] = {}
        ids = defaultdict(list)
        for index, category in enumerate(document["categories"]):
            try:
                id_, name = _id(category, "id"), class_name(category.get("name"))
                if names.setdefault(str(id_), name) != name:
                    raise ValueError(f"{name!r} has the same id as {names[str(id_)]!r}")
                ids[name].append(id_)
            except ValueError as error:
                self._problems.error(file, _BAD_ENTRY, f"categories[{index}]: {error}")
        shared = {name: same for name, same in ids.items() if len(same) > 1}
        if shared:
            used = {
                str(each.get("category_id")) for each in document["annotations"] if isinstance(each, dict)
            }
            for name, same in shared.items():
                ids[name] = [id_ for id_ in dict.fromkeys(same) if str(id_) in used] or same[:1]
                if len(ids[name]) > 1:
                    cause = "categories in use that share a name; rename or merge them"
                    self._problems.error(file, cause, f"{name!r} has the ids {ids[name]}")
        return {name: same[0] for name, same in ids.items()}

    def _read_images(self, file: Path, problems: Problems) -> list[LabelledImage]:
        images = []
        for index, image in enumerate(self._documents[file]["images"]):
            try:
                id_ = _id(image, "id")
                name = image.get("file_name") or image.get("coco_url")
                if not isinstance(name, str) or not path_parts(name):
                    raise ValueError("no `file_name`")
            except ValueError as error:
                problems.error(file, _BAD_ENTRY, f"images[{index}]: {error}")
                continue
            images.append((id_, name, stated_size(image.get("width"), image.get("height"))))
        places, guesses = image_places(file, self.root, list(self._documents), self._folders)
        found = self._folders.locate([name for _, name, _ in images], places, guesses)
        home = (places[0] or places[1])[0]
        return [
            LabelledImage(id_, found.get(name) or home.joinpath(*path_parts(name)), file, name in found, size)
            for id_, name, size in images
        ]


def write_coco(folder: Path, dataset: Dataset) -> None:
    """Write `annotations.json` for images that lie in `folder/images`. All ids count from 1."""
    images, annotations = [], []  # type: ignore[var-annotated]
    for image_id, image in enumerate(dataset.images, 1):
        images.append(
            {"id": image_id, "file_name": image.path.name, "width": image.width, "height": image.height}
        )
        for (x1, y1, x2, y2), index in zip(
            image.boxes.round(2).tolist(), image.classes.tolist(), strict=True
        ):
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": index + 1}
            annotations.append(ids | {"bbox": [x1, y1, width, height], "area": width * height, "iscrowd": 0})
    categories = [{"id": index, "name": name} for index, name in enumerate(dataset.class_names, 1)]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_text(folder / "annotations.json", json.dumps(document))


def mend_coco(content: bytes, moves: Sequence[Move]) -> tuple[bytes, list[Move]]:
    """A label file with these boxes moved, and the moves that were made. A box with a mask stays with it."""
    document, made = json.loads(content), []
    for move in moves:
        annotation = document["annotations"][int(move.where.removeprefix("annotations[")[:-1])]
        if annotation.get("segmentation"):
            continue
        bbox = annotation["bbox"]
        x, y, width, height = map(number, bbox)
        if move.starts_at((x, y, x + width, y + height)):
            for low in (0, 1):
                if move.new[low] != move.old[low]:
                    bbox[low] = move.new[low]
                if move.new[low::2] != move.old[low::2]:
                    bbox[low + 2] = round(move.new[low + 2] - move.new[low], 8)
            made.append(move)
    return json.dumps(document).encode() if made else content, made


def _id(entry: Any, key: str) -> int | str:
    """An id as written; ids are compared as text, so that 7 and "7" are the same."""
    value = entry.get(key) if isinstance(entry, dict) else None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise ValueError(f"`{key}` must be a whole number or a string")
    return value


def _label(annotation: dict[str, Any], where: str, name: str) -> Label:
    box, segmentation = annotation.get("bbox"), annotation.get("segmentation") or None
    polygons = _polygons(segmentation)
    if isinstance(box, list) and len(box) == 4:
        x, y, width, height = map(number, box)
        attributes = annotation.get("attributes")
        rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
        corners = turned_box((x, y, x + width, y + height), rotation)
    elif not box and polygons:
        corners = enclosing_box(polygons)
    else:
        raise ValueError("`bbox` must be [x, y, width, height]")
    area = annotation.get("area")
    return Label(
        where,
        name,
        corners,
        crowd=flag(annotation.get("iscrowd")),
        area=number(area) if area else None,
        segmentation=segmentation if isinstance(segmentation, dict) else polygons or None,
        keypoints=annotation.get("keypoints") or None,
    )


def _polygons(segmentation: Any) -> list[list[float]]:
    """The outlines that have three or more points; none for a run-length mask."""
    if not isinstance(segmentation, list):
        return []
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    whole = [each for each in outlines if isinstance(each, list) and len(each) >= 6 and len(each) % 2 == 0]
    return [each if set(map(type, each)) <= {int, float} else list(map(number, each)) for each in whole]
