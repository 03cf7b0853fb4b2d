"""Detection on new images."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import overload

import numpy as np

from softer_iou.data import read_image
from softer_iou.detectors import InputImage
from softer_iou.detectors.detectron2.config import find_config, load_config
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.run_folder import trained_weights
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.learned.remover import NETWORKS
from softer_iou.postprocess.parser import Step, parse

logger = logging.getLogger(__name__)

Image = str | os.PathLike[str] | np.ndarray


def open_run(run: str | os.PathLike[str], device: str) -> Detectron2Detector:
    """The model of a run's folder or of a config file."""
    config = find_config(Path(run))
    cfg = load_config(config, ["MODEL.DEVICE", device])
    return Detectron2Detector.load(cfg, trained_weights(config, cfg))


def as_rgb(image: object) -> InputImage:
    """Read a path, or check an array."""
    return InputImage(read_image(Path(image)) if isinstance(image, str | os.PathLike) else np.asarray(image))


def _with_own_removers(pipeline: str, tuned_in: Path, run: Path) -> str:
    """`pipeline` for a run that may have been moved or copied from `tuned_in`, with its learned removers."""
    learned, steps = tuned_in / "learned", []
    for step in parse(pipeline):
        if step.stage.name in NETWORKS and (file := Path(step.settings["weights"])).is_relative_to(learned):
            own = run.resolve() / file.relative_to(tuned_in)
            step = Step(step.stage, step.settings | {"weights": str(own)})
        steps.append(step)
    return " | ".join(map(str, steps))


class Predictor:
    """A trained run, ready for images.

    Args:
        run: a run's folder, or a config file such as `best.yaml`. A folder's `ablation/best.yaml` supplies
            the pipeline, the calibration of σ and the score threshold, if it was tuned on these weights.
        pipeline, score_threshold: in place of the run's.
        device: "cpu" or "cuda"; by default CUDA where the machine has it.

    Attributes:
        class_names: what `Detections.classes` index.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        pipeline: str | None = None,
        score_threshold: float | None = None,
        device: str = "auto",
    ) -> None:
        self.detector = open_run(run, device)
        self.class_names = self.detector.class_names
        chosen = str(self.detector.heads.pipeline)
        threshold = self.detector.cfg.MODEL.SOFTER_IOU.SCORE_THRESHOLD
        if pipeline is None and (best := Path(run, "ablation", "best.yaml")).is_file():
            tuned = load_config(best).MODEL
            if self.detector.weights_digest == tuned.SOFTER_IOU.TUNED_ON:
                chosen = _with_own_removers(tuned.SOFTER_IOU.PIPELINE, Path(tuned.WEIGHTS).parent, Path(run))
                threshold = tuned.SOFTER_IOU.SCORE_THRESHOLD
            else:
                logger.warning("%s was tuned on other weights and is not used: run `ablate` again.", best)
        self.pipeline = Pipeline(pipeline or chosen)
        self.pipeline.check(self.detector.heads.available)
        self.detector.heads.keep_features = "features" in self.pipeline.needs
        self.score_threshold = threshold if score_threshold is None else score_threshold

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
            return [self._detect(image) for image in images]
        return self._detect(images)

    def _detect(self, image: object) -> Detections:
        seen = self.detector.with_branch()([as_rgb(image)])[0]
        final = self.pipeline(seen.candidates, seen.context)
        return final[final.scores >= self.score_threshold].replace(voters=None).to("cpu")
