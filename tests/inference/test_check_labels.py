import json
import shutil

import numpy as np
from stock_models import save_stock_run

from softer_iou.cli import main
from softer_iou.data import load_dataset
from softer_iou.inference import labels


def test_the_copy_holds_the_suggested_boxes_and_names_stay_text(
    trained_run, scenes, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(labels, "MENDED_FROM", 0.05)  # this run has hardly learned
    data = shutil.copytree(scenes, tmp_path / "<b>set")
    file = next(data.rglob("*train*.json"))
    document = json.loads(file.read_text())
    for annotation in document["annotations"][::4]:
        annotation["bbox"][2] *= 1.4
    document["annotations"].append(document["annotations"][1])
    file.write_text(json.dumps(document))

    assert main(["check-labels", str(trained_run), "--data", str(data), "--json", "--fix", "mended"]) == 0
    result = json.loads(capsys.readouterr().out)
    findings, doubts = result["findings"], [each["doubt"] for each in result["findings"]]
    assert doubts == sorted(doubts, reverse=True) and findings[0]["kind"] == "duplicate"
    sure = {
        tuple(each["box"]): each["suggested"]
        for each in findings
        if each["kind"] == "loose" and each["doubt"] >= 0.05
    }
    assert result["moved"] >= len(sure) > 0
    for before, after in zip(*(load_dataset(path, "train").images for path in (data, "mended")), strict=True):
        np.testing.assert_allclose(after.boxes, [sure.get(tuple(box), box) for box in before.boxes])
    page = (tmp_path / result["page"]).read_text()
    assert "&lt;b&gt;set" in page and "<b>set" not in page and json.loads(file.read_text()) == document


def test_a_run_without_an_iou_branch_is_refused(scenes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_stock_run("faster", tmp_path)
    assert main(["check-labels", str(tmp_path), "--data", str(scenes)]) == 2
    assert "IoU branch" in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_a_weak_model_leaves_exact_labels_alone(trained_run, scenes, tmp_path, capsys):
    assert (
        main(["check-labels", str(trained_run), "--data", str(scenes), "--json", "--output", str(tmp_path)])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["mendable"] <= 4  # of about 250
