"""The candidates and labels of one split, ready to have many pipelines tried on them."""

import time
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.evaluation.align import align
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.candidates_file import Candidates

# Pipelines see about this many rows at once: enough to hide the cost of a call, few enough to stay in cache.
_CHUNK_ROWS = 100_000
_TIMED_IMAGES = 32
_NEXT = ("next_boxes", "next_std", "next_iou", "next_scores")
_FROM_IOU_HEAD = frozenset({"pred_iou", "context", *_NEXT})


class Bench:
    """Runs and times pipelines on the stored candidates of `dataset`'s images."""

    def __init__(self, candidates: Candidates, dataset: Dataset) -> None:
        self.dataset = dataset
        self.truth = Truth(dataset)
        self.candidates = align(candidates, dataset)
        self._iou_head_ms = candidates.iou_head_ms
        self._starts = np.searchsorted(self.candidates.images.numpy(), np.arange(len(dataset.images) + 1))

    def _images(self, first: int, stop: int) -> Detections:
        """The rows of a range of images, as views."""
        rows = slice(self._starts[first], self._starts[stop])
        return Detections(**{name: column[rows] for name, column in self.candidates.columns().items()})

    @cached_property
    def _chunks(self) -> list[Detections]:
        firsts = np.unique(self._starts[:-1] // _CHUNK_ROWS, return_index=True)[1]
        return [self._images(first, stop) for first, stop in pairwise([*firsts, len(self.dataset.images)])]

    @cached_property
    def _sample(self) -> list[Detections]:
        chosen = np.unique(np.linspace(0, len(self.dataset.images) - 1, _TIMED_IMAGES).astype(int))
        images = [self._images(index, index + 1) for index in chosen]
        return [image.replace(images=torch.zeros_like(image.images)) for image in images]

    def supports(self, pipeline: Pipeline) -> bool:
        """Whether the stored fields are all that `pipeline` needs."""
        return pipeline.needs <= self.candidates.fields

    def run(self, pipeline: Pipeline) -> Detections:
        """The final detections of every image."""
        unused = dict.fromkeys((*_NEXT, "features", "voters"))
        return Detections.cat([pipeline(chunk).replace(**unused) for chunk in self._chunks])

    def head_ms(self, pipeline: Pipeline) -> float:
        """The IoU head's milliseconds per image if `pipeline` uses it, else 0."""
        return self._iou_head_ms if pipeline.needs & _FROM_IOU_HEAD else 0.0

    def latency_ms(self, pipeline: Pipeline) -> float:
        """What `pipeline` adds per image when it is called on one at a time, the IoU head included."""
        seconds = np.empty((3, len(self._sample)))
        for repeat, index in np.ndindex(seconds.shape):
            start = time.perf_counter()
            pipeline(self._sample[index])
            seconds[repeat, index] = time.perf_counter() - start
        return 1000 * float(seconds.min(axis=0).mean()) + self.head_ms(pipeline)

    def looks_suppressed(self) -> bool:
        """Whether almost no box has a near twin. Raw candidates have many; NMS leaves none above IoU 0.7."""
        return len(self.run(Pipeline("nms(iou_threshold=0.75)"))) > 0.99 * len(self.candidates)
