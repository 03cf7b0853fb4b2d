"""Merging tiles, beside SAHI and supervision on the same boxes, on mosaics of a run's own dataset.

    python benchmarks/tiles.py RUN...

A tile is as high as one image, so the model sees objects at their usual size, and seams cut through them.
Each peer's settings are chosen on mosaics of `val`, and everything is scored on mosaics of `test`.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, product
from pathlib import Path

import numpy as np
import supervision as sv
import torch
from sahi.postprocess import combine
from sahi.prediction import ObjectPrediction
from timing import best_time, markdown_table, milliseconds

from softer_iou import Detections, Pipeline, Predictor
from softer_iou.data import Dataset, ImageRecord, load_dataset, read_image
from softer_iou.detectors import InputImage
from softer_iou.detectors.views import Views
from softer_iou.evaluation import evaluate
from softer_iou.postprocess.merging import in_each_view

ACROSS, MOST_MOSAICS, TIMED_BOXES = 3, {"val": 8, "test": 16}, 30_000
Mosaic = tuple[np.ndarray, ImageRecord]
# Gives the call that is timed, and the function that reads its result.
Merger = Callable[[Detections], tuple[Callable[[], object], Callable[..., Detections]]]


def mosaics(data: str, split: str) -> tuple[Dataset, list[Mosaic]]:
    """The images that were used, all of the split's commonest size, and their mosaics."""
    dataset = load_dataset(data, split)
    [((width, height), _)] = Counter((each.width, each.height) for each in dataset.images).most_common(1)
    alike = [each for each in dataset.images if (each.width, each.height) == (width, height)]
    alike, made = alike[: min(len(alike) // ACROSS**2, MOST_MOSAICS[split]) * ACROSS**2], []
    corners = [(x * width, y * height) * 2 for y, x in np.ndindex(ACROSS, ACROSS)]
    for parts in batched(alike, ACROSS**2):
        rgb = np.vstack(
            [np.hstack([read_image(each.path) for each in row]) for row in batched(parts, ACROSS)]
        )
        labels = {
            name: np.concatenate([getattr(each, name) for each in parts])
            for name in ("classes", "crowd", "difficult", "areas")
        }
        boxes = np.vstack([each.boxes + corner for each, corner in zip(parts, corners, strict=True)])
        made.append((rgb, ImageRecord(len(made), Path(), ACROSS * width, ACROSS * height, boxes, **labels)))
    return replace(dataset, images=alike), made


def _sahi(method: type, metric: str, threshold: float, found: Detections) -> tuple:
    rows = zip(found.boxes.clamp(min=0).tolist(), found.classes.tolist(), found.scores.tolist(), strict=True)
    objects = [ObjectPrediction(box, index, str(index), score=score) for box, index, score in rows]

    def read(merged: list) -> Detections:
        columns = [(each.bbox.to_xyxy(), each.score.value, each.category.id) for each in merged]
        return Detections(*map(list, zip(*columns, strict=True))) if merged else found[:0]

    return partial(method(threshold, metric, class_agnostic=False), objects), read


def _supervision(method: str, metric: str, threshold: float, found: Detections) -> tuple:
    theirs = Detections(found.boxes, found.scores, found.classes).to_supervision()
    theirs.data = {}
    call = partial(getattr(theirs, method), threshold, overlap_metric=sv.OverlapMetric[metric])
    return call, Detections.from_supervision


def _peers() -> dict[str, dict[str, Merger]]:
    """By library, each of its settings."""
    rules = list(product(("IOU", "IOS"), (0.3, 0.5, 0.7, 0.9)))
    methods = (combine.GreedyNMMPostprocess, combine.NMMPostprocess, combine.NMSPostprocess)
    return {
        "SAHI": {
            f"{method.__name__.removesuffix('Postprocess')}, {metric} {at}": partial(
                _sahi, method, metric, at
            )
            for method, (metric, at) in product(methods, rules)
        },
        "supervision": {
            f"{method}, {metric} {at}": partial(_supervision, method, metric, at)
            for method, (metric, at) in product(("with_nms", "with_nmm"), rules)
        },
    }


def _ours(found: Detections) -> tuple:
    return partial(Pipeline("fuse"), found), lambda merged: merged


def _score(merger: Merger, found: Sequence[Detections], dataset: Dataset) -> float:
    merged = [read(call()) for call, read in map(merger, found)]
    return _ap(merged, dataset)


def _ap(parts: Sequence[Detections], dataset: Dataset) -> float:
    plain = [Detections(each.boxes, each.scores, each.classes) for each in parts]
    return evaluate(Detections.join_images(plain), dataset)["AP"]


def _side_by_side(found: Sequence[Detections], wh: tuple[int, int]) -> Detections:
    """At least `TIMED_BOXES` rows as one image's: the mosaics, repeated in a grid."""
    parts, count = [], 0
    while count < TIMED_BOXES:
        part, (row, column) = found[len(parts) % len(found)], divmod(len(parts), 8)
        part = part.replace(sources=part.sources + 1000 * len(parts))
        parts.append(part.shift(column * wh[0], row * wh[1]))
        count += len(part)
    return Detections.cat(parts)


def in_tiles(predictor: Predictor, made: Sequence[Mosaic], tile: int) -> list[Detections]:
    """For each mosaic, the final detections of its tiles, not yet merged."""
    detector = replace(predictor.run, views=Views(tile)).detector_for(predictor.pipeline)
    return [in_each_view(detector([InputImage(rgb)])[0].candidates, predictor.pipeline) for rgb, _ in made]


def _rows(path: Path, timed: bool) -> list[list[str]]:
    predictor, splits = Predictor(path, score_threshold=0), {}
    for split in MOST_MOSAICS:
        singles, made = mosaics(predictor.run.data, split)
        found = in_tiles(predictor, made, min(singles.images[0].width, singles.images[0].height))
        splits[split] = found, replace(singles, images=[record for _, record in made])
    alone = _ap(predictor([each.path for each in singles.images]), singles)
    rows = [[f"`{path.name}`", f"Its {len(singles.images)} images one by one", f"{alone:.1f}", ""]]
    chosen = {"**Ours**": _ours}
    for library, mergers in _peers().items():
        best = max(mergers, key=lambda name: _score(mergers[name], *splits["val"]))
        chosen[f"{library}: {best}"] = mergers[best]
    large = _side_by_side(found, made[0][0].shape[1::-1])
    for name, merger in chosen.items():
        cost = milliseconds(best_time(merger(large)[0], 0.5, 1)) if timed else ""
        rows.append(["", name, f"{_score(merger, *splits['test']):.1f}", cost])
    return rows


def run(runs: Sequence[Path]) -> str:
    """A Markdown table. The first run's boxes are also timed."""
    with torch.no_grad():
        rows = [row for index, path in enumerate(runs) for row in _rows(path, index == 0)]
    return markdown_table(["Run", "Method", "AP", f"ms at {TIMED_BOXES:,} boxes"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    print(run(parser.parse_args().runs))
