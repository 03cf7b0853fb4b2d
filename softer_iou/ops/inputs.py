"""Checking the operators' inputs and handing them to the kernels."""

from torch import Tensor

MAX_CANDIDATES = 2_000_000


def check_size(count: int, images: Tensor | None) -> None:
    """Raise ValueError if one image has more than MAX_CANDIDATES rows."""
    if count > MAX_CANDIDATES and images is not None:
        count = int(images.unique(return_counts=True)[1].max())
    if count > MAX_CANDIDATES:
        raise ValueError(
            f"one image has {count:,} candidates, and the limit is {MAX_CANDIDATES:,}:"
            " drop the lowest scores first, or process the image in tiles"
        )
