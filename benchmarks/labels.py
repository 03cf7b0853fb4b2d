"""Finding and mending loose labels, beside cleanlab's ObjectLab, with a fifth of the boxes shaken.

python benchmarks/labels.py RUN... --data PATH [--split test]
python benchmarks/labels.py --data PATH --write DIR    # a shaken copy of every split, to train on
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from cleanlab.object_detection.rank import compute_badloc_box_scores
from shaking import shake
from sklearn.metrics import average_precision_score
from timing import markdown_table

from softer_iou import Detections, Predictor
from softer_iou.data import Dataset, load_dataset
from softer_iou.data.labels import Move
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.mending import check_target, write_mended
from softer_iou.evaluation.label_checks import check_labels
from softer_iou.inference.labels import MENDED_FROM, opinions
from softer_iou.ops.geometry import paired_iou

LOW_PROBABILITIES = (0.05, 0.1, 0.2, 0.3, 0.5)  # of ObjectLab, which gets the best on the scored split itself


def _objectlab(dataset: Dataset, found: Detections, low: float) -> np.ndarray:
    """Each label's doubt, by its score for badly placed boxes."""
    labels = [{"bboxes": each.boxes, "labels": each.classes} for each in dataset.images]
    predictions = []
    for own in found.by_image(len(labels)):
        rows, by_class = (
            torch.column_stack([own.boxes, own.scores]).numpy(),
            np.empty(len(dataset.class_names), object),
        )
        for index in range(len(by_class)):
            by_class[index] = rows[own.classes.numpy() == index]
        predictions.append(by_class)
    scores = compute_badloc_box_scores(labels=labels, predictions=predictions, low_probability_threshold=low)
    return 1 - np.nan_to_num(np.concatenate(scores), nan=1)


def _row(path: Path, clean: Dataset, seed: int) -> list[str]:
    dataset, masks = shake(clean, seed)
    labels, found = opinions(Predictor(path, score_threshold=0), dataset)
    is_shaken, truth = np.concatenate(masks), torch.tensor(np.vstack([each.boxes for each in clean.images]))
    starts = dict(zip(dataset.images, np.cumsum([0, *map(len, masks)]), strict=False))
    doubts, mended = np.zeros(len(labels)), labels.boxes.clone()
    for finding in check_labels(dataset, labels, found):
        if finding.kind == "loose":
            doubts[row := starts[finding.record] + finding.label] = finding.doubt
            if finding.doubt >= MENDED_FROM:
                mended[row] = torch.tensor(finding.suggested)
    theirs = max(
        average_precision_score(is_shaken, _objectlab(dataset, found, low)) for low in LOW_PROBABILITIES
    )
    before, after, regressed = (
        paired_iou(boxes.double(), truth) for boxes in (labels.boxes, mended, labels.next_boxes)
    )
    return [
        f"`{path.name}`",
        f"**{average_precision_score(is_shaken, doubts):.2f}**, {theirs:.2f}",
        f"{before[is_shaken].mean():.3f} → **{after[is_shaken].mean():.3f}**",
        f"{(mended != labels.boxes).any(1)[~is_shaken].float().mean():.1%}",
        f"{regressed[is_shaken].mean():.3f}, {regressed[~is_shaken].mean():.3f}",
    ]


def run(runs: Sequence[Path], data: Path, split: str = "test", seed: int = 0) -> str:
    """A Markdown table."""
    header = [
        "Run",
        "Average precision: ours, ObjectLab",
        "IoU of the shaken, after `--fix`",
        "Clean ones moved",
    ]
    rows = [_row(path, load_dataset(data, split), seed) for path in runs]
    return markdown_table([*header, "IoU if all were regressed: shaken, clean"], rows)


def write_shaken(data: Path, target: Path, seed: int = 0) -> None:
    """A copy of the dataset in which each split is shaken as `run` shakes it."""
    folder, moves = DatasetFolder(data), {}
    check_target(folder, target)
    for clean in map(folder.load, folder.splits):
        shaken, masks = shake(clean, seed)
        for old, new, mask in zip(clean.images, shaken.images, masks, strict=True):
            for row in np.flatnonzero(mask):
                boxes = tuple(old.boxes[row].tolist()), tuple(new.boxes[row].tolist())
                moves.setdefault(old.label_file, []).append(
                    Move(old.places[row], *boxes, (old.width, old.height))
                )
    write_mended(folder, moves, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--write", type=Path, metavar="DIR")
    args = parser.parse_args()
    write_shaken(args.data, args.write) if args.write else print(run(args.runs, args.data, args.split))
