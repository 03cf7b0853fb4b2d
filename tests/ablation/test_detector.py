import json

import pytest

from softer_iou.cli import main

pytest.importorskip("detectron2")


def test_a_run_is_ablated_and_its_best_yaml_reproduces_the_tuned_row(trained_run, tmp_path):
    assert main(["ablate", str(trained_run), "--output", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(set(report["correlations"].values()) - {None}) == 3  # score, q, and q after `consensus`
    rows = {row["name"]: row for row in report["rows"]}
    assert rows["Rescoring + refinement"]["boxes_per_image"] == rows["Rescoring"]["boxes_per_image"] > 0

    best, again = str(tmp_path / "best.yaml"), str(tmp_path / "again")
    assert main(["train", "--config", best, "--eval-only", "--split", "test", "--output", again]) == 0
    metrics = json.loads((tmp_path / "again/inference/metrics.json").read_text())
    assert rows["Tuned"]["metrics"].items() <= metrics.items()
    assert metrics["AP"] > 0
