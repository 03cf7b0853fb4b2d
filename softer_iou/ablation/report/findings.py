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
    # For "baseline" and "tuned": the "threshold", and the figures of `at_threshold` at IoU "0.5" and "0.75".
    operating_points: dict[str, dict[str, Any]] = field(default_factory=dict)
    usage: dict[str, str] = field(default_factory=dict)  # the "command" and "python" that apply `recommended`
    version: int = VERSION

    @property
    def baseline(self) -> Row:
        return self.rows[0]

    @property
    def tuned(self) -> Row:
        return next(row for row in self.rows if row.name == TUNED)

    @property
    def side(self) -> str:
        """What to deploy: "tuned", unless the reporting images show it to be worse than the "baseline"."""
        return "baseline" if self.tuned.direction == "worse" else "tuned"

    @property
    def recommended(self) -> Row:
        return getattr(self, self.side)

    @property
    def is_unchanged(self) -> bool:
        """Whether the tuning kept what the user had."""
        return self.tuned.interval[0] == self.tuned.interval[1] == 0

    @property
    def baseline_words(self) -> str:
        """The baseline, as a sentence names it."""
        words = {GIVEN: "the detector as given", CONFIGURED: "the model's own pipeline"}
        return words.get(self.baseline.name, self.baseline.name.replace("Only ", "detector ", 1))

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
    def advice(self) -> str:
        """What to deploy, in a few words."""
        keeps = self.is_unchanged or self.side == "baseline"
        return f"Keep {self.baseline_words}." if keeps else "Use the tuned pipeline."

    @property
    def verdict(self) -> str:
        """Whether the tuned pipeline beats the baseline, in a sentence."""
        tuned, (low, high) = self.tuned, self.tuned.interval
        change = f"{tuned.change:+.2f} {self.metric} over {self.baseline_words}"
        change += f" (95% interval {low:+.2f} to {high:+.2f})"
        if self.is_unchanged:
            return "Nothing clearly beats it on the tuning images."
        if tuned.direction == "worse":
            return f"The tuned pipeline won on the tuning images, but loses here: {change}."
        if tuned.direction == "better":
            return f"It gains {change}."
        return f"It won on the tuning images, but no gain stands clear of chance here: {change}."

    @property
    def added_ms(self) -> float:
        """What the recommended pipeline costs an image, beyond the baseline."""
        return (
            0.0 if self.is_unchanged else max(0.0, self.recommended.ms_per_image - self.baseline.ms_per_image)
        )
