"""Detection on new images."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import overload

import numpy as np
import torch

from softer_iou.data import read_image
from softer_iou.data.class_map import listed, pair_names
from softer_iou.detectors import InputImage
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.opening import open_run, tuned_settings
from softer_iou.detectors.protocol import in_calls, with_image_size
from softer_iou.errors import UserError
from softer_iou.evaluation.class_reading import check_numbering
from softer_iou.postprocess import Context, Detections, Pipeline

Image = str | os.PathLike[str] | np.ndarray


def as_input(image: object, white_level: int) -> InputImage:
    """Read a path, or check an array."""
    if isinstance(image, str | os.PathLike):
        return InputImage(read_image(Path(image), white_level=white_level), Path(image))
    return InputImage(np.asarray(image))


def check_given(detections: Detections, pipeline: Pipeline) -> None:
    """Raise UserError unless `detections`, from another detector, are of one image and suit `pipeline`."""
    if not isinstance(detections, Detections):
        raise UserError(f"give Detections(boxes, scores, classes), not {type(detections).__name__}")
    if len(detections.images.unique()) > 1:
        raise UserError("these detections are of several images: give each image with its own rows")
    if pipeline.needs_probabilities and bool((detections.scores < 0).any()):
        raise UserError(f"some scores are negative, and '{pipeline}' multiplies them: apply a sigmoid first")
    if any(step.stage.name == "correct" for step in pipeline.steps) and bool((detections.scores > 1).any()):
        raise UserError(
            "some scores are above 1, and the corrector learned on scores from 0 to 1: scale them"
        )


class Predictor:
    """A trained or fitted run, ready for images.

    Args:
        run: a run's folder, or a config file such as `best.yaml`. The folder's `ablation/best.yaml` supplies
            the pipeline, the calibration of σ and the score threshold, if it was tuned on these weights.
        pipeline, score_threshold: in place of the run's.
        device: "cpu" or "cuda"; by default CUDA where the machine has it.
        model: for a run that was fitted to a `ModuleDetector`, that detector.

    Attributes:
        class_names: what `Detections.classes` index.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        pipeline: str | None = None,
        score_threshold: float | None = None,
        device: str = "auto",
        model: FrozenModel | None = None,
    ) -> None:
        if score_threshold is not None and math.isnan(score_threshold):
            raise UserError("the score threshold must be a number, not nan")
        self.run = open_run(Path(run), device, model)
        self.class_names = self.run.class_names
        spec, threshold = (
            (pipeline, self.run.score_threshold) if pipeline else tuned_settings(Path(run), self.run)
        )
        self.pipeline = Pipeline(spec)
        self.score_threshold = threshold if score_threshold is None else score_threshold
        if self.run.detector:
            self.pipeline.check(self.run.detector.fields | {"image_wh"})
        if self.run.detectron2:
            self.run.detectron2.heads.keep_features = "features" in self.pipeline.needs

    @overload
    def __call__(self, images: Image) -> Detections: ...
    @overload
    def __call__(self, images: list[Image] | tuple[Image, ...]) -> list[Detections]: ...

    def __call__(self, images: Image | Sequence[Image]) -> Detections | list[Detections]:
        """Detections in the image's own pixels, best first, on the CPU.

        An image is a path or an RGB uint8 array (H, W, 3). A list of them, or an array (N, H, W, 3), gives
        a list.
        """
        if isinstance(images, list | tuple) or (isinstance(images, np.ndarray) and images.ndim == 4):
            inputs = (as_input(image, self.run.white_level) for image in images)
            calls = in_calls(inputs, lambda image: image.rgb.size)
            return [detections for call in calls for detections in self._detect(call)]
        return self._detect([as_input(images, self.run.white_level)])[0]

    def improve(
        self, detections: Detections, width: float, height: float, class_names: Sequence[str] | None = None
    ) -> Detections:
        """Apply a run that was fitted to a results file to that detector's boxes in one more image.

        Args:
            detections: in the pixels of an image of that `width` and `height`.
            class_names: what their `classes` index. Without it they are the category ids of the fitted file
                or, if that named its classes, positions in this predictor's `class_names`.

        Returns:
            As a call does. Boxes of classes that the dataset did not have are left out.
        """
        if self.run.detector is not None:
            raise UserError("this run has a detector of its own: give other boxes to IoUNet")
        check_given(detections, self.pipeline)
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise UserError(f"the image's width and height must be positive, not {width} and {height}")
        given, by_id = detections.to("cpu"), all(key.lstrip("-").isdecimal() for key in self.run.class_map)
        ids, places = given.classes.unique(return_inverse=True)
        names = self.class_names if class_names is None else class_names
        if class_names is None and by_id:
            labels = [str(index) for index in ids.tolist()]
            check_numbering(labels, self.run.class_map, "Give the detector's class_names.")
        elif len(ids) and not 0 <= ids[0] <= ids[-1] < len(names):
            raise UserError(
                f"a class is not among the {len(names)} class names: give the detector's as class_names"
            )
        else:
            labels = [names[index] for index in ids.tolist()]
        class_map = {} if class_names is None and not by_id else self.run.class_map
        if max(pair_names(names, self.class_names, class_map), default=-1) < 0:
            raise UserError(f"none of class_names is among the run's classes, {listed(self.class_names)}")
        own = pair_names(labels, self.class_names, class_map)
        classes = torch.tensor(own, dtype=torch.int64)[places]
        return self.finish(given.replace(classes=classes)[classes >= 0], (width, height))

    def finish(
        self, candidates: Detections, wh: tuple[float, float], context: Context | None = None
    ) -> Detections:
        """The pipeline and the threshold, on one image's candidates with this predictor's classes."""
        final = self.pipeline(with_image_size(candidates.to("cpu"), wh), context)
        return final[final.scores >= self.score_threshold].replace(voters=None, image_wh=None)

    def _detect(self, images: list[InputImage]) -> list[Detections]:
        pairs = zip(self.run.detector_for(self.pipeline)(images), images, strict=True)
        return [self.finish(output.candidates, image.wh, output.context) for output, image in pairs]
