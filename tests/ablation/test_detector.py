import json
import shutil
from dataclasses import replace

import pytest
from running import evaluate, metrics, same_weights, train, weights
from stock_models import save_stock_run

from softer_iou import IoUNet, Pipeline, Predictor, UserError
from softer_iou.cli import main
from softer_iou.data import generate_scenes, load_training_splits
from softer_iou.detectors.fit_record import FitRecord
from softer_iou.detectors.opening import open_run
from softer_iou.detectors.run import FOR_OTHER_BOXES
from softer_iou.files import write_text

pytest.importorskip("detectron2")


def test_a_run_is_ablated_and_its_best_yaml_reproduces_the_tuned_row(trained_run, tmp_path):
    assert main(["ablate", str(trained_run), "--output", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(set(report["correlations"].values()) - {None}) == 3  # score, q, and q after `consensus`
    rows = {row["name"]: row for row in report["rows"]}
    assert rows["Rescoring + refinement"]["boxes_per_image"] == rows["Rescoring"]["boxes_per_image"] > 0

    assert report["rows"][0]["name"] == "As configured"

    best, again = tmp_path / "best.yaml", tmp_path / "again"
    assert evaluate(best, again) == 0
    assert metrics(again)["split"] == "test" and metrics(again)["AP"] > 0
    assert metrics(again)["AP"] == pytest.approx(rows["Tuned"]["metrics"]["AP"], abs=1e-3)
    assert evaluate(best, again, "--split", "val") == 2
    assert main(["ablate", "--config", str(best), "--split", "val", "--output", str(again)]) == 2


def report_of(run):
    return json.loads((run / "ablation" / "report.json").read_text())


def test_a_set_whose_val_is_its_train_is_ablated_on_what_training_held_out(tmp_path):
    generate_scenes(tmp_path / "set", {"train": 30})
    labels = tmp_path / "set" / "annotations" / "instances_train.json"
    labels.with_name("instances_val.json").write_bytes(labels.read_bytes())
    (tmp_path / "set" / "val").symlink_to("train")
    assert train(tmp_path / "set", tmp_path / "run") == 0
    assert main(["ablate", str(tmp_path / "run"), "--no-refine"]) == 0
    held_out = [image.id for image in load_training_splits(tmp_path / "set")[1].images]
    report = report_of(tmp_path / "run")
    assert report["tuning"]["ids"] == report["reporting"]["ids"] == held_out and len(held_out) == 6


def test_fit_adds_heads_to_a_checkpoint_and_keeps_its_own_nms_unless_they_win(scenes, tmp_path, capsys):
    stock, run = tmp_path / "stock", tmp_path / "run"
    save_stock_run("faster", stock)
    command = ["fit", "--config", stock / "config.yaml", "--data", scenes, "--output", run, "--steps", 2]
    command = [*map(str, command), "--tune-split", "test", "--split", "val"]
    assert main(command) == 0
    report = report_of(run)
    assert (report["tuning"]["split"], report["reporting"]["split"]) == ("test", "val")
    assert report["rows"][0]["name"] == "As given" and report["rows"][0]["pipeline"].startswith("nms(")
    assert str(Predictor(run).pipeline) == report["rows"][-1]["pipeline"]
    assert Predictor(run).class_names == ("disc", "tile", "wedge")
    first = weights(run)
    assert main(command) == 0 and same_weights(first, weights(run))
    assert main([*command, "--weights", str(run / "model_final.pth")]) == 2
    assert "another value of weights" in capsys.readouterr().err
    for flags in (["--class-map", "disc=tile,tile=disc"], ["--input-size", "64"]):
        assert main([*command, *flags]) == 2 and "holds a fit with another" in capsys.readouterr().err


def test_fit_starts_from_a_plain_runs_own_pipeline_and_divides_val_without_a_train(tmp_path):
    generate_scenes(tmp_path / "set", {"val": 5, "test": 2})
    save_stock_run("faster", tmp_path / "stock")
    config, own = tmp_path / "own.yaml", "soft_nms(sigma=0.3) | top(7)"
    config.write_text(f"_BASE_: stock/config.yaml\nMODEL:\n  SOFTER_IOU:\n    PIPELINE: {own}\n")
    flags = ["--config", config, "--weights", tmp_path / "stock" / "model_final.pth", "--steps", 1]
    assert main(["fit", *map(str, [*flags, "--data", tmp_path / "set", "--output", tmp_path / "run"])]) == 0
    report = report_of(tmp_path / "run")
    assert (report["rows"][0]["name"], report["rows"][0]["pipeline"]) == ("As given", own)
    assert [len(report[role]["ids"]) for role in ("tuning", "reporting")] == [1, 2]


def test_no_detectron2_run_is_written_into_another_detectors_fit(scenes, tmp_path):
    save_stock_run("faster", tmp_path / "stock")
    FitRecord(str(scenes), ["disc"]).start(run := tmp_path / "run")
    flags = ["--config", tmp_path / "stock" / "config.yaml", "--data", scenes, "--output", run]
    assert main(["fit", *map(str, flags), "--steps", "1"]) == 2
    assert main(["train", *map(str, flags), "SOLVER.MAX_ITER", "1"]) == 2
    assert [path.name for path in run.iterdir()] == ["run.yaml"]


def test_a_best_yaml_follows_its_run_and_keeps_to_the_boxes_that_it_is_for(trained_run, scenes, tmp_path):
    first, image = shutil.copytree(trained_run, tmp_path / "first"), scenes / "test" / "000001.jpg"
    run = open_run(first)
    own, other = "ablation/best.yaml", "standalone/theirs/ablation/best.yaml"
    write_text(first / own, run.best_yaml("nms | top(2)", 0))
    write_text(first / other, replace(run, identity=run.identity + FOR_OTHER_BOXES).best_yaml("top(3)", 0))
    moved = first.rename(tmp_path / "moved")
    assert len(Predictor(moved / own)(image)) == 2
    assert IoUNet(moved / other).pipeline == Pipeline("top(3)")
    with pytest.raises(UserError, match="another detector's boxes"):
        Predictor(moved / other)(image)


def test_a_stock_checkpoints_class_names_travel_with_its_best_yaml(scenes, tmp_path):
    save_stock_run("faster", tmp_path / "stock")
    config = tmp_path / "zoo.yaml"
    config.write_text("_BASE_: stock/config.yaml\nDATASETS:\n  TRAIN: [coco_2017_train]\n")
    flags = ["--config", config, "--weights", tmp_path / "stock" / "model_final.pth", "--data", scenes]
    assert main(["ablate", *map(str, flags), "--output", str(tmp_path / "out")]) == 0
    assert Predictor(tmp_path / "out" / "best.yaml").class_names == ("disc", "tile", "wedge")


@pytest.mark.parametrize("command", [["ablate"], ["learn-nms", "yesnet", "--steps", "1"]])
def test_weights_may_be_a_url(command, scenes, tmp_path, monkeypatch):
    save_stock_run("faster", tmp_path)
    url, asked = "detectron2://zoo/model_final.pth", []

    def download(location, **_):
        asked.append(location)
        return str(tmp_path / "model_final.pth")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("detectron2.utils.file_io.PathManager.get_local_path", download)
    assert main([*command, "--config", "config.yaml", "--weights", url, "--data", str(scenes)]) == 0
    assert asked == [url]


def test_fit_does_not_train_over_an_iou_branch(trained_run, scenes, tmp_path, capsys):
    assert main(["fit", *map(str, ["--config", trained_run, "--data", scenes, "--output", tmp_path])]) == 2
    assert "has an IoU branch already" in capsys.readouterr().err
