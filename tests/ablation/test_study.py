import csv
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from ablation.fake import FakeDetector, subject_of

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.report.files import write_report
from softer_iou.ablation.search.choice import Choice
from softer_iou.ablation.search.methods import METHODS
from softer_iou.ablation.study import Options, run_study
from softer_iou.ablation.subject import Source
from softer_iou.errors import UserError
from softer_iou.evaluation import evaluate
from softer_iou.postprocess import Detections, Pipeline

HOSTILE = "<script>$x^$[/b]|"


@pytest.fixture(scope="module")
def done(splits, tmp_path_factory):
    """One whole ablation, with every head."""
    names = (HOSTILE, *splits[0].class_names[1:])
    splits, output = [replace(split, class_names=names) for split in splits], tmp_path_factory.mktemp("out")
    detector = FakeDetector(splits)
    subject = subject_of(detector, splits)
    labelled = subject.label(splits, output)
    result = run_study(subject, labelled, Options(["nms(0.6)"]), output)
    findings = write_report(result, subject.run, output, Source(Path(HOSTILE)))
    rows = {row.name: row for row in findings.rows}
    return SimpleNamespace(
        findings=findings,
        rows=rows,
        output=output,
        seen=detector.images_seen,
        test=splits[1],
        labelled=labelled,
    )


def study(splits, folder, options=None, configured="soft_nms(sigma=0.3) | top(100)", **detector):
    subject = subject_of(FakeDetector(splits, **detector), splits, configured)
    return run_study(
        subject, subject.label(splits, folder), options or Options(refine=False), folder
    ).findings


def test_every_row_is_there_under_one_cap(done):
    assert list(done.rows) == ["As configured", *METHODS, "nms(iou_threshold=0.6)", "Tuned"]
    assert all(row.pipeline.count("top(100)") == 1 for row in done.findings.rows)


def test_the_network_runs_once_and_once_more_for_all_refining_rows(done):
    assert done.seen == 100 + 60 + 60
    assert done.rows["Rescoring + refinement"].metrics["AP"] > done.rows["Rescoring"].metrics["AP"] + 5


def test_best_yaml_reproduces_its_row_image_by_image(done):
    pipeline = Pipeline(
        yaml.safe_load((done.output / "best.yaml").read_text())["MODEL"]["SOFTER_IOU"]["PIPELINE"]
    )
    candidates = FakeDetector([done.test]).detections(done.test)
    final = Detections.cat([pipeline(candidates[candidates.images == index]) for index in range(60)])
    assert done.findings.tuned.metrics.items() <= evaluate(final, done.test).items()
    assert pipeline.steps[-1].stage.name == "calibrate"


def test_changes_are_from_the_models_own_pipeline_and_lie_in_their_intervals(done):
    for row in done.findings.rows:
        assert row.change == pytest.approx(
            row.metrics["AP"] - done.rows["As configured"].metrics["AP"], abs=1e-6
        )
        assert row.interval[0] <= row.change <= row.interval[1]
    assert done.rows["As configured"].interval == (0, 0)
    assert done.findings.verdict.startswith("It gains +")


def test_only_rows_that_use_the_iou_head_pay_for_it(done, monkeypatch):
    monkeypatch.setattr("softer_iou.ablation.labelled.time.perf_counter", lambda: 0.0)
    specs = ("nms | variance_vote", "rescore | nms", "regress | nms")
    costs = [done.labelled[1].latency_ms(Pipeline(spec)) for spec in specs]
    assert costs == pytest.approx([0, FakeDetector.branch_ms, FakeDetector.branch_ms])
    assert done.rows["Rescoring + refinement"].ms_per_image > FakeDetector.branch_ms


def test_the_diagnostics_see_what_the_fake_detector_is_like(done):
    assert done.findings.correlations["predicted IoU"] > 0.8 > 0.4 > done.findings.correlations["class score"]
    assert 88 <= done.findings.coverage["calibrated"] <= 92


def test_calibration_finds_the_overconfidence(done):
    step = Choice.fit(Pipeline("nms"), done.labelled[0]).pipeline.steps[-1]
    typical = 0.035
    assert step.setting("scale") * typical ** step.setting("power") == pytest.approx(2 * typical, rel=0.1)


def test_the_formats_agree(done):
    stored = json.loads((done.output / "report.json").read_text())
    table = list(csv.DictReader((done.output / "report.csv").read_text().splitlines()))
    assert stored["version"] == 2
    assert [(row["pipeline"], row["metrics"]["AP"]) for row in stored["rows"]] == [
        (row["pipeline"], float(row["AP"])) for row in table
    ]
    lines = [line for line in (done.output / "report.md").read_text().splitlines() if line.startswith("|")]
    assert (len(lines), {len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == (len(table) + 2, {14})


def test_the_page_is_self_contained_and_keeps_names_as_text(done):
    page = (done.output / "report.html").read_text()
    assert "<script" not in page
    assert "<b>&lt;script&gt;$x^$[/b]|</b>" in page
    links = re.findall(r'(?:src|href)="(#|data:image/svg|data:image/jpeg|.)', page)
    assert (set(links), links.count("data:image/svg")) == ({"#", "data:image/svg", "data:image/jpeg"}, 6)


def test_tuning_is_repeatable_and_blind_to_the_reporting_split(small_splits, splits, tmp_path):
    first = study(small_splits, tmp_path)
    second = study([small_splits[0], splits[1].subset(range(30, 40))], tmp_path)
    assert (first.tuned.pipeline, first.score_threshold) == (second.tuned.pipeline, second.score_threshold)
    assert first.tuned.metrics != second.tuned.metrics


def test_a_configured_pipeline_that_needs_the_network_is_the_baseline_too(small_splits, tmp_path):
    configured = "rescore(iou_power=6) | nms | top(100) | refine(steps=20, step_size=1)"
    findings = study(small_splits, tmp_path, configured=configured, fields={"pred_iou", "context"})
    assert findings.baseline.pipeline == findings.tuned.pipeline == configured
    assert findings.tuned.metrics["AP"] > 5 + max(
        row.metrics["AP"] for row in findings.rows if "refine" not in row.pipeline
    )


def test_the_budget_rules_out_the_iou_head(small_splits, tmp_path, monkeypatch):
    monkeypatch.setattr(
        LabelledCandidates, "latency_ms", lambda split, pipeline: 1 + split.branch_cost_ms(pipeline)
    )
    findings = study(small_splits, tmp_path, Options(metric="AP90", budget_ms=10, refine=False))
    assert Pipeline(findings.tuned.pipeline).needs == {"box_std"}
    assert findings.tuned.change == pytest.approx(
        findings.tuned.metrics["AP90"] - findings.baseline.metrics["AP90"]
    )
    with pytest.raises(UserError, match="Raise --budget-ms"):
        study(small_splits, tmp_path, Options(budget_ms=0.5))


def test_methods_without_their_head_are_listed(small_splits, tmp_path):
    findings = study(small_splits, tmp_path, fields=())
    lacks = {method.name: method.lacks for method in findings.unavailable}
    assert "variance branch" in lacks["Softer-NMS"]
    assert "IoU branch" in lacks["Rescoring"]
    assert lacks.keys() ^ {row.name for row in findings.rows} == {*METHODS, "As configured", "Tuned"}


def test_a_metric_without_objects_is_refused(small_splits, tmp_path):
    with pytest.raises(UserError, match="APl counts no object"):
        study(small_splits, tmp_path, Options(metric="APl"))


def test_chunks_do_not_change_the_result(small_splits, monkeypatch):
    dataset = small_splits[0]
    candidates = FakeDetector([dataset]).detections(dataset)
    monkeypatch.setattr("softer_iou.ablation.labelled._CHUNK_ROWS", 50)
    pipeline = Pipeline("soft_nms | variance_vote | top(10)")
    assert np.array_equal(
        LabelledCandidates(candidates, dataset).run(pipeline).boxes, pipeline(candidates).boxes
    )
