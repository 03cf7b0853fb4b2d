"""Standalone IoU-Net: a run's backbone and IoU branch, applied to boxes from any other detector."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from softer_iou.data import Dataset
from softer_iou.detectors import Detector
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.source import DetectorSource
from softer_iou.detectors.results_file import ResultsFile
from softer_iou.detectors.with_branch import WithBranch, judge, with_maps
from softer_iou.errors import UserError
from softer_iou.evaluation import max_detections
from softer_iou.evaluation.align import align
from softer_iou.inference.predictor import Image, as_rgb, open_run
from softer_iou.modeling.config import default_pipeline_spec
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.candidates_file import Candidates


def _branch_fields(detector: Detectron2Detector) -> frozenset[str]:
    if detector.heads.iou_branch is None:
        raise UserError(
            f"{detector.cfg.MODEL.WEIGHTS} has no IoU branch to judge other boxes with: add one with "
            "`train --freeze-detector`"
        )
    return detector.heads.iou_branch.fields


class IoUNet:
    """Rescores and refines another detector's boxes.

    Args:
        run: a run's folder, or a config file such as the `best.yaml` of `ablate RUN --detections FILE`.
        pipeline: in place of the config's own, or of the default for its IoU branch.
        class_names: what the other detector's class ids index. By default they are the run's.
        device: "cpu" or "cuda"; by default CUDA where the machine has it.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        pipeline: str | None = None,
        class_names: Sequence[str] | None = None,
        device: str = "auto",
    ) -> None:
        self.detector = open_run(run, device)
        cfg, known = self.detector.cfg, self.detector.class_names
        self._fields = _branch_fields(self.detector)
        self.pipeline = Pipeline(
            pipeline or cfg.MODEL.SOFTER_IOU.PIPELINE or default_pipeline_spec(cfg, has_variance=False)
        )
        self.class_names = known if class_names is None else tuple(class_names)
        if len(set(self.class_names)) < len(self.class_names):
            raise UserError("class_names holds a name twice: give each class its own")
        self._to_ours = torch.tensor([known.index(n) if n in known else -1 for n in self.class_names])
        self._to_theirs = torch.tensor(
            [self.class_names.index(n) if n in self.class_names else -1 for n in known]
        )

    def __call__(self, image: Image, detections: Detections) -> Detections:
        """One image's `detections`, in its own pixels, after the pipeline: best first, on the CPU."""
        self.pipeline.check(self._fields | detections.fields)
        given = detections.to("cpu")
        if len(given.images.unique()) > 1:
            raise UserError("these detections are of several images: give each image with its own rows")
        for index in given.classes.unique().tolist():
            if not 0 <= index < len(self.class_names):
                raise UserError(
                    f"class {index} is not among the {len(self.class_names)} class names: give the other "
                    "detector's as class_names"
                )
            if self._to_ours[index] < 0:
                raise UserError(
                    f"the run cannot judge a {self.class_names[index]!r}: leave those boxes out. It knows "
                    f"{', '.join(self.detector.class_names[:100])}"
                )
        output = with_maps(given.replace(classes=self._to_ours[given.classes]), self.detector, as_rgb(image))
        seen = judge(self.detector.heads.iou_branch, output, self.detector.dtype)
        final = self.pipeline(seen.candidates, seen.context).replace(voters=None).to("cpu")
        return final.replace(
            classes=self._to_theirs[final.classes], images=given.images[:1].expand(len(final))
        )


class StandaloneSource(DetectorSource):
    """A file's boxes with a model's IoU branch, as a source of candidates for the ablation."""

    def __init__(
        self, config: Path, weights: Path | None, datasets: Sequence[Dataset], given: Candidates
    ) -> None:
        super().__init__(config, weights, datasets[0].class_names, max(map(max_detections, datasets)))
        self._file = given
        self.available = _branch_fields(self.detector) | given.detections.fields
        self.pipeline = default_pipeline_spec(self.detector.cfg, has_variance=False)
        self._tuned_on = ""  # so that `Predictor` never takes a pipeline that was tuned on another's boxes
        labels = given.image_ids, given.image_splits, given.class_names, given.category_ids
        categories = [(dataset.category_ids, dataset.class_names) for dataset in datasets]
        digest = hashlib.sha256(repr((self.fingerprint, labels, categories)).encode())
        for _, column in sorted(given.detections.columns().items()):
            digest.update(column.numpy().tobytes())
        self.fingerprint = digest.hexdigest()

    def _for(self, dataset: Dataset) -> Detector:
        aligned = align(self._file, dataset)
        counts = aligned.images.bincount(minlength=len(dataset.images)).tolist()
        parts = [aligned[rows].replace(images=0 * rows) for rows in torch.arange(len(aligned)).split(counts)]
        by_path = {image.path: part for image, part in zip(dataset.images, parts, strict=True)}
        stored = ResultsFile(by_path, self.class_names)
        return WithBranch(stored, self.detector.heads.iou_branch, self.detector.dtype, self.detector)
