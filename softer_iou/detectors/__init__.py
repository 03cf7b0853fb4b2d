"""Detectors: anything that turns images into candidates. Only `detectors.detectron2` imports Detectron2."""

from softer_iou.detectors.protocol import Detector, InputImage, MapSource, Output, detect

__all__ = ["Detector", "InputImage", "MapSource", "Output", "detect"]
