"""Pictures of detections."""

import colorsys
from collections.abc import Sequence
from functools import cache

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from softer_iou.postprocess import Detections

_Z_90 = 1.645  # a normal variable is within this many σ nine times in ten


def draw_detections(rgb: np.ndarray, detections: Detections, class_names: Sequence[str]) -> Image.Image:
    """Each box with its class, score and predicted IoU, and a band for each edge's 90% interval."""
    picture = Image.fromarray(rgb)
    pen = ImageDraw.Draw(picture, "RGBA")
    unit = max(1.0, max(picture.size) / 640)
    font = _font(round(11 * unit))
    rows = detections.scores.argsort(stable=True).tolist()  # the best are drawn last
    boxes, classes = detections.boxes.tolist(), detections.classes.tolist()
    for row in rows:
        x1, y1, x2, y2 = boxes[row]
        x1, x2, y1, y2 = *sorted((x1, x2)), *sorted((y1, y2))
        colour = _colour(classes[row])
        if detections.box_std is not None:
            left, top, right, bottom = (_Z_90 * detections.box_std[row]).clamp(0, max(picture.size)).tolist()
            for band in (
                (x1 - left, y1, x1 + left, y2),
                (x1, y1 - top, x2, y1 + top),
                (x2 - right, y1, x2 + right, y2),
                (x1, y2 - bottom, x2, y2 + bottom),
            ):
                pen.rectangle(band, fill=(*colour, 64))
        pen.rectangle((x1, y1, x2, y2), outline=colour, width=round(1.5 * unit))
    for row in rows:
        label = f" {class_names[classes[row]]} {detections.scores[row]:.2f} "
        if detections.pred_iou is not None:
            label += f"IoU {detections.pred_iou[row]:.2f} "
        width, height = pen.textlength(label := label.replace("\n", " "), font), 14 * unit
        x, y = max(0, min(boxes[row][0], picture.width - width)), max(0, boxes[row][1] - height)
        pen.rectangle((x, y, x + width, y + height), fill=(*_colour(classes[row]), 225))
        pen.text((x, y), label, fill="black", font=font)
    return picture


def _colour(index: int) -> tuple[int, ...]:
    """Bright colours whose hues stay far apart, by the golden ratio."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.14 + 0.618 * index) % 1, 0.65, 1))


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont("DejaVu Sans"), size)
