"""A Detectron2 model as a source of candidates for the ablation."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from detectron2.utils import comm

from softer_iou.ablation.source import Batch
from softer_iou.data import Dataset
from softer_iou.detectors import Detector, Output, detect
from softer_iou.detectors.detectron2.config import find_config, load_config, raise_detection_cap
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.run_folder import trained_weights
from softer_iou.detectors.running import map_images

logger = logging.getLogger(__name__)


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
        self.detector = Detectron2Detector.load(cfg, location, dataset_classes)
        self.detector.heads.keep_features = True
        logger.info("The detector runs on %s.", self.detector.device)
        self.class_names = self.detector.class_names
        self.available: frozenset[str] = self.detector.heads.available
        self.pipeline = str(self.detector.heads.pipeline)
        self.data: str = cfg.MODEL.SOFTER_IOU.DATA

        self._tuned_on, self.whole = self.detector.weights_digest, self.detector.with_branch()
        self.fingerprint = self.whole.fingerprint

    def run(self, dataset: Dataset) -> Iterator[Batch]:
        """Several processes share the images, and then their batches have no context and no features."""

        def portable(seen: Output) -> Output:
            return replace(
                seen, candidates=seen.candidates.replace(features=None).to("cpu"), context=None, maps=None
            )

        shared = comm.get_world_size() > 1
        passes = (
            map_images(self._for(dataset), dataset, portable)
            if shared
            else detect(self._for(dataset), dataset.images)
        )
        for index, seen in enumerate(passes):
            yield Batch(index, 1, seen.candidates, seen.context, seen.network_seconds, seen.branch_seconds)

    def _for(self, dataset: Dataset) -> Detector:
        return self.whole

    def config_yaml(self, pipeline: str, score_threshold: float) -> str:
        cfg = self.detector.cfg.clone()
        cfg.MODEL.SOFTER_IOU.PIPELINE, cfg.MODEL.SOFTER_IOU.SCORE_THRESHOLD = pipeline, float(score_threshold)
        cfg.MODEL.SOFTER_IOU.TUNED_ON = self._tuned_on
        return cfg.dump()
