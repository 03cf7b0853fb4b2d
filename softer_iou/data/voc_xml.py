"""One PASCAL VOC label file: reading it, writing it, and moving its boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lxml import etree
from lxml.builder import E

from softer_iou.data.labels import (
    BAD_FILE,
    BAD_OBJECT,
    Label,
    Move,
    class_name,
    flag,
    number,
    stated_size,
    turned_box,
)
from softer_iou.data.records import Dataset
from softer_iou.files import atomic_write

_CORNERS = {"xmin": 1, "ymin": 1, "xmax": 0, "ymax": 0}  # each with what VOC adds to a continuous coordinate


class Annotation(NamedTuple):
    """What an XML file says of its image."""

    filename: str
    size: tuple[int, int] | None
    labels: list[Label]
    faults: list[tuple[str, str]]  # (cause, detail), reported when the file's split is read


def read_annotation(file: Path) -> Annotation | None:
    """The file's labels, or None if it is some other kind of XML."""
    try:
        root = etree.fromstring(file.read_bytes().lstrip(), etree.XMLParser(remove_comments=True))
    except (etree.XMLSyntaxError, OSError) as error:
        return Annotation(
            "", None, [], [(BAD_FILE, f"not well-formed XML in the encoding it declares: {error}")]
        )
    for element in root.iter(etree.Element):
        element.tag = _plain(element.tag)
    if root.tag != "annotation" and root.find("object/bndbox") is None:
        return None
    labels, faults = [], []
    for index, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        try:
            labels.append(_label(element, f"object {index}"))
        except ValueError as error:
            faults.append((BAD_OBJECT, f"object {index}: {error}"))
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    return Annotation(root.findtext("filename", "").strip(), size, labels, faults)


def write_voc(folder: Path, dataset: Dataset) -> None:
    """Write `Annotations` for images that lie in `folder/JPEGImages`. Corners are whole pixels, from 1."""
    for image in dataset.images:
        size = E.size(E.width(str(image.width)), E.height(str(image.height)), E.depth("3"))
        root = E.annotation(E.filename(image.path.name), size)
        for box, index in zip(image.boxes.round().astype(int).tolist(), image.classes.tolist(), strict=True):
            corners = (E(tag, str(at + more)) for (tag, more), at in zip(_CORNERS.items(), box, strict=True))
            root.append(E.object(E.name(dataset.class_names[index]), E.difficult("0"), E.bndbox(*corners)))
        with atomic_write(folder / "Annotations" / f"{image.path.stem}.xml") as file:
            file.write(etree.tostring(root, encoding="utf-8", pretty_print=True))


def mend_voc(content: bytes, moves: Sequence[Move]) -> tuple[bytes, list[Move]]:
    """A label file with these boxes moved, and the moves that were made."""

    def children(parent: etree._Element, tag: str) -> list[etree._Element]:
        return [each for each in parent.iterchildren(etree.Element) if _plain(each.tag) == tag]

    root, made = etree.fromstring(content.lstrip()), []
    objects = [each for home in (root, *children(root, "objects")) for each in children(home, "object")]
    for move in moves:
        box = children(objects[int(move.where.removeprefix("object ")) - 1], "bndbox")[0]
        corners = {children(box, tag)[0]: more for tag, more in _CORNERS.items()}
        if move.starts_at(
            [number("".join(each.itertext(etree.Element))) - more for each, more in corners.items()]
        ):
            for (element, more), old, new in zip(corners.items(), move.old, move.new, strict=True):
                if new != old:
                    element[:], element.text = [], f"{new + more:.10g}"
            made.append(move)
    tree = root.getroottree()
    declared = content.lstrip().startswith(b"<?xml") or None
    return etree.tostring(
        tree, encoding=tree.docinfo.encoding, xml_declaration=declared
    ) if made else content, made


def _plain(tag: str) -> str:
    """A tag in lower case, without its namespace."""
    return tag.rpartition("}")[2].lower()


def _label(element: etree._Element, where: str) -> Label:
    box = element.find("bndbox")
    if box is None:
        raise ValueError("no <bndbox>")
    corners = {tag: box.findtext(tag) for tag in _CORNERS}
    if absent := [tag for tag, text in corners.items() if text is None]:
        raise ValueError(f"no <{absent[0]}>")
    x1, y1, x2, y2 = map(number, corners.values())
    rotation = element.findtext("attributes/attribute[name='rotation']/value")
    if rotation and number(rotation) and x2 > x1 and y2 > y1:
        x1, y1, x2, y2 = turned_box((x1 - 1, y1 - 1, x2, y2), rotation)
        x1, y1 = x1 + 1, y1 + 1  # VOC's corners count from 1
    name, difficult = class_name(element.findtext("name")), flag(element.findtext("difficult"))
    return Label(where, name, (x1, y1, x2, y2), difficult=difficult)
