"""A detector for generated scenes whose boxes are deliberately loose, over a small random network."""

import zlib

import cv2
import torch
from torch import nn

from softer_iou import Detections
from softer_iou.data import read_image
from softer_iou.detectors.alignment import Placement
from softer_iou.detectors.module import ModuleDetector
from softer_iou.ops.geometry import sides


def loose_detector(*datasets, seed=0, noise=0.08):
    """It knows the labels of `datasets`, and moves each edge at random, so only the pixels can undo that.

    Its `calls` lists the images that it has run on.
    """
    known = {read_image(r.path).tobytes(): r for dataset in datasets for r in dataset.images}
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 48, 6, 4, 1), nn.ReLU()),
        nn.Sequential(nn.Conv2d(48, 24, 4, 2, 1), nn.ReLU()),
    )
    calls = []

    def run(rgb):
        height, width = rgb.shape[:2]
        input_wh = 2 * width, 3 * height // 2
        network(torch.from_numpy(cv2.resize(rgb, input_wh)).permute(2, 0, 1)[None] / 64 - 2)
        if (record := known.get(rgb.tobytes())) is None:
            return Detections([], [], []), Placement(input_wh)
        calls.append(record)
        generator = torch.Generator().manual_seed(zlib.crc32(rgb.tobytes()))
        boxes = torch.tensor(record.boxes).float()
        boxes = boxes + noise * sides(boxes) * torch.randn(boxes.shape, generator=generator)
        return Detections(boxes, [0.9] * len(boxes), record.classes), Placement(input_wh)

    detector = ModuleDetector(network, ["0", "1"], datasets[0].class_names, run)
    detector.calls = calls
    return detector
