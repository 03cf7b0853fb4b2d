"""The page of before-and-after crops that `check-labels` writes."""

import io
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from softer_iou.ablation.report.files import template
from softer_iou.data import Dataset, read_image
from softer_iou.evaluation.label_checks import Finding
from softer_iou.inference.labels import MENDED_FROM, as_entry

_MOST_SHOWN = 200
_CROP_SIDE = 320  # pixels
_MARGIN = 0.25  # around the boxes, as a share of their longer side


def label_page(findings: Sequence[Finding], dataset: Dataset, title: str) -> str:
    """HTML that needs no other file, with the most doubtful of `findings`."""
    shown = findings[:_MOST_SHOWN]
    cards = [as_entry(finding, dataset.class_names) for finding in shown]
    by_image = sorted(range(len(shown)), key=lambda index: shown[index].record.path)
    for record, indices in groupby(by_image, lambda index: shown[index].record):
        rgb = read_image(record.path, record.apply_exif, dataset.white_level)
        for index in indices:
            cards[index] |= {"name": record.path.name, **_crop(rgb, shown[index])}
    counts = Counter(finding.kind for finding in findings if finding.doubt >= MENDED_FROM)
    return template("labels.html.j2").render(
        title=title,
        cards=cards,
        counts=counts,
        sure=MENDED_FROM,
        total=len(findings),
        images=len(dataset.images),
    )


def _crop(rgb: np.ndarray, finding: Finding) -> dict[str, Any]:
    """The `window` around the finding as x, y, width and height, and its `jpeg`."""
    corners = np.reshape([box for box in (finding.box, finding.suggested) if box], (-1, 2))
    margin = 4 + _MARGIN * np.ptp(corners, axis=0).max()
    x1, y1 = (corners.min(0) - margin).clip(0).astype(int).tolist()
    x2, y2 = (corners.max(0) + margin).clip(max=rgb.shape[1::-1]).astype(int).tolist()
    image, file = Image.fromarray(rgb[y1:y2, x1:x2]), io.BytesIO()
    image.thumbnail((_CROP_SIDE, _CROP_SIDE))
    image.save(file, "JPEG", quality=85)
    return {"window": (x1, y1, x2 - x1, y2 - y1), "jpeg": file.getvalue()}
