"""Slow, obvious versions of the operators, for one group of boxes, and inputs to try them on."""

import math

import torch
from hypothesis import strategies as st
from torchvision.ops import box_iou, distance_box_iou


def scene(count, seed=0, layout="clustered", num_classes=1):
    """Generated boxes, scores and classes. In "grid" both coordinates and scores tie often."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator)

    corners, sizes, scores = uniform(count, 2) * 40 * count**0.5, 10 + 60 * uniform(count, 2), uniform(count)
    if layout == "clustered":
        owner = (uniform(count) * count / 25).long()
        corners, sizes = corners[owner] / 4 + 15 * uniform(count, 2), sizes[owner] + 15 * uniform(count, 2)
    elif layout == "mixed":
        sizes = sizes * 20 ** uniform(count, 1).pow(4)
    elif layout == "grid":
        corners, sizes, scores = (corners / 40).round(), (sizes / 15).round(), (scores * 4).ceil() / 4
    return torch.cat([corners, corners + sizes], dim=1), scores, (uniform(count) * num_classes).long()


def scenes(counts=(0, 1, 2, 15, 16, 17, 65, 257, 300)):
    layouts = st.sampled_from(["clustered", "scattered", "mixed", "grid"])
    return st.builds(
        scene, st.sampled_from(counts), st.integers(0, 999), layouts, st.sampled_from([1, 3, 40])
    )


def overlaps(boxes, classes, overlap="iou"):
    boxes = boxes.double()
    u = box_iou(boxes, boxes) if overlap == "iou" else distance_box_iou(boxes, boxes, eps=0).clamp(min=0)
    return u * (classes[:, None] == classes)


def decay(u, method, sigma=0.5, iou_threshold=0.3, b=5, c=4):
    if method == "linear":
        return torch.where(u > iou_threshold, 1 - u, 1)
    if method == "gaussian":
        return torch.exp(-(u**2) / sigma)
    return torch.where(u > 0, (1 - torch.exp(-b * torch.exp(-c * u))) / (1 - math.exp(-b)), 1)


def greedy(u, ranking, threshold):
    """Each survivor, in order, with the rows that it stands for."""
    left, groups = ranking.argsort(descending=True, stable=True), {}
    while len(left):
        removed = (u[left[0], left] > threshold) | (left == left[0])
        groups[int(left[0])], left = left[removed], left[~removed]
    return groups


def matrix_nms(u, scores, **curve):
    place = scores.argsort(descending=True, stable=True).argsort()
    u = u * (place[:, None] < place)  # [i, j], where i is the better
    ratios = decay(u, **curve) / decay(u.amax(dim=0), **curve)[:, None]
    return scores * ratios.nan_to_num(nan=1, posinf=1).amin(dim=0).clamp(max=1)


def vote(boxes, same_group, voters, scores, std, sigma_t, score_power, vote_threshold):
    u = box_iou(boxes.double(), voters.double()) * same_group
    weights = (u > vote_threshold) * scores.double() ** score_power
    if sigma_t is not None:
        weights = weights * torch.exp(-((1 - u) ** 2) / sigma_t)
    weights = weights[:, :, None] / (1 if std is None else std**2)
    return ((weights * voters).sum(dim=1) / weights.sum(dim=1)).float()
