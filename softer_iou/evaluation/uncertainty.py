"""Whether σ can be trusted: how often its intervals hold the true edge, and a calibration that makes them."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from softer_iou.evaluation.matching import Matches
from softer_iou.postprocess import Detections

LEVEL = 0.9
MIN_BOXES = 25  # fewer cannot place a 90% quantile
_POWERS = np.linspace(0.25, 1.5, 26)


def _half_width(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


@dataclass(frozen=True)
class EdgeErrors:
    """The four edges of each detection that found an object at IoU 0.5, in units of its width or height."""

    errors: np.ndarray  # (n, 4): distance from the labelled edge
    std: np.ndarray  # (n, 4)

    @classmethod
    def of(
        cls, detections: Detections, matches: Matches, min_score: float | np.ndarray = -np.inf
    ) -> "EdgeErrors":
        """Gather them from `detections`, given their matches under AP or AP50. Empty without σ."""
        if detections.box_std is None:
            return cls(np.empty((0, 4)), np.empty((0, 4)))
        ranked, objects = matches.ranked, matches.objects[0]
        std = detections.box_std.double().numpy(force=True)[ranked.rows]
        usable = (objects >= 0) & (ranked.scores > min_score) & (np.isfinite(std) & (std > 0)).all(axis=1)
        boxes = ranked.boxes[usable]
        sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        return cls(np.abs(boxes - matches.truth.boxes[objects[usable]]) / sizes, std[usable] / sizes)

    def __len__(self) -> int:
        return len(self.errors)

    def coverage(self, level: float = LEVEL) -> float:
        """The percentage of edges that lie within the normal interval of that nominal level."""
        return 100 * float((self.errors <= _half_width(level) * self.std).mean())

    def fit(self) -> tuple[float, float]:
        """The `scale` and `power` of the stage `calibrate` that give the 90% interval 90% of these edges.

        This is a quantile regression of log error on log σ: for each power the scale is set by the
        quantile, and the power with the least pinball loss wins.
        """
        log_errors, log_std = np.log(np.maximum(self.errors, 1e-6)), np.log(self.std)
        fits = []
        for power in _POWERS:
            residuals = log_errors - power * log_std
            offset = np.quantile(residuals, LEVEL)
            loss = np.maximum(LEVEL * (residuals - offset), (LEVEL - 1) * (residuals - offset)).mean()
            fits.append((loss, float(np.exp(offset)) / _half_width(LEVEL), float(power)))
        return min(fits)[1:]
