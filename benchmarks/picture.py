"""Draw the README's picture: the `test` images whose boxes a fitted run tightens most, before and after."""

import argparse
import json
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from softer_iou import Predictor
from softer_iou.data import ImageRecord, load_dataset, read_image
from softer_iou.ops.geometry import pairwise_iou

IMAGES = 5


def _fit(predictor: Predictor, record: ImageRecord) -> float:
    """The mean of each label's and each detection's best IoU with the other kind."""
    ious = pairwise_iou(predictor(record.path).boxes, torch.tensor(record.boxes).float())
    return float(torch.cat([ious.amax(0), ious.amax(1)]).mean()) if ious.numel() else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    report = json.loads((args.run / "ablation" / "report.json").read_text(encoding="utf-8"))
    before = Predictor(
        args.run, report["rows"][0]["pipeline"], report["operating_points"]["baseline"]["threshold"]
    )
    after, records = Predictor(args.run), load_dataset(before.run.data, "test").images
    records = sorted(records, key=lambda each: _fit(before, each) - _fit(after, each))[:IMAGES]
    figure = Figure(figsize=(2 * IMAGES + 0.3, 4.1), layout="constrained")
    sides = [("As given", before, "#ff9d5c"), ("With softer-iou", after, "#3dffb5")]
    for row, (title, predictor, colour) in zip(figure.subplots(2, IMAGES), sides, strict=True):
        row[0].set_ylabel(title, size=12)
        for axes, record in zip(row, records, strict=True):
            axes.imshow(
                read_image(record.path), extent=(0, record.width, record.height, 0), interpolation="bicubic"
            )
            axes.set(xticks=[], yticks=[])
            found = predictor(record.path).boxes.numpy()
            for boxes, style in [
                (found, {"ec": colour, "lw": 1.4}),
                (record.boxes, {"ec": "w", "lw": 0.7, "ls": "--"}),
            ]:
                for box in boxes:
                    axes.add_patch(Rectangle(box[:2], *(box[2:] - box[:2]), fill=False, **style))
    figure.savefig(args.output, dpi=120, pil_kwargs={"quality": 88, "subsampling": 0})


if __name__ == "__main__":
    main()
