"""Training batches. Each depends only on the seed and its iteration, so a resumed run sees the same ones."""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from softer_iou.data import ImageRecord
from softer_iou.detectors.detectron2.transforms import Input, training_input
from softer_iou.errors import UserError
from softer_iou.progress import prefetch


def training_batches(cfg: CfgNode, records: Sequence[ImageRecord], start: int) -> Iterator[list[Input]]:
    """This process's share of every batch from iteration `start` to the end of the schedule."""
    size, processes, rank = cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size(), comm.get_rank()
    if size < 1 or size % processes:
        raise UserError(f"SOLVER.IMS_PER_BATCH is {size}, which {processes} processes cannot share evenly")
    if cfg.DATALOADER.SAMPLER_TRAIN not in ("TrainingSampler", "RepeatFactorTrainingSampler"):
        raise UserError(f"the sampler {cfg.DATALOADER.SAMPLER_TRAIN} is not supported")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        records = [record for record in records if not record.crowd.all()]
    if all(record.crowd.all() for record in records):
        raise UserError("the training split has no labelled objects")

    def load(job: tuple[int, list[int]]) -> list[Input]:
        iteration, indices = job
        rng, edges = np.random.default_rng([cfg.SEED, 1, iteration]), cfg.INPUT.MIN_SIZE_TRAIN
        # One size for the whole batch, so that no time goes on padding.
        ranged = cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range"
        edge = int(rng.integers(edges[0], edges[1] + 1) if ranged else rng.choice(edges))
        shared = list(zip(indices, rng.spawn(size), strict=True))[rank::processes]
        return [training_input(cfg, records[index], edge, own_rng) for index, own_rng in shared]

    jobs = islice(enumerate(_index_batches(cfg, records)), start, cfg.SOLVER.MAX_ITER)
    return prefetch(load, jobs, cfg.DATALOADER.NUM_WORKERS)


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
    by_class = np.sqrt(cfg.DATALOADER.REPEAT_THRESHOLD / np.maximum(share, 1e-12))
    return np.array([by_class[record.classes].max(initial=1.0) for record in records])
