"""What there is to choose when an IoU branch learns on a frozen model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from softer_iou.errors import UserError
from softer_iou.training.settings import Schedule


@dataclass(frozen=True)
class HeadSettings:
    """The settings of `train_heads`.

    Attributes:
        disk_gb: the most that the cache of maps may take, in 10⁹ bytes. Fewer images are used to keep to it.
        max_images: the most images to learn on, drawn at random; None takes all.
        schedule: the optimizer, the seed and the most steps.
        max_epochs: the schedule is cut to this many passes over the images; None keeps its steps.
        images_per_step: the size of a batch.
        precision: what training computes in: "auto", "float32", "bfloat16" or "float16".
        components: how many principal components of a map are kept, by its stride.
        neck_channels: the channels of the pyramid that the branch pools from.
        pooled_size: the cells a side of the branch's pooled grid.
        branch: further keyword arguments of `IoUBranch`.
    """

    disk_gb: float = 20.0
    max_images: int | None = None
    schedule: Schedule = field(
        default_factory=lambda: Schedule(steps=3000, learning_rate=4e-3, decay_from=0.5, muon=True)
    )
    max_epochs: int | None = 12
    images_per_step: int = 4
    precision: str = "auto"
    components: Mapping[int, int] = field(default_factory=lambda: {4: 48, 8: 64, 16: 128, 32: 128})
    neck_channels: int = 64
    pooled_size: int = 10
    branch: Mapping[str, Any] = field(default_factory=lambda: {"head": "bands", "boxes_per_image": 12})

    def __post_init__(self) -> None:
        values = vars(self) | {"steps": self.schedule.steps}
        for name in ("disk_gb", "max_images", "max_epochs", "images_per_step", "steps"):
            if values[name] is not None and not values[name] > 0:
                raise UserError(f"{name} must be above 0, not {values[name]}.")

    def schedule_for(self, images: int) -> Schedule:
        """The schedule on this many images."""
        if self.max_epochs is None:
            return self.schedule
        steps = min(self.schedule.steps, math.ceil(self.max_epochs * images / self.images_per_step))
        return replace(self.schedule, steps=steps)
