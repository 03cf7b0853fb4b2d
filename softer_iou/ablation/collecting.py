"""Running the detector: once for the candidates, and once more for all the pipelines that need it live."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from softer_iou.data import Dataset
from softer_iou.data.images import FULL_RANGE
from softer_iou.detectors import Detector, Output, detect
from softer_iou.detectors.protocol import timing
from softer_iou.detectors.running import map_images
from softer_iou.errors import UserError
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.training import launch


def as_candidates(parts: Sequence[Detections], datasets: Sequence[Dataset]) -> Candidates:
    """The boxes of each of `datasets`, which share their classes, in the form of a candidates file."""
    starts = np.cumsum([0, *(len(dataset.images) for dataset in datasets)]).tolist()
    joined = [part.replace(images=part.images + start) for part, start in zip(parts, starts, strict=False)]
    images = [(dataset.split, image) for dataset in datasets for image in dataset.images]
    return Candidates(
        Detections.cat(joined).replace(image_wh=None),
        image_ids=[str(image.id) for _, image in images],
        image_splits=[split for split, _ in images],
        file_names=[f"{image.path.parent.name}/{image.path.name}" for _, image in images],
        class_names=list(datasets[0].class_names),
    )


def by_dataset(candidates: Candidates, datasets: Sequence[Dataset]) -> list[Detections]:
    """The inverse of `as_candidates`."""
    stored = candidates.detections
    starts = np.cumsum([0, *(len(dataset.images) for dataset in datasets)]).tolist()
    rows = np.searchsorted(stored.images.numpy(), starts)
    parts = [stored[rows[index] : rows[index + 1]] for index in range(len(datasets))]
    return [part.replace(images=part.images - start) for part, start in zip(parts, starts, strict=False)]


def collect(
    detector: Detector,
    datasets: Sequence[Dataset],
    folder: Path,
    white_level: int = FULL_RANGE,
    features: bool = False,
    keep: Path | None = None,
) -> Candidates:
    """The candidates of every image: from `folder` if the same detector and images made them, else put there.

    Args:
        features: keep the box head's features. They are too large for the file, so the detector always runs.
        keep: a file that must not be overwritten.
    """
    key = _key(detector, datasets, white_level)
    path, stored = _cache_file(folder, keep)
    if all(launch.gather(stored is not None and stored.key == key and not features)) and stored:
        return stored
    del stored

    def on_host(output: Output) -> Output:
        candidates = output.candidates if features else output.candidates.replace(features=None)
        return replace(output, candidates=candidates.to("cpu"), maps=None, context=None)

    with timing():
        outputs = [map_images(detector, dataset, on_host, white_level) for dataset in datasets]
    parts = [Detections.join_images([output.candidates for output in each]) for each in outputs]
    seconds = [(output.network_seconds, output.branch_seconds) for each in outputs for output in each]
    network_ms, branch_ms = (1000 * np.mean(seconds, axis=0)).tolist()
    candidates = replace(
        as_candidates(parts, datasets), key=key, network_ms=network_ms, iou_head_ms=branch_ms
    )
    if launch.is_first():
        candidates.save(path)
    return candidates


def _cache_file(folder: Path, keep: Path | None) -> tuple[Path, Candidates | None]:
    """The first name that is free or holds an earlier cache, which its `key` shows; and that cache."""
    paths = (folder / ("candidates.npz" if n == 1 else f"candidates-{n}.npz") for n in count(1))
    while (path := next(paths)).exists():
        try:
            if not (keep and path.samefile(keep)) and (stored := Candidates.load(path)).key:
                return path, stored
        except UserError:
            continue
    return path, None


def _key(detector: Detector, datasets: Sequence[Dataset], white_level: int) -> str:
    """A hash of all that candidates depend on. Labels are left out: every run reads them afresh."""
    digest = hashlib.sha256(repr((detector.fingerprint, detector.class_names, white_level)).encode())
    for dataset in datasets:
        for image in dataset.images:
            digest.update(
                repr((dataset.split, image.id, image.width, image.height, image.apply_exif)).encode()
            )
            digest.update(image.path.read_bytes())
    return digest.hexdigest()


def run_live(
    detector: Detector, dataset: Dataset, pipelines: Sequence[Pipeline], white_level: int = FULL_RANGE
) -> dict[Pipeline, tuple[Detections, float]]:
    """Each pipeline's final detections and its milliseconds per image, from one pass that they all share.

    The first image, which pays for warming up, is not timed.
    """
    parts: dict[Pipeline, list[Detections]] = {pipeline: [] for pipeline in pipelines}
    seconds: dict[Pipeline, list[float]] = {pipeline: [] for pipeline in pipelines}
    for output in detect(detector, dataset.images, white_level):
        for pipeline in parts:
            start = time.perf_counter()
            final = pipeline(output.candidates, output.context).to("cpu")
            seconds[pipeline].append(time.perf_counter() - start)
            parts[pipeline].append(final.replace(features=None, voters=None))
    return {
        pipeline: (Detections.join_images(parts[pipeline]), 1000 * float(np.mean(times[1:] or times)))
        for pipeline, times in seconds.items()
    }
