"""From a detector, or a file of its boxes, to the two benches of an ablation."""

from dataclasses import dataclass
from pathlib import Path

from softer_iou.ablation.bench import Bench
from softer_iou.ablation.network_pass import collect
from softer_iou.ablation.source import Source
from softer_iou.ablation.splits import divide, splits_for_file
from softer_iou.data import Dataset
from softer_iou.evaluation.results import read_candidates
from softer_iou.postprocess.candidates_file import Candidates


@dataclass
class Inputs:
    """The images to tune on, those to report on, and the detector if it can be run."""

    tuning: Bench
    reporting: Bench
    source: Source | None = None
    network_ms: float = 0.0

    @classmethod
    def from_candidates(
        cls, candidates: Candidates, datasets: list[Dataset], source: Source | None = None
    ) -> "Inputs":
        """`datasets` are the tuning and the reporting split, or one split to halve."""
        tuning, reporting = (Bench(candidates, part) for part in divide(datasets))
        return cls(tuning, reporting, source, candidates.network_ms)

    @classmethod
    def from_source(cls, source: Source, datasets: list[Dataset], output: Path) -> "Inputs":
        """Run the detector, unless `output` already holds its candidates for these images."""
        datasets = [dataset.with_classes(source.class_names) for dataset in datasets]
        return cls.from_candidates(collect(source, datasets, output / "candidates.npz"), datasets, source)

    @classmethod
    def from_file(
        cls, path: Path, data: Path, tune: str | None = None, report: str | None = None
    ) -> "Inputs":
        """Read a candidates file or a COCO results file, and the splits of `data` that it covers."""
        candidates = read_candidates(path)
        return cls.from_candidates(candidates, splits_for_file(data, tune, report, candidates))
