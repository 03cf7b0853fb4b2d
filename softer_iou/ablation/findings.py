"""What an ablation found, as plain data. `report.json` is exactly this."""

from dataclasses import dataclass, field
from typing import Any

from softer_iou.ablation.methods import BASELINE, TUNED

VERSION = 1


@dataclass
class Row:
    """One pipeline on the reporting images. Metrics run from 0 to 100."""

    name: str
    pipeline: str
    metrics: dict[str, float | None]
    ap_by_iou: list[float | None]  # at IoU 0.5, 0.55, ... 0.95
    change: float  # of the chosen metric, from NMS
    interval: tuple[float, float]  # of that change: paired bootstrap over images, 95%
    boxes_per_image: float
    ms_per_image: float

    @property
    def direction(self) -> str:
        """`better` or `worse` than NMS where the interval leaves out zero, else `unclear`."""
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
    max_detections: int
    network_ms: float  # per image; 0 if unknown
    budget_ms: float | None
    trials: int
    rows: list[Row]
    unavailable: list[Unavailable]
    score_threshold: float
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
        return next(row for row in self.rows if row.name == BASELINE)

    @property
    def tuned(self) -> Row:
        return next(row for row in self.rows if row.name == TUNED)

    @property
    def setting(self) -> str:
        """Which images were used for what, in a sentence."""
        halved = self.tuning.split == self.reporting.split
        others = "the other " if halved else ""
        return (
            f"Tuned on {len(self.tuning.ids):,} images of {self.tuning.split}; reported on {others}"
            f"{len(self.reporting.ids):,} images of {self.reporting.split}."
        )

    @property
    def verdict(self) -> str:
        """Whether anything beats NMS, in a sentence or two."""

        def gain(row: Row) -> str:
            low, high = row.interval
            return f"{row.change:+.2f} {self.metric} over NMS (95% interval {low:+.2f} to {high:+.2f})"

        better = [row for row in self.rows if row.direction == "better"]
        if not better:
            return f"Nothing beats NMS here: no gain in {self.metric} stands clear of chance."
        if self.tuned in better:
            return f"The tuned pipeline gains {gain(self.tuned)}."
        best = max(better, key=lambda row: row.change)
        return (
            f"The tuned pipeline does not clearly beat NMS. {best.name} gains {gain(best)}, but picking it "
            "from this table flatters it: confirm it on other images."
        )
