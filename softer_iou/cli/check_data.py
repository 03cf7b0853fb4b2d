"""`softer-iou check-data`: what a dataset holds, and everything that is wrong with it."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from softer_iou.errors import UserError, printable

if TYPE_CHECKING:
    from softer_iou.data import Dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="a dataset's folder, COCO JSON file or YOLO data.yaml"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from softer_iou.data.loading import check_dataset
    from softer_iou.data.problems import describe

    datasets, problems = check_dataset(args.path)
    summary, found = _summarize(datasets), problems.errors + problems.warnings
    if args.json:
        print(json.dumps({**summary, "problems": [asdict(problem) for problem in found]}, indent=2))
    elif datasets:
        print(printable(_contents(summary)), describe(found) or "No problems.", sep="\n\n")
    if problems.errors:
        count = f"{args.path} cannot be used until its errors ({len(problems.errors)}) are fixed."
        raise UserError(count if datasets else describe(problems.errors))


def _summarize(datasets: Sequence["Dataset"]) -> dict[str, Any]:
    """Totals count an image once, however many splits list it."""
    images = {image.path: image for dataset in datasets for image in dataset.images}
    names = datasets[0].class_names if datasets else ()
    counts = Counter(index for image in images.values() for index in image.classes.tolist())
    return {
        "version": 1,
        "format": datasets[0].format if datasets else None,
        "images": len(images),
        "boxes": counts.total(),
        "classes": list(names),
        "boxes_per_class": {name: counts[index] for index, name in enumerate(names)},
        "splits": {
            each.split: {"images": len(each.images), "boxes": sum(len(image.boxes) for image in each.images)}
            for each in datasets
        },
    }


def _contents(summary: dict[str, Any]) -> str:
    return "\n".join(
        [
            f"{summary['format'].upper()} dataset: {summary['images']} images, {summary['boxes']} boxes",
            f"\n{'images':>9}{'boxes':>9}  split",
            *(f"{each['images']:9}{each['boxes']:9}  {name}" for name, each in summary["splits"].items()),
            f"\n{'boxes':>18}  class",
            *(f"{count:18}  {name}" for name, count in summary["boxes_per_class"].items()),
        ]
    )
