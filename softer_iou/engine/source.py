"""A Detectron2 model as a source of candidates for the ablation."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from detectron2.utils import comm

from softer_iou.ablation.source import Batch
from softer_iou.data import Dataset
from softer_iou.engine.config import find_config, flatten, load_config, raise_detection_cap
from softer_iou.engine.detector import Detector, Pass
from softer_iou.engine.run_folder import trained_weights
from softer_iou.engine.scoring import map_images
from softer_iou.postprocess import Detections

logger = logging.getLogger(__name__)

# Settings that act after the candidates, or in training only.
_NOT_SHAPING = tuple(
    f"MODEL.SOFTER_IOU.{key}" for key in ("PIPELINE", "SCORE_THRESHOLD", "TUNED_ON", "DATA", "SOLVER")
)


class DetectorSource:
    """One of our runs, or a stock config and checkpoint. `weights` defaults to the config's own."""

    def __init__(
        self, config: Path, weights: Path | None, dataset_classes: Sequence[str] | None, cap: int = 100
    ) -> None:
        config = find_config(config)
        cfg = load_config(config)
        raise_detection_cap(cfg, cap)
        location = str(weights or trained_weights(config, cfg))
        location = location if "://" in location else str(Path(location).resolve())
        self.detector = Detector.load(cfg, location, dataset_classes)
        self.detector.heads.keep_features = True
        logger.info("The detector runs on %s.", self.detector.device)
        self.class_names = self.detector.class_names
        self.available: frozenset[str] = self.detector.heads.available
        self.pipeline = str(self.detector.heads.pipeline)
        self.data: str = cfg.MODEL.SOFTER_IOU.DATA

        self._tuned_on = self.detector.weights_digest()
        digest = hashlib.sha256(f"{self._tuned_on} {self.detector.dtype}".encode())
        for key, value in sorted(flatten(self.detector.cfg)):
            if key.startswith(("MODEL.", "INPUT.")) and not key.startswith((*_NOT_SHAPING, "MODEL.WEIGHTS")):
                digest.update(f"{key}={value}".encode())
        self.fingerprint = digest.hexdigest()

    def run(self, dataset: Dataset) -> Iterator[Batch]:
        """Several processes share the images, and then their batches have no context and no features."""

        def portable(seen: Pass) -> Pass:
            return replace(
                seen, candidates=seen.candidates.replace(features=None).to("cpu"), context=None, features={}
            )

        shared = comm.get_world_size() > 1
        given = self._given(dataset)
        passes = (
            map_images(self.detector, dataset, portable, given)
            if shared
            else self.detector.run(dataset.images, given)
        )
        for index, seen in enumerate(passes):
            yield Batch(index, 1, seen.candidates, seen.context, seen.network_seconds, seen.iou_head_seconds)

    def _given(self, dataset: Dataset) -> Sequence[Detections]:
        """Each image's boxes, where they are not the detector's own."""
        return ()

    def config_yaml(self, pipeline: str, score_threshold: float) -> str:
        cfg = self.detector.cfg.clone()
        cfg.MODEL.SOFTER_IOU.PIPELINE, cfg.MODEL.SOFTER_IOU.SCORE_THRESHOLD = pipeline, float(score_threshold)
        cfg.MODEL.SOFTER_IOU.TUNED_ON = self._tuned_on
        return cfg.dump()
