"""The candidates and labels of one split, ready to have many pipelines tried on them."""

import time
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.data.policy import folds
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import BRANCH_FIELDS, Detections, Pipeline
from softer_iou.postprocess.fields import SOURCE_FIELDS
from softer_iou.postprocess.learned.correction import Corrected, load_corrector, weigh
from softer_iou.progress import prefetch

# Pipelines see about this many rows at once: enough to hide the cost of a call, few enough to stay in cache.
_CHUNK_ROWS = 30_000
_TIMED_IMAGES = 32
_NOT_FINAL = dict.fromkeys({*BRANCH_FIELDS, *SOURCE_FIELDS, "features", "voters", "image_wh"} - {"pred_iou"})


class LabelledCandidates:
    """Runs and times pipelines on the stored candidates of `dataset`'s images.

    Args:
        candidates: by image, indexing the images and classes of `dataset`.
        branch_ms, network_ms: what the IoU branch, and the network before it, took for an image.

    Attributes:
        cross_fitted: the files of the correctors that learned on these images. Each image is corrected by
            the one member of such a corrector that has not seen it.
        live: for pipelines that need the network itself, the final detections and milliseconds per image.
    """

    def __init__(
        self, candidates: Detections, dataset: Dataset, branch_ms: float = 0.0, network_ms: float = 0.0
    ) -> None:
        sizes = torch.tensor([(image.width, image.height) for image in dataset.images], dtype=torch.float32)
        self.candidates = candidates.replace(image_wh=sizes[candidates.images])
        self.dataset, self.truth = dataset, Truth(dataset)
        self.branch_ms, self.network_ms = branch_ms, network_ms
        self.live: dict[Pipeline, tuple[Detections, float]] = {}
        self.cross_fitted: set[str] = set()
        self._corrections: dict[str, list[Corrected]] = {}
        self._starts = np.searchsorted(candidates.images.numpy(), np.arange(len(dataset.images) + 1))

    def __len__(self) -> int:
        """The number of images."""
        return len(self.dataset.images)

    @cached_property
    def folds(self) -> np.ndarray:
        """Each image's fold in cross-validation."""
        return folds(self.dataset)

    @cached_property
    def has_probabilities(self) -> bool:
        """Whether the scores can be multiplied, which logits cannot."""
        return not bool((self.candidates.scores < 0).any())

    def supports(self, pipeline: Pipeline) -> bool:
        """Whether `run` can give the result of `pipeline`."""
        suits_scores = self.has_probabilities or not pipeline.needs_probabilities
        return pipeline in self.live or (pipeline.needs <= self.candidates.fields and suits_scores)

    def run(self, pipeline: Pipeline) -> Detections:
        """The final detections of every image."""
        if start := self._live_start(pipeline):
            return Pipeline(pipeline.steps[len(start.steps) :])(self.live[start][0])
        chunks = iter(self._chunks)
        first = pipeline.steps[0] if pipeline.steps and self.candidates.tile is None else None
        if first and first.stage.name == "correct":
            weighing = first.setting("strength"), first.setting("score_weight")
            pairs = zip(self._chunks, self._corrected(first.setting("weights")), strict=True)
            chunks, pipeline = (weigh(*pair, *weighing) for pair in pairs), Pipeline(pipeline.steps[1:])
        # The kernels release the interpreter lock. A plug-in's stage may not be safe on several threads.
        are_ours = all(step.stage.function.__module__.startswith("softer_iou.") for step in pipeline.steps)
        threads = min(torch.get_num_threads(), len(self._chunks)) if are_ours else 1

        def finish(chunk: Detections) -> Detections:
            return pipeline(chunk).replace(**_NOT_FINAL)

        return Detections.cat(list(prefetch(finish, chunks, threads) if threads > 1 else map(finish, chunks)))

    def branch_cost_ms(self, pipeline: Pipeline) -> float:
        """The IoU branch's milliseconds per image if `pipeline` uses it, else 0."""
        return self.branch_ms if pipeline.needs_branch else 0.0

    def latency_ms(self, pipeline: Pipeline) -> float:
        """What `pipeline` adds per image when it is called on one at a time, the IoU branch included."""
        if start := self._live_start(pipeline):
            return self.live[start][1] + self.branch_cost_ms(pipeline)
        seconds = np.empty((3, len(self._timed_images)))
        for repeat, index in np.ndindex(seconds.shape):
            began = time.perf_counter()
            pipeline(self._timed_images[index])
            seconds[repeat, index] = time.perf_counter() - began
        return 1000 * float(seconds.min(axis=0).mean()) + self.branch_cost_ms(pipeline)

    def looks_suppressed(self) -> bool:
        """Whether almost no box has a near twin. Raw candidates have many; NMS leaves none above IoU 0.7."""
        return len(self.run(Pipeline("nms(iou_threshold=0.75)"))) > 0.99 * len(self.candidates)

    def _live_start(self, pipeline: Pipeline) -> Pipeline | None:
        """The live pipeline that `pipeline` is, or is followed by a calibration."""
        calibrates = bool(pipeline.steps) and pipeline.steps[-1].stage.name == "calibrate"
        starts = [pipeline, Pipeline(pipeline.steps[:-1])] if calibrates else [pipeline]
        return next((start for start in starts if start in self.live), None)

    def _corrected(self, file: str) -> list[Corrected]:
        """The corrector's opinion of each chunk, which no setting of the stage changes."""
        if file not in self._corrections:
            members = torch.from_numpy(self.folds) if file in self.cross_fitted else None
            self._corrections[file] = [
                load_corrector(file).predict(chunk, None if members is None else members[chunk.images])
                for chunk in self._chunks
            ]
        return self._corrections[file]

    def _rows_of(self, first_image: int, stop_image: int) -> Detections:
        return self.candidates[self._starts[first_image] : self._starts[stop_image]]

    @cached_property
    def _chunks(self) -> list[Detections]:
        firsts = np.unique(self._starts[:-1] // _CHUNK_ROWS, return_index=True)[1]
        return [self._rows_of(first, stop) for first, stop in pairwise([*firsts, len(self)])]

    @cached_property
    def _timed_images(self) -> list[Detections]:
        chosen = np.unique(np.linspace(0, len(self) - 1, _TIMED_IMAGES).astype(int))
        images = [self._rows_of(index, index + 1) for index in chosen]
        return [image.replace(images=torch.zeros_like(image.images)) for image in images]
