"""What an ablation found, as plain data. `report.json` is exactly this."""

from dataclasses import dataclass, field
from typing import Any

from softer_iou.ablation.search.methods import CONFIGURED, GIVEN, TUNED

VERSION = 2


@dataclass
class Row:
    """One pipeline on the reporting images. Metrics run from 0 to 100."""

    name: str
    pipeline: str
    metrics: dict[str, float | None]
    ap_by_iou: list[float | None]  # at IoU 0.5, 0.55, ... 0.95
    change: float  # of the chosen metric, from the baseline
    interval: tuple[float, float]  # of that change: paired bootstrap over images, 95%
    boxes_per_image: float
    ms_per_image: float

    @property
    def direction(self) -> str:
        """`better` or `worse` than the baseline where the interval leaves out zero, else `unclear`."""
        return "better" if self.interval[0] > 0 else "worse" if self.interval[1] < 0 else "unclear"


@dataclass
class Unavailable:
    """A method that the source cannot support."""

    name: str
    pipeline: str
    lacks: str


@dataclass
class Images:
    """The images that were tuned or reported on."""

    split: str
    ids: list[int | str]


@dataclass
class Findings:
    """The table, the tuned settings and the diagnostics. Only `sweeps` shows the tuning images."""

    metric: str
    tuning: Images
    reporting: Images
    folds: int  # of the cross-validation over `tuning`; 0 if `reporting` are other images
    max_detections: int
    network_ms: float  # per image; 0 if unknown
    budget_ms: float | None
    trials: int
    rows: list[Row]  # the baseline first
    unavailable: list[Unavailable]
    score_threshold: float
    threshold_rule: str  # how it was chosen, in words
    at_threshold: dict[str, float]  # the tuned pipeline's precision, recall and F1
    sweeps: dict[str, list[tuple[float, float]]]
    notes: list[str] = field(default_factory=list)
    coverage: dict[str, Any] | None = None
    correlations: dict[str, float | None] = field(default_factory=dict)
    error_types: dict[str, dict[str, float]] = field(default_factory=dict)
    classes: list[dict[str, Any]] = field(default_factory=list)
    version: int = VERSION

    @property
    def baseline(self) -> Row:
        return self.rows[0]

    @property
    def tuned(self) -> Row:
        return next(row for row in self.rows if row.name == TUNED)

    @property
    def baseline_words(self) -> str:
        """The baseline, as a sentence names it."""
        words = {GIVEN: "the detector as given", CONFIGURED: "the model's own pipeline"}
        return words.get(self.baseline.name, self.baseline.name)

    @property
    def setting(self) -> str:
        """Which images were used for what, in a sentence or two."""
        tuning, cap = f"{len(self.tuning.ids):,} images of {self.tuning.split}", self.max_detections
        others = "the other " if self.tuning.split == self.reporting.split else ""
        reporting = f"{others}{len(self.reporting.ids):,} images of {self.reporting.split}"
        used = f"Tuned on {tuning}; reported on {reporting}."
        if self.folds:
            used = f"Cross-validated over {tuning}: each of {self.folds} folds gets what the others chose."
        return f"{used} At most {cap:,} detections count for an image and class."

    @property
    def verdict(self) -> str:
        """Whether the tuned pipeline beats the baseline, in a sentence."""
        tuned, (low, high) = self.tuned, self.tuned.interval
        change = f"{tuned.change:+.2f} {self.metric} over {self.baseline_words}"
        change += f" (95% interval {low:+.2f} to {high:+.2f})"
        if low == high == 0:
            return f"Nothing clearly beats {self.baseline_words} on the tuning images, so it stays."
        if tuned.direction == "better":
            return f"The tuned pipeline gains {change}."
        return (
            f"The tuned pipeline won on the tuning images, but no gain stands clear of chance here: {change}."
        )
