"""Detection on new images."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from softer_iou.data import read_image
from softer_iou.data.class_map import listed, pair_names
from softer_iou.detectors import InputImage
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.opening import as_tuned, open_run
from softer_iou.detectors.protocol import in_calls, with_image_size
from softer_iou.errors import UserError
from softer_iou.evaluation.class_reading import check_numbering
from softer_iou.postprocess import Context, Detections, Pipeline
from softer_iou.postprocess.fields import SOURCE_FIELDS
from softer_iou.postprocess.parser import NO_STEPS

logger = logging.getLogger(__name__)

_FAR_LARGER = 2.5  # times the side of the training images
_USUAL_SIDE = 1333  # pixels, for a run that does not record that side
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
        tile, flip: detect in tiles of this side (0 for none), and in a mirror too; by default as tuned.

    Attributes:
        class_names: what `Detections.classes` index.
        suggests_tiles: the next image that is far larger than the training images is logged.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        pipeline: str | None = None,
        score_threshold: float | None = None,
        device: str = "auto",
        model: FrozenModel | None = None,
        tile: int | None = None,
        flip: bool | None = None,
    ) -> None:
        if score_threshold is not None and math.isnan(score_threshold):
            raise UserError("the score threshold must be a number, not nan")
        run = Path(run)
        opened = open_run(run, device, model)
        opened = opened if pipeline else as_tuned(run, opened)
        self.run = replace(opened, views=opened.views.changed(tile, flip))
        self.class_names, self.suggests_tiles = self.run.class_names, True
        self.pipeline = Pipeline(pipeline or self.run.configured or self.run.given or NO_STEPS)
        self.score_threshold = self.run.score_threshold if score_threshold is None else score_threshold
        if self.run.detector:
            self.pipeline.check(self.run.views.around(self.run.detector).fields | {"image_wh"})
        elif tile or flip:
            raise UserError("tiles and flips run a detector, and this run was fitted to a results file")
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
        self,
        detections: Detections | Sequence[Detections],
        width: float,
        height: float,
        class_names: Any = None,
    ) -> Detections:
        """Apply a run that was fitted to results files to those detectors' boxes in one more image.

        Args:
            detections: in the pixels of an image of that `width` and `height`. An ensemble takes a list, in
                the order of its files, and then also a list of `class_names`.
            class_names: what their `classes` index. Without it they are the category ids of the fitted file
                or, if that named its classes, positions in this predictor's `class_names`.

        Returns:
            As a call does. Boxes of classes that the dataset did not have are left out.
        """
        if self.run.detector is not None:
            raise UserError("this run has a detector of its own: give other boxes to IoUNet")
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise UserError(f"the image's width and height must be positive, not {width} and {height}")
        parts: Any = detections if self.run.sources and isinstance(detections, list | tuple) else [detections]
        self.run.check_sources(len(parts))
        names = (class_names or [None] * len(parts)) if self.run.sources else [class_names]
        if len(names) != len(parts) or any(isinstance(own, str) for own in names):
            raise UserError("class_names must be a list of names, and for an ensemble one for each detector")
        own = [self._with_own_classes(*each) for each in zip(parts, names, self.run.class_maps, strict=True)]
        return self.finish(Detections.join_sources(own) if self.run.sources else own[0], (width, height))

    def _with_own_classes(
        self, detections: Detections, class_names: Sequence[str] | None, class_map: Mapping[str, str]
    ) -> Detections:
        check_given(detections, self.pipeline)
        given, by_id = detections.to("cpu"), all(key.lstrip("-").isdecimal() for key in class_map)
        ids, places = given.classes.unique(return_inverse=True)
        names = self.class_names if class_names is None else class_names
        if class_names is None and by_id:
            labels = [str(index) for index in ids.tolist()]
            check_numbering(labels, class_map, "Give the detector's class_names.")
        elif len(ids) and not 0 <= ids[0] <= ids[-1] < len(names):
            raise UserError(
                f"a class is not among the {len(names)} class names: give the detector's as class_names"
            )
        else:
            labels = [names[index] for index in ids.tolist()]
        class_map = {} if class_names is None and not by_id else class_map
        if max(pair_names(names, self.class_names, class_map), default=-1) < 0:
            raise UserError(f"none of class_names is among the run's classes, {listed(self.class_names)}")
        classes = torch.tensor(pair_names(labels, self.class_names, class_map), dtype=torch.int64)[places]
        return given.replace(classes=classes)[classes >= 0]

    def finish(
        self, candidates: Detections, wh: tuple[float, float], context: Context | None = None
    ) -> Detections:
        """The pipeline and the threshold, on one image's candidates with this predictor's classes."""
        final = self.pipeline(with_image_size(candidates.to("cpu"), wh), context)
        return final[final.scores >= self.score_threshold].replace(
            **dict.fromkeys(["voters", "image_wh", *SOURCE_FIELDS])
        )

    def _detect(self, images: list[InputImage]) -> list[Detections]:
        self.run.check_detects()
        side, usual = max(max(image.wh) for image in images), self.run.image_side or _USUAL_SIDE
        if side > _FAR_LARGER * usual and self.suggests_tiles and not self.run.views.tile:
            self.suggests_tiles = False
            logger.warning(
                "An image is %d pixels long, and this model is used to about %d, so it is shrunk %.0f times "
                "as far. To find objects that are small in it, give --tile %d (tile=%d in Python).",
                *(side, usual, side / usual, usual, usual),
            )
        pairs = zip(self.run.detector_for(self.pipeline)(images), images, strict=True)
        return [self.finish(output.candidates, image.wh, output.context) for output, image in pairs]
