"""How sure a change in AP is, from resampling the images."""

import numpy as np

DRAWS = 1000


def resample(num_images: int, draws: int = DRAWS, seed: int = 0) -> np.ndarray:
    """Image weights for `Matches.ap`: a row of ones, then `draws` bootstrap samples."""
    rng = np.random.default_rng(seed)
    weights = np.ones((1 + draws, num_images), np.uint8)
    for row in weights[1:]:
        row[:] = np.bincount(rng.integers(num_images, size=num_images), minlength=num_images)
    return weights


def paired_change(before: np.ndarray, after: np.ndarray) -> tuple[float, tuple[float, float]]:
    """The change between two results of `Matches.ap` on the same weights, and its 95% interval.

    That is the draws' central 95%, widened by their bias: repeated images lift interpolated AP, and unevenly.
    """
    changes = np.round(after - before, 9)
    low, high = np.nanpercentile(changes[1:], [2.5, 97.5])
    bias = np.nanmean(changes[1:]) - changes[0]
    return float(changes[0]), (float(low - max(bias, 0)), float(high - min(bias, 0)))
