"""Training batches. Each depends only on the seed and its iteration, so a resumed run sees the same ones."""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
from detectron2.config import CfgNode

from softer_iou.data import ImageRecord
from softer_iou.detectors.detectron2.transforms import Input, mirrored_keypoints, training_input
from softer_iou.errors import UserError
from softer_iou.progress import prefetch
from softer_iou.training import launch


def training_batches(cfg: CfgNode, records: Sequence[ImageRecord], start: int) -> Iterator[list[Input]]:
    """This process's share of every batch from iteration `start` to the end of the schedule."""
    size, processes, rank = cfg.SOLVER.IMS_PER_BATCH, launch.world_size(), launch.rank()
    if size % processes:
        raise UserError(f"SOLVER.IMS_PER_BATCH is {size}, which {processes} processes cannot share evenly")
    ranged, edges = cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range", cfg.INPUT.MIN_SIZE_TRAIN
    if ranged and len(edges) != 2:
        raise UserError(f"INPUT.MIN_SIZE_TRAIN is {edges}, and must be two sizes for the sampling 'range'")
    mirrored = None
    if cfg.MODEL.KEYPOINT_ON and not cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR:
        mirrored, fewest = mirrored_keypoints(cfg), cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE
        records = [record for record in records if _visible_keypoints(record) >= fewest]
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        records = [record for record in records if not record.crowd.all()]
    if all(record.crowd.all() for record in records):
        raise UserError("the training split has no image with labelled objects that the config lets through")

    def load(job: tuple[int, list[int]]) -> list[Input]:
        iteration, indices = job
        rng = np.random.default_rng([cfg.SEED, 1, iteration])
        # One size for the whole batch, so that no time goes on padding.
        edge = int(rng.integers(min(edges), max(edges) + 1) if ranged else rng.choice(edges))
        shared = list(zip(indices, rng.spawn(size), strict=True))[rank::processes]
        return [training_input(cfg, records[index], edge, own_rng, mirrored) for index, own_rng in shared]

    jobs = islice(enumerate(_index_batches(cfg, records)), start, cfg.SOLVER.MAX_ITER)
    return prefetch(load, jobs, cfg.DATALOADER.NUM_WORKERS)


def _visible_keypoints(record: ImageRecord) -> int:
    return sum(flag > 0 for points in record.keypoints or () if points for flag in points[2::3])


def _index_batches(cfg: CfgNode, records: Sequence[ImageRecord]) -> Iterator[list[int]]:
    """Endless shuffled epochs, with landscape and portrait images in separate batches."""
    groups = [cfg.DATALOADER.ASPECT_RATIO_GROUPING and record.width > record.height for record in records]
    repeats = _repeats(cfg, records)
    waiting: dict[bool, list[int]] = {False: [], True: []}
    for epoch in count():
        rng = np.random.default_rng([cfg.SEED, 0, epoch])
        times = (repeats + rng.random(len(records))).astype(int)
        for index in rng.permutation(np.repeat(np.arange(len(records)), times)).tolist():
            waiting[groups[index]].append(index)
            if len(waiting[groups[index]]) == cfg.SOLVER.IMS_PER_BATCH:
                yield waiting[groups[index]]
                waiting[groups[index]] = []


def _repeats(cfg: CfgNode, records: Sequence[ImageRecord]) -> np.ndarray:
    """How often each image comes per epoch: once, or by its rarest class as in LVIS (Gupta et al. 2019)."""
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        return np.ones(len(records))
    share = np.bincount(np.concatenate([np.unique(record.classes) for record in records])) / len(records)
    by_class = cfg.DATALOADER.REPEAT_THRESHOLD / np.maximum(share, 1e-12)
    by_class = np.sqrt(by_class) if cfg.DATALOADER.get("REPEAT_SQRT", True) else by_class
    return np.array([by_class[record.classes].max(initial=1.0) for record in records])
