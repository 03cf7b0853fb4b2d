"""Standalone IoU-Net: a run's backbone and IoU branch, applied to boxes from any other detector."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from softer_iou.data.class_map import listed, pair_names, read_class_map
from softer_iou.detectors.opening import open_run
from softer_iou.detectors.protocol import with_image_size
from softer_iou.errors import UserError
from softer_iou.inference.predictor import Image, as_input, check_given
from softer_iou.postprocess import Detections, Pipeline


class IoUNet:
    """Rescores and refines another detector's boxes.

    Args:
        run: a run's folder, or a config file such as the `best.yaml` of `ablate RUN --detections FILE`.
        pipeline: in place of the one that was tuned for other boxes, or else of a cautious default.
        class_names: what the other detector's class ids index. By default they are the run's.
        device: "cpu" or "cuda"; by default CUDA where the machine has it.
        class_map: the run's name for classes that `class_names` spells otherwise.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        pipeline: str | None = None,
        class_names: Sequence[str] | None = None,
        device: str = "auto",
        class_map: str | Mapping[str, str] | None = None,
    ) -> None:
        self.run = open_run(Path(run), device)
        default = self.run.untuned_for_other_boxes()
        self.pipeline = Pipeline(pipeline or self.run.for_other_boxes or default)
        self.class_names = self.run.class_names if class_names is None else tuple(class_names)
        if len(set(self.class_names)) < len(self.class_names):
            raise UserError("class_names holds a name twice: give each class its own")
        own = pair_names(self.class_names, self.run.class_names, read_class_map(class_map))
        unlearned = self.run.network_and_branch()[0].left_out
        self._own_classes = torch.tensor([-1 if index in unlearned else index for index in own])

    def __call__(self, image: Image, detections: Detections) -> Detections:
        """One image's `detections`, in its own pixels, after the pipeline: best first, on the CPU."""
        check_given(detections, self.pipeline)
        given = detections.to("cpu")
        for index in given.classes.unique().tolist():
            if not 0 <= index < len(self.class_names):
                raise UserError(
                    f"class {index} is not among the {len(self.class_names)} class names: give the other "
                    "detector's as class_names"
                )
            if self._own_classes[index] < 0:
                raise UserError(
                    f"the run cannot judge a {self.class_names[index]!r}: leave those boxes out, or give a "
                    f"class_map. It knows {listed(self.run.class_names)}"
                )
        pixels = as_input(image, self.run.white_level)
        # Each box's row travels with it, to give it back its own class and features.
        own = given.replace(classes=self._own_classes[given.classes], features=torch.arange(len(given)))
        output = self.run.judge_other_boxes(own, pixels)
        final = self.pipeline(with_image_size(output.candidates, pixels.wh), output.context).to("cpu")
        source = given[final.features]
        return final.replace(
            classes=source.classes, images=source.images, features=source.features, image_wh=None, voters=None
        )
