"""Checks that every library's detector must pass."""

import numpy as np
import torch
import torch.nn.functional as F

from softer_iou.detectors import InputImage
from softer_iou.detectors.layers import maps_in


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def assert_same_detections(found, boxes, scores, classes, atol=0.01):
    """The same rows, in any order."""
    assert len(found) == len(boxes) > 0
    ours = torch.cat([found.boxes, 100 * found.scores[:, None], found.classes[:, None]], 1)
    theirs = torch.cat([boxes, 100 * scores[:, None], classes[:, None]], 1)
    distances = torch.cdist(ours, theirs, p=float("inf"))
    assert max(distances.amin(0).max(), distances.amin(1).max()) < atol


def assert_maps_line_up(detector, width, height, names=None):
    """Each cell must hold the pixels at its own place in the original image.

    Every recorded layer is made to give the mean of the network's input under each of its cells. The image's
    red is its x and its green is its y, so each cell then says where it came from.
    """
    first = next(each for each in detector.module.modules() if getattr(each, "in_channels", 0) == 3)
    inputs = []

    def paint(layer, _, output):
        for each in maps_in(output).values():
            stride = 2 ** round(np.log2(max(inputs[-1].shape[2:]) / max(each.shape[2:])))
            means = F.avg_pool2d(inputs[-1], stride, ceil_mode=True)[:, :, : each.shape[2], : each.shape[3]]
            each[:, :3] = means

    hooks = [first.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))]
    hooks += [layer.register_forward_hook(paint) for layer in detector._layers.values()]
    xs, ys = np.meshgrid(np.arange(width), np.arange(height))
    ramp = np.stack([xs, ys, 0 * xs], 2).astype(np.uint8)
    ramps, black, white = (detector([InputImage(rgb)])[0].maps for rgb in (ramp, 0 * ramp, 0 * ramp + 255))
    for hook in hooks:
        hook.remove()
    for name in names or detector.map_shapes:
        stride, low = detector.map_shapes[name].stride, black.by_name[name]
        assert list(low.shape[:1:-1]) == (ramps.input_wh[0] / stride).ceil().tolist()
        places = (255 * (ramps.by_name[name] - low) / (white.by_name[name] - low))[0, :2] + 0.5
        cells = torch.stack(torch.meshgrid(*map(torch.arange, low.shape[:1:-1]), indexing="xy"))
        expected = (cells + 0.5) * stride / ramps.input_scale[0, :, None, None]
        error = (places - expected)[:, 1:-2, 1:-2]  # cells at the border also hold padding
        assert error.abs().max() < 0.6 and error.mean((1, 2)).abs().max() < 0.2, name  # resizing rounds
