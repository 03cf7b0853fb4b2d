"""Telling which pixels a split's boxes were drawn on, and refusing boxes in another frame or unit."""

from collections.abc import Sequence

import numpy as np

from softer_iou.data.images import ImageHeader
from softer_iou.data.labels import LabelledImage
from softer_iou.data.problems import Problems
from softer_iou.data.records import Format, ImageRecord

SLACK = 2  # pixels that a box may stick out by through rounding and 1-based corners

_FAR_OUT = 0.05  # of an image's side
_MANY = 0.1  # of a split's boxes


def drawn_upright(images: Sequence[tuple[LabelledImage, ImageHeader]], problems: Problems) -> list[bool]:
    """For each image, whether its labels were drawn after the EXIF turn.

    That is told by where its boxes fit, else by its stated size, else by the split's other photographs if
    they agree. Failing all, a photograph is upright, as viewers show it.
    """
    by_boxes, by_size = {}, {}
    for index, (entry, header) in enumerate(images):
        if header.upright != header.stored:
            if _fits(entry, header.upright) != _fits(entry, header.stored):
                by_boxes[index] = _fits(entry, header.upright)
            if entry.size in (header.upright, header.stored):
                by_size[index] = entry.size == header.upright
    contradicted = [index for index, upright in by_boxes.items() if by_size.get(index, upright) != upright]
    for index in contradicted:
        cause = "EXIF rotation, and a stated size that the boxes contradict; the boxes decide"
        problems.warn(images[index][0].path, cause, "upright" if by_boxes[index] else "as stored")
    # A tool that showed one image and measured the other did so for all of them.
    known = by_boxes if contradicted and len(set(by_boxes.values())) == 1 else by_size | by_boxes
    usual = set(known.values()) != {False}
    for entry, header in images:
        if header.turned and entry.labels and not known:
            problems.warn(entry.path, "EXIF rotation; the labels are read on the upright photograph")
    return [known.get(index, usual) or not header.turned for index, (_, header) in enumerate(images)]


def check_size(entry: LabelledImage, header: ImageHeader, format_: Format, problems: Problems) -> None:
    """Refuse labels that state another size than their image's, since it may have been resized.

    VOC's tools often write a stale size beside right boxes. That passes where no resizing explains it: the
    boxes do not fit the stated size, or its sides are swapped, or one side was cropped.
    """
    if entry.size is None or entry.size in (header.stored, header.upright):
        return
    detail = "{}x{} is stated for {} ({}x{})".format(*entry.size, entry.path.name, *header.upright)
    cause = "stated size that is not the image's"
    is_cropped = min(np.subtract(entry.size, header.upright)) == 0
    is_stale = is_cropped or entry.size == header.upright[::-1] or not _fits(entry, entry.size)
    if format_ == "voc" and (not entry.labels or (is_stale and _fits(entry, header.upright))):
        problems.warn(entry.label_file, f"{cause}; the image's is used", detail)
    else:
        problems.error(
            entry.label_file, f"{cause}; correct it, and the boxes if the image was resized", detail
        )


def holds_corners(images: Sequence[ImageRecord]) -> bool:
    """Whether a COCO split's `bbox` values are plainly [x1, y1, x2, y2].

    Every box must be sound when it is read that way, and then either many reach far out of their images as
    they are written, or each one's `area` or polygon agrees with the corners instead.
    """
    far_out, agreeing, total = 0, 0, 0
    for image in images:
        size, start = np.array([image.width, image.height]), image.boxes[:, :2]
        end = image.boxes[:, 2:] - start
        if (end < start).any() or (end > size + SLACK).any():
            return False
        agrees = np.isclose(image.areas, (end - start).prod(axis=1), rtol=0.001)
        for row, polygons in enumerate(image.segmentations or ()):
            if isinstance(polygons, list):
                outline = np.concatenate(polygons)
                agrees[row] |= np.allclose(outline.reshape(-1, 2).max(axis=0), end[row], atol=1)
        tells = start.max(axis=1, initial=0) > SLACK  # at the origin, the two readings are one
        far_out += int((image.boxes[:, 2:] > (1 + _FAR_OUT) * size).any(axis=1).sum())
        agreeing += int((agrees & tells).sum())
        total += int(tells.sum())
    return total > 0 and (far_out >= max(min(2, total), _MANY * total) or agreeing == total)


def _fits(entry: LabelledImage, size: tuple[int, int]) -> bool:
    return all(label.box[2] <= size[0] + SLACK and label.box[3] <= size[1] + SLACK for label in entry.labels)
