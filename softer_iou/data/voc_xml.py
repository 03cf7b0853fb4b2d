"""One PASCAL VOC label file."""

from pathlib import Path
from typing import NamedTuple

from lxml import etree

from softer_iou.data.labels import (
    BAD_FILE,
    BAD_OBJECT,
    Label,
    class_name,
    flag,
    number,
    stated_size,
    turned_box,
)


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
        element.tag = element.tag.rpartition("}")[2].lower()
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


def _label(element: etree._Element, where: str) -> Label:
    box = element.find("bndbox")
    if box is None:
        raise ValueError("no <bndbox>")
    corners = {tag: box.findtext(tag) for tag in ("xmin", "ymin", "xmax", "ymax")}
    if absent := [tag for tag, text in corners.items() if text is None]:
        raise ValueError(f"no <{absent[0]}>")
    x1, y1, x2, y2 = map(number, corners.values())
    rotation = element.findtext("attributes/attribute[name='rotation']/value")
    if rotation and number(rotation) and x2 > x1 and y2 > y1:
        x1, y1, x2, y2 = turned_box((x1 - 1, y1 - 1, x2, y2), rotation)
        x1, y1 = x1 + 1, y1 + 1  # VOC's corners count from 1
    name, difficult = class_name(element.findtext("name")), flag(element.findtext("difficult"))
    return Label(where, name, (x1, y1, x2, y2), difficult=difficult)
