"""A detector made of noise around the labels, whose every property is known."""

import zlib

import numpy as np
import torch

from softer_iou.ablation.subject import Subject
from softer_iou.data.policy import Plan
from softer_iou.detectors import Output
from softer_iou.detectors.run import Run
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


class FakeDetector:
    """A `Detector` that knows the labels of `datasets`."""

    branch_ms = 50

    def __init__(self, datasets, fields=FIELDS | {"context"}, fingerprint="weights"):
        self.class_names, self.fields, self.fingerprint = (
            datasets[0].class_names,
            frozenset(fields),
            fingerprint,
        )
        self.records = {image.path: image for dataset in datasets for image in dataset.images}
        self.images_seen = 0

    def __call__(self, images):
        self.images_seen += len(images)
        return [self.output(self.records[image.path]) for image in images]

    def output(self, record):
        candidates = guess(record).replace(**dict.fromkeys(FIELDS - self.fields))
        context = KnowingContext([record]) if "context" in self.fields else None
        return Output(candidates, None, context, 0.1, self.branch_ms / 1000)

    def detections(self, dataset):
        """All candidates at once, indexing `dataset`."""
        return Detections.join_images([self.output(image).candidates for image in dataset.images])


def subject_of(
    detector, datasets, configured="soft_nms(sigma=0.3) | top(100)", given=None, can_correct=False
):
    run = Run(detector.class_names, detector, given, configured)
    return Subject(run, Plan(None, datasets[0], (*datasets, None)[1]), can_correct=can_correct)


def labels_as_detections(dataset):
    return Detections.cat(
        [
            Detections(image.boxes, [0.9] * len(image.boxes), image.classes, images=[n] * len(image.boxes))
            for n, image in enumerate(dataset.images)
        ]
    )
