"""Fusing detectors and flips, beside the weighted box fusion of `ensemble-boxes` on the same boxes.

    python benchmarks/ensembles.py --data PATH [--pair A B]... [--flip RUN]...

A and B are results files that cover `val` and `test`. Both sides choose their settings on `val`.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from ensemble_boxes import weighted_boxes_fusion
from timing import best_times, markdown_table

from softer_iou import Detections, Pipeline, Predictor, ops
from softer_iou.ablation.fitting import fit_detections
from softer_iou.ablation.subject import Source
from softer_iou.data import Dataset, load_dataset
from softer_iou.detectors import detect
from softer_iou.detectors.views import Views
from softer_iou.evaluation import compare, evaluate, open_results, tie_results
from softer_iou.postprocess.merging import in_each_view

FLIPPED_IMAGES = {"val": 250, "test": 500}
# Each setting's choices, the default first. They are searched one setting at a time, twice over.
PEER_CHOICES = {
    "weights": [(1, 1), (2, 1), (1, 2), (5, 1), (1, 5), (20, 1), (1, 20)],
    "iou_thr": [0.55, 0.45, 0.65, 0.75, 0.85],
    "conf_type": ["avg", "max", "box_and_model_avg", "absent_model_aware_avg"],
}
Split = tuple[Sequence[Detections], Dataset]  # each source's boxes in all the images


def _peer_inputs(sources: Sequence[Detections], dataset: Dataset) -> list[tuple]:
    """For each image its size, and the boxes as fractions of it, the scores and the classes by source."""
    inputs = []
    for image, *parts in zip(
        dataset.images, *(s.by_image(len(dataset.images)) for s in sources), strict=True
    ):
        size = np.array([image.width, image.height] * 2)
        columns = [((p.boxes.numpy() / size).clip(0, 1), p.scores.numpy(), p.classes.numpy()) for p in parts]
        inputs.append((size, *zip(*columns, strict=True)))
    return inputs


def _peer(inputs: Sequence[tuple], settings: dict) -> list[tuple]:
    with warnings.catch_warnings(action="ignore"):  # of boxes without area
        return [weighted_boxes_fusion(*columns, **settings) for _, *columns in inputs]


def _peer_result(inputs: Sequence[tuple], settings: dict) -> Detections:
    pairs = zip(inputs, _peer(inputs, settings), strict=True)
    return Detections.join_images([Detections(b * size, s, c.astype(int)) for (size, *_), (b, s, c) in pairs])


def _tuned_peer(sources: Sequence[Detections], dataset: Dataset) -> dict:
    inputs, scores = _peer_inputs(sources, dataset), {}
    best = {name: choices[0] for name, choices in PEER_CHOICES.items()}

    def score(settings: dict) -> float:
        if (key := tuple(settings.values())) not in scores:
            scores[key] = evaluate(_peer_result(inputs, settings), dataset)["AP"]
        return scores[key]

    for _, (name, choices) in product(range(2), PEER_CHOICES.items()):
        best = max((best | {name: choice} for choice in choices), key=score)
    return best


def _row(name: str, val: Split, test: Split, ours: Callable[[], Detections]) -> list[str]:
    (sources, dataset), settings = test, _tuned_peer(*val)
    inputs, joined = _peer_inputs(*test), Detections.join_sources(sources)
    theirs = _peer_result(inputs, settings)
    result = compare(theirs, ours(), dataset)

    def plain(d: Detections) -> object:
        return ops.weighted_box_fusion(d.boxes, d.scores, d.sources, classes=d.classes, images=d.images)

    images = joined.by_image(len(inputs))
    works = [partial(_peer, inputs, settings), partial(plain, joined), lambda: list(map(plain, images)), ours]
    peer_seconds, *seconds = best_times(works, 0)
    return [
        name,
        ", ".join(f"{evaluate(source, dataset)['AP']:.1f}" for source in sources),
        f"{result['baseline_AP']:.1f}",
        f"**{result['baseline_AP'] + result['change']:.1f}**",
        "{:+.2f} ({:+.2f} to {:+.2f})".format(result["change"], *result["interval"]),
        ", ".join(f"{peer_seconds / own:.1f}×" for own in seconds),
    ]


def _pair(files: Sequence[Path], data: Path) -> list[str]:
    datasets = [load_dataset(data, split) for split in ("val", "test")]
    tied = [tie_results(open_results(file), data) for file in files]
    val, test = (([each.detections(dataset) for each in tied], dataset) for dataset in datasets)
    joined = Detections.join_sources(test[0])
    joined = joined[joined.images.argsort(stable=True)]
    sizes = np.array([(image.width, image.height) for image in test[1].images], np.float32)
    with tempfile.TemporaryDirectory() as folder:
        findings = fit_detections([Source(detections=file, data=data) for file in files], Path(folder))
        ours = partial(
            Pipeline(findings.tuned.pipeline), joined.replace(image_wh=sizes[joined.images.numpy()])
        )
        return _row(" + ".join(f"`{file.stem}`" for file in files), val, test, ours)


def _flip(path: Path, data: Path) -> list[str]:
    predictor, splits = Predictor(path), []
    detector = replace(predictor.run, views=Views(flip=True)).detector_for(predictor.pipeline)
    for split, count in FLIPPED_IMAGES.items():
        dataset = load_dataset(data, split).with_classes(predictor.class_names)
        dataset = replace(dataset, images=dataset.images[:count])
        candidates = Detections.join_images([each.candidates for each in detect(detector, dataset.images)])
        found = in_each_view(candidates, predictor.pipeline)
        splits.append(
            ([found[found.sources == side].replace(tile=None, tile_overlap=None) for side in (0, 1)], dataset)
        )
    return _row(f"`{path.name}` and its flip", *splits, partial(Pipeline("fuse"), found))


def run(data: Path, pairs: Sequence[Sequence[Path]] = (), flips: Sequence[Path] = ()) -> str:
    """A Markdown table."""
    rows = [*(_pair(files, data) for files in pairs), *(_flip(path, data) for path in flips)]
    speeds = "Speed: `ops` on all images, on each, and our whole pipeline"
    return markdown_table(["Sources", "Each alone", "Tuned WBF", "Ours", "Ours less WBF", speeds], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pair", dest="pairs", type=Path, nargs=2, action="append", default=[])
    parser.add_argument("--flip", dest="flips", type=Path, action="append", default=[], metavar="RUN")
    print(run(**vars(parser.parse_args())))
