"""Running the detector: once for the candidates, and once more for all the pipelines that need it live."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from softer_iou.ablation.source import Source
from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.postprocess.fields import STORED_FIELDS


def _key(source: Source, datasets: Sequence[Dataset]) -> str:
    """A hash of all that candidates depend on. Labels are left out: every run reads them afresh."""
    digest = hashlib.sha256(repr((source.fingerprint, tuple(source.class_names))).encode())
    for dataset in datasets:
        for image in dataset.images:
            digest.update(
                repr((dataset.split, image.id, image.width, image.height, image.apply_exif)).encode()
            )
            digest.update(image.path.read_bytes())
    return digest.hexdigest()


def collect(source: Source, datasets: Sequence[Dataset], path: Path, features: bool = False) -> Candidates:
    """The candidates of every image: from `path` if the same detector and images made it, else put there.

    The box head's `features` are too large for the file, so asking for them always runs the detector.
    """
    key = _key(source, datasets)
    if not features:
        with suppress(FileNotFoundError, UserError):
            if (stored := Candidates.load(path)).key == key:
                return stored
            del stored
    names = {*STORED_FIELDS, *(["features"] if features else [])}

    parts: dict[str, list[torch.Tensor]] = defaultdict(list)
    count, network_seconds, iou_head_seconds = 0, 0.0, 0.0
    for dataset in datasets:
        for batch in source.run(dataset):
            found = batch.candidates.replace(images=batch.candidates.images + count + batch.first_image)
            for name in names & found.columns().keys():
                parts[name].append(getattr(found, name).detach().cpu())
            network_seconds += batch.network_seconds
            iou_head_seconds += batch.iou_head_seconds
        count += len(dataset.images)
    candidates = Candidates(
        Detections(**{name: torch.cat(parts.pop(name)) for name in list(parts)}),
        image_ids=[str(image.id) for dataset in datasets for image in dataset.images],
        image_splits=[dataset.split for dataset in datasets for _ in dataset.images],
        class_names=list(source.class_names),
        key=key,
        network_ms=1000 * network_seconds / count,
        iou_head_ms=1000 * iou_head_seconds / count,
    )
    candidates.save(path)
    return candidates


def run_live(
    source: Source, dataset: Dataset, pipelines: Sequence[Pipeline]
) -> dict[Pipeline, tuple[Detections, float]]:
    """Each pipeline's final detections and its milliseconds per image, from one pass that they all share.

    Pipelines are called image by image. The first image, which pays for warming up, is not timed.
    """
    parts: dict[Pipeline, list[Detections]] = {pipeline: [] for pipeline in pipelines}
    seconds: dict[Pipeline, list[float]] = {pipeline: [] for pipeline in pipelines}
    for batch in source.run(dataset):
        for image in range(batch.num_images):
            candidates = batch.candidates[batch.candidates.images == image]
            for pipeline in parts:
                start = time.perf_counter()
                final = pipeline(candidates, batch.context).to("cpu")
                seconds[pipeline].append(time.perf_counter() - start)
                images = final.images + batch.first_image
                parts[pipeline].append(Detections(final.boxes, final.scores, final.classes, images=images))
    timed = {pipeline: times[1:] or times for pipeline, times in seconds.items()}
    return {p: (Detections.cat(parts[p]), 1000 * sum(timed[p]) / len(timed[p])) for p in parts}
