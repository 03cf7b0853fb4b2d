"""Reading COCO's results JSON, and scored `annotations` in a COCO object, straight into arrays."""

import codecs
import json
import re
from array import array
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import ijson
import numpy as np
import torch

from softer_iou.errors import UserError
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates

# Each numeric key of an entry: its field in Detections, and how many numbers it holds.
NUMBERS = {
    "bbox": ("boxes", 4),
    "score": ("scores", 1),
    "class_score": ("class_scores", 1),
    "pred_iou": ("pred_iou", 1),
    "box_std": ("box_std", 4),
}
_REQUIRED = ("bbox", "score")
_EXAMPLE = '[{"image_id": 1, "category_id": 3, "bbox": [x, y, width, height], "score": 0.9}, ...]'
_MAX_DEPTH = 100
_CHUNK_BYTES = 8192
_ESCAPE = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_json(path: Path) -> Candidates:
    """Read the file under its own ids. Raises UserError if it is not whole and valid."""
    columns = _Columns()
    try:
        with path.open("rb") as file:
            opening = next(ijson.basic_parse(_Utf8(file)))[0]
            if opening == "start_map":
                columns.take_tables(_items(file, "images.item"), _items(file, "categories.item"))
            for entry in _items(file, "item" if opening == "start_array" else "annotations.item"):
                columns.take(entry)
        if opening != "start_array" and not (columns.images or columns.image_keys):
            raise ValueError("it holds neither a list nor `annotations`")
        return columns.finish()
    except (ValueError, ArithmeticError, ijson.JSONError) as error:
        cause = str(error)
        if isinstance(error, ijson.JSONError):
            near = " ".join(cause.partition("(right here)")[0].split())
            cause = f"its JSON breaks off or is invalid at entry {len(columns.images) + 1} ({near!r})"
        raise UserError(f"{path} is not a COCO results file: {cause}. Expected {_EXAMPLE}") from error


def _items(file: BufferedReader, prefix: str) -> Iterator[Any]:
    yield from ijson.items(_Utf8(file), prefix, buf_size=_CHUNK_BYTES)


class _Utf8:
    """A JSON file from its start, as UTF-8. Deep nesting is refused: ijson's memory grows by its square."""

    def __init__(self, file: BufferedReader) -> None:
        file.seek(0)
        self._file = codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek()[:4]))
        self._depth, self._in_string, self._backslash = 0, 0, b""

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        plain = _ESCAPE.sub(b"", self._backslash + chunk)
        self._backslash = b"\\" * plain.endswith(b"\\")
        pieces = plain.translate(None, _NOT_STRUCTURE).split(b'"')
        brackets = b"".join(pieces[self._in_string :: 2])
        self._in_string = (self._in_string + len(pieces) - 1) % 2
        self._depth += 2 * (brackets.count(b"[") + brackets.count(b"{")) - len(brackets)
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
        return chunk


class _Columns:
    """Gathers entries into one array per key."""

    def __init__(self) -> None:
        self.numbers = {key: array("d") for key in NUMBERS}
        self.images, self.classes = array("q"), array("q")
        self.image_keys: dict[tuple[Any, Any], int] = {}  # (id, file name)
        self.class_keys: dict[tuple[Any, Any], int] = {}  # (id, name)
        self._file_names: dict[str, Any] = {}
        self._class_names: dict[str, Any] = {}

    def take_tables(self, images: Iterator[Any], categories: Iterator[Any]) -> None:
        """Note the images and classes that a COCO object lists."""
        try:
            for image in images:
                self._file_names[_id_text(image["id"])] = name = image.get("file_name")
                self.image_keys.setdefault((image["id"], name), len(self.image_keys))
            for category in categories:
                self._class_names[_id_text(category["id"])] = name = category.get("name")
                self.class_keys.setdefault((category["id"], name), len(self.class_keys))
        except (KeyError, TypeError):
            raise ValueError("each of its `images` and `categories` must be an object with an id") from None

    def take(self, entry: Any) -> None:
        number = len(self.images) + 1
        if not isinstance(entry, dict):
            raise ValueError(f"entry {number} is not an object")
        key = "image_id"
        try:
            image_key = _id_and_name(entry, key, "file_name", self._file_names)
            if entry.get("frame"):  # a later frame or page is not the image that its file name stands for
                image_key = (image_key[0], None)
            image = self.image_keys.setdefault(image_key, len(self.image_keys))
            key = "category_id"
            class_key = _id_and_name(entry, key, "category_name", self._class_names)
            self.classes.append(self.class_keys.setdefault(class_key, len(self.class_keys)))
            for key, (_, width) in NUMBERS.items():
                value: Any = entry[key] if key in _REQUIRED else entry.get(key)
                if value is None and key not in _REQUIRED:
                    continue
                if width == 1:
                    self.numbers[key].append(float(value))
                elif isinstance(value, list) and len(value) == width:
                    self.numbers[key].extend(map(float, value))
                else:
                    raise TypeError
        except KeyError:
            raise ValueError(f"entry {number} has no {key!r}") from None
        except (TypeError, ValueError, OverflowError):
            value = json.dumps(entry.get(key), default=float)
            raise ValueError(f"entry {number} has the {key} {value:.80}") from None
        self.images.append(image)

    def finish(self) -> Candidates:
        fields, count = {}, len(self.images)
        for key, (name, width) in NUMBERS.items():
            values = np.frombuffer(self.numbers[key]).reshape(-1, width)
            if len(values) not in (0, count):
                raise ValueError(f"only {len(values)} of its {count} entries have {key!r}")
            if key in _REQUIRED and len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
                raise ValueError(f"entry {bad[0] + 1} has the {key} {values[bad[0]].squeeze().tolist()}")
            if key == "bbox":
                values[:, 2:] += values[:, :2]
            if len(values) or key in _REQUIRED:
                fields[name] = torch.from_numpy(values[:, 0] if width == 1 else values)
        images, classes = (torch.from_numpy(np.frombuffer(a, np.int64)) for a in (self.images, self.classes))
        named = all(name is not None for _, name in self.class_keys)
        file_names = [str(name or "") for _, name in self.image_keys]
        return Candidates(
            Detections(**fields, classes=classes, images=images),
            image_ids=[str(image_id) for image_id, _ in self.image_keys],
            file_names=file_names if any(file_names) else [],
            class_names=[str(name) for _, name in self.class_keys] if named else [],
            category_ids=[str(category_id) for category_id, _ in self.class_keys],
        )


def _id_text(value: Any) -> str:
    return str(value).removesuffix(".0")


def _id_and_name(entry: dict[str, Any], id_key: str, name_key: str, names: dict[str, Any]) -> tuple[Any, Any]:
    """An entry's id, which it may lack if it has a name, and its own name or else the listed one."""
    if (name := entry.get(name_key)) is not None:
        return entry.get(id_key), name
    return entry[id_key], names.get(_id_text(entry[id_key])) if names else None
