"""A run as the first release stored it, with what that release gave. These skip where it is not at hand."""

import json
import shutil

import pytest
from running import evaluate, results

from softer_iou import Pipeline, Predictor
from softer_iou.cli import main


@pytest.fixture
def released(shared_data, tmp_path, monkeypatch):
    source = shared_data.parent / "released" / "ac0a732"
    folder = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    monkeypatch.chdir(folder)
    return folder


def assert_same_entries(found, stored_file):
    stored = json.loads(stored_file.read_text())
    assert len(found) == len(stored)
    for ours, theirs in zip(found, stored, strict=True):
        for key, value in theirs.items():
            assert ours[key] == (pytest.approx(value, abs=2e-3) if not isinstance(value, str) else value)


def test_it_gives_the_stored_results_and_predictions(released):
    assert evaluate("run", "scored", "--data", "scenes", "--split", "test") == 0
    assert_same_entries(results(released / "scored"), released / "results.json")
    assert main(["predict", "run", "scenes/test", "--no-pictures", "--output", "out"]) == 0
    found = json.loads((released / "out" / "predictions.json").read_text())
    assert_same_entries(found, released / "predictions.json")


def test_its_remover_and_candidates_are_still_used(released):
    remover = "gossipnet(weights='run/learned/gossipnet/remover.pth')"
    assert len(Predictor("run", remover)("scenes/test/000001.jpg"))
    flags = ["--data", "scenes", "--pipeline", remover, "--output", "out"]
    assert main(["ablate", "--detections", "candidates.npz", *flags]) == 0
    rows = json.loads((released / "out" / "report.json").read_text())["rows"]
    ap = {row["name"]: row["metrics"]["AP"] for row in rows}
    assert min(ap[str(Pipeline(remover))], ap["All steps"]) > ap["As given"] + 10
