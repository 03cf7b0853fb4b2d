"""Generated label noise: a share of a dataset's boxes, moved and resized at random."""

from dataclasses import replace

import numpy as np

from softer_iou.data import Dataset

SHARE, REACH = 0.2, 0.2  # of the boxes; and of a box's side, for its centre and for its size


def shake(dataset: Dataset, seed: int) -> tuple[Dataset, list[np.ndarray]]:
    """The dataset with shaken boxes, which stay inside their images, and each image's mask of those."""
    rng, images, masks = np.random.default_rng(seed), [], []
    for image in dataset.images:
        boxes, count = image.boxes, len(image.boxes)
        sides, (shift, growth) = boxes[:, 2:] - boxes[:, :2], rng.uniform(-REACH, REACH, (2, count, 2))
        centres, halves = boxes[:, :2] + sides * (0.5 + shift), sides * (1 + growth) / 2
        shaken = np.hstack([centres - halves, centres + halves]).clip(0, [image.width, image.height] * 2)
        masks.append((rng.random(count) < SHARE) & ~image.crowd)
        images.append(replace(image, boxes=np.where(masks[-1][:, None], shaken, boxes)))
    return replace(dataset, images=images), masks
