"""A detector made of noise around the labels, whose every property is known."""

import zlib

import numpy as np
import torch
import yaml

from softer_iou.ablation.source import Batch
from softer_iou.postprocess import Detections

OVERCONFIDENCE = 2  # the true error of an edge, over the σ that is reported
FIELDS = frozenset({"box_std", "pred_iou", "next_boxes", "next_std", "next_iou", "next_scores"})


def paired_iou(a, b):
    shared = (torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])).clamp(min=0).prod(1)
    return shared / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - shared)


def guess(image, copies=6):
    """Noisy copies of an image's objects. Their scores know nothing of their quality; σ and q do."""
    rng = np.random.default_rng(zlib.crc32(f"{image.path.parent.name}/{image.id}".encode()))
    truth = image.boxes.repeat(copies, axis=0)
    std = np.tile(truth[:, 2:] - truth[:, :2], 2) * rng.uniform(0.02, 0.12, truth.shape)
    errors = rng.normal(0, std)
    truth, std, errors = (torch.tensor(values, dtype=torch.float32) for values in (truth, std, errors))
    blur = torch.tensor(rng.normal(0, 0.04, len(truth)), dtype=torch.float32)
    boxes, next_boxes = truth + errors, truth + 0.9 * errors
    candidates = Detections(
        boxes,
        rng.uniform(0.1, 1, len(truth)).astype(np.float32),
        image.classes.repeat(copies),
        box_std=std / OVERCONFIDENCE,
        pred_iou=(paired_iou(boxes, truth) + blur).clamp(0, 1),
        next_boxes=next_boxes,
        next_std=0.9 * std / OVERCONFIDENCE,
        next_iou=(paired_iou(next_boxes, truth) + blur).clamp(0, 1),
        next_scores=rng.uniform(0.1, 1, len(truth)).astype(np.float32),
    )
    return candidates


class KnowingContext:
    """An IoU head that has seen the labels."""

    def __init__(self, images):
        self.truth = [torch.tensor(image.boxes, dtype=torch.float32) for image in images]
        self.input_scale = torch.ones(len(images), 2)
        self.image_sizes = torch.tensor(
            [(image.width, image.height) for image in images], dtype=torch.float32
        )

    def predict_iou(self, boxes, classes, images, start_boxes):
        truth = self.truth[images[0]]
        return paired_iou(boxes, truth[torch.cdist(start_boxes, truth).argmin(1)])


class FakeSource:
    pipeline = "soft_nms(sigma=0.3) | top(100)"
    iou_head_ms = 50

    def __init__(self, class_names, available=FIELDS | {"context"}, fingerprint="weights"):
        self.class_names, self.available, self.fingerprint = class_names, frozenset(available), fingerprint
        self.images_seen = 0

    def run(self, dataset):
        for first in range(0, len(dataset.images), 3):
            images = dataset.images[first : first + 3]
            self.images_seen += len(images)
            parts = [guess(image) for image in images]
            candidates = Detections.cat(
                [part.replace(images=[n] * len(part)) for n, part in enumerate(parts)]
            )
            candidates = candidates.replace(**dict.fromkeys(FIELDS - self.available))
            context = KnowingContext(images) if "context" in self.available else None
            yield Batch(
                first,
                len(images),
                candidates,
                context,
                0.1 * len(images),
                self.iou_head_ms / 1000 * len(images),
            )

    def config_yaml(self, pipeline, score_threshold):
        return yaml.safe_dump({"pipeline": pipeline, "score_threshold": score_threshold})

    def detections(self, dataset):
        """All candidates at once, indexing `dataset`."""
        batches = self.run(dataset)
        return Detections.cat(
            [b.candidates.replace(images=b.candidates.images + b.first_image) for b in batches]
        )


def labels_as_detections(dataset):
    return Detections.cat(
        [
            Detections(image.boxes, [0.9] * len(image.boxes), image.classes, images=[n] * len(image.boxes))
            for n, image in enumerate(dataset.images)
        ]
    )
