"""Training an IoU branch on the cached maps of a frozen model."""

import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from softer_iou.data import Dataset, ImageRecord
from softer_iou.data.policy import FittedImages
from softer_iou.detectors.frozen.cache import CachedImage, MapCache, check_origin
from softer_iou.detectors.frozen.heads import HEADS_FILE, Heads, StoredHeads, read_heads
from softer_iou.detectors.frozen.settings import HeadSettings
from softer_iou.detectors.module import FrozenModel
from softer_iou.errors import UserError
from softer_iou.files import claim_folder
from softer_iou.nn.iou_samples import TrainingImage
from softer_iou.ops.geometry import clip, is_proper
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.training.hardware import autocast, choose_dtype
from softer_iou.training.loop import train

logger = logging.getLogger(__name__)

CANDIDATES_FILE = "train_candidates.npz"
_CURVES_FILE = "metrics.json"

Batch = list[tuple[list[Tensor], TrainingImage]]


def train_heads(
    detector: FrozenModel, dataset: Dataset, folder: str | Path, settings: HeadSettings | None = None
) -> Candidates:
    """Train heads on `detector`'s maps of `dataset`, and leave them in `folder` for `load_heads`.

    The maps are cached in the folder until training ends. Called again, it continues where it was
    interrupted, or returns at once if it had finished.

    Returns:
        The detector's candidates on the images that were learned on, in the dataset's order. They are also
        left in the folder.

    Raises:
        UserError: the detector's classes are not the dataset's, no image has an object, or the folder holds
            a fit with another model, other data or other settings.
    """
    folder, settings = Path(folder), settings or HeadSettings()
    if detector.class_names != dataset.class_names:
        raise UserError("The detector must have the dataset's classes: use Renamed(detector, class_names).")
    order = np.random.default_rng(settings.schedule.seed).permutation(len(dataset.images))
    shuffled = dataset.subset(order[: settings.max_images])
    _check_objects(shuffled)
    if len(shuffled.images) < len(order):
        logger.info("Drawing %d of the %d training images.", len(shuffled.images), len(order))
    heads = Heads.for_model(detector, settings).to(detector.device)
    dtype = choose_dtype(settings.precision, detector.device)
    origin = {"model": detector.fingerprint, "data": _digest(shuffled), "settings": str(heads.arguments)}
    cache = MapCache(folder, origin)  # the schedule may change until training has finished
    origin = origin | {
        "schedule": str((settings.schedule_for(len(shuffled.images)), settings.images_per_step))
    }

    with claim_folder(folder):
        if (folder / HEADS_FILE).exists():
            check_origin(read_heads(folder).origin, origin, folder)
        else:
            count = cache.fill(detector, heads.neck, shuffled, settings.disk_gb)
            cached = shuffled.subset(range(count))
            _check_objects(cached)
            _candidates(cache, cached, np.argsort(order[:count]).tolist()).save(folder / CANDIDATES_FILE)
            batches = partial(_batches, cache, cached, settings, detector.device)
            schedule = replace(settings.schedule_for(count), float16=dtype == torch.float16)
            train(heads, partial(_losses, heads, dtype), batches, schedule, cache.folder)
            StoredHeads(heads, detector.spec, origin, FittedImages.of(cached)).save(folder)
            if (curves := cache.folder / _CURVES_FILE).exists():
                curves.replace(folder / f"heads_{_CURVES_FILE}")
        cache.delete()
        return Candidates.load(folder / CANDIDATES_FILE)


def _check_objects(dataset: Dataset) -> None:
    if all(record.crowd.all() for record in dataset.images):
        raise UserError(f"None of the {len(dataset.images)} images to learn on has a labelled object.")


def _digest(dataset: Dataset) -> str:
    """A hash of the pictures, their order and their labels, wherever the dataset lies."""
    digest = hashlib.sha256(str((sorted(FittedImages.of(dataset).marks), dataset.white_level)).encode())
    for record in dataset.images:
        digest.update(str((record.id, record.apply_exif)).encode(errors="replace"))
        for labels in (record.boxes, record.classes, record.crowd):
            digest.update(labels.tobytes())
    return digest.hexdigest()


def _candidates(cache: MapCache, dataset: Dataset, indices: list[int]) -> Candidates:
    # The copies let go of each file, of which only so many can be mapped into memory at once.
    parts = [{name: c.clone() for name, c in cache[index].candidates.columns().items()} for index in indices]
    return Candidates(
        Detections.join_images([Detections(**columns) for columns in parts]),
        [str(dataset.images[index].id) for index in indices],
        list(dataset.class_names),
        image_splits=[dataset.split] * len(indices),
    )


def _batches(
    cache: MapCache, dataset: Dataset, settings: HeadSettings, device: torch.device, first_step: int
) -> Iterator[Batch]:
    """The batches from `first_step` on. Each epoch's order follows from the seed and its number."""
    count, size = len(dataset.images), settings.images_per_step
    first_epoch, skipped = divmod(first_step * size, count)
    generators = (np.random.default_rng([settings.schedule.seed, e]) for e in itertools.count(first_epoch))
    indices = itertools.islice((i for each in generators for i in each.permutation(count)), skipped, None)
    while True:
        images = [(cache[index], dataset.images[index]) for index in itertools.islice(indices, size)]
        yield [
            ([each.to(device) for each in image.reduced], _training_image(image, record, device))
            for image, record in images
        ]


def _training_image(image: CachedImage, record: ImageRecord, device: torch.device) -> TrainingImage:
    """The labels, without crowds, and the candidates, in input pixels and within the image."""
    wh, candidates = image.input_wh, image.candidates
    scale = (wh / torch.tensor([record.width, record.height])).repeat(2)
    gt_boxes = clip(torch.tensor(record.boxes, dtype=torch.float32) * scale, wh)
    is_object = is_proper(gt_boxes) & ~torch.tensor(record.crowd)
    pred_boxes = clip(candidates.boxes * scale, wh)
    has_area = is_proper(pred_boxes)
    labels = gt_boxes[is_object], torch.tensor(record.classes)[is_object]
    predictions = pred_boxes[has_area], candidates.scores[has_area], candidates.classes[has_area]
    return TrainingImage(*(tensor.to(device) for tensor in (wh, *labels, *predictions)))


def _losses(heads: Heads, dtype: torch.dtype, batch: Batch) -> dict[str, Tensor]:
    """The mean of the images' losses. Each image goes alone, so that no map is padded."""
    by_name = defaultdict(list)
    with autocast(batch[0][1].wh.device, dtype):
        for reduced, image in batch:
            pyramid = heads.neck.from_reduced([each.to(dtype) for each in reduced])
            for name, loss in heads.branch.losses(pyramid, [image]).items():
                by_name[name].append(loss)
    return {name: torch.stack(losses).mean() for name, losses in by_name.items()}
