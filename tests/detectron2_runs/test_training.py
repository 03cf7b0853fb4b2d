import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from running import evaluate, metrics, results, same_weights, train, train_arguments, weights
from stock_models import relabelled

from softer_iou.cli import main
from softer_iou.detectors.detectron2 import jobs
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.files import LOCK_FILE
from softer_iou.modeling.config import pipeline_spec
from softer_iou.training.loop import Trainer

EVERY_TWO = ["SOLVER.CHECKPOINT_PERIOD", 2, "MODEL.DEVICE", "cpu"]


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(scenes, folder, *EVERY_TWO, steps=16) == 0
    return weights(folder)


def at_step(monkeypatch, step, action):
    original = Trainer.step

    def hooked(self, batch):
        if self.steps == step:
            action(self)
        return original(self, batch)

    monkeypatch.setattr(Trainer, "step", hooked)


def test_a_run_learns_and_writes_what_users_read(trained_run):
    assert metrics(trained_run)["AP50"] > 15
    wanted = {
        "image_id",
        "file_name",
        "category_id",
        "bbox",
        "score",
        "category_name",
        "class_score",
        "pred_iou",
        "box_std",
    }
    assert results(trained_run)[0].keys() == wanted
    assert "loss_kl" in json.loads((trained_run / "metrics.json").read_text().splitlines()[0])
    assert any(trained_run.glob("events.out.tfevents.*"))
    assert ("on cuda" if torch.cuda.is_available() else "on cpu") in (trained_run / "log.txt").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_resuming_reaches_the_same_weights(
    number, scenes, unbroken, tmp_path, monkeypatch
):
    at_step(monkeypatch, 4, lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        train(scenes, tmp_path, *EVERY_TWO, steps=16)
    assert stop.value.code == 128 + number and (tmp_path / "model_0000005.pth").exists()
    assert train(scenes, tmp_path, *EVERY_TWO, "--resume", "TEST.EVAL_PERIOD", 7, steps=16) == 0
    assert same_weights(weights(tmp_path), unbroken)


def test_a_kill_in_the_middle_of_a_save(scenes, unbroken, tmp_path):
    arguments = train_arguments(scenes, tmp_path, *EVERY_TWO, steps=16)
    dies_on_the_third_save = f"""
import os, signal, sys
from softer_iou.cli import main
def fsync(descriptor, real=os.fsync):
    if "model_0000004.pth" in os.listdir({str(tmp_path)!r}):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)
os.fsync = fsync
main({arguments!r})"""
    assert subprocess.run([sys.executable, "-c", dies_on_the_third_save]).returncode == -signal.SIGKILL
    assert any(tmp_path.glob(".*partial"))
    assert train(scenes, tmp_path, *EVERY_TWO, "--resume", steps=16) == 0
    assert same_weights(weights(tmp_path), unbroken) and not any(tmp_path.glob(".*partial"))


def test_a_full_disk(scenes, unbroken, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        at_step(patch, 5, lambda _: patch.setattr(os, "fsync", full))
        assert train(scenes, tmp_path, *EVERY_TWO, steps=16) == 2
    assert "No space left" in capsys.readouterr().err
    assert train(scenes, tmp_path, *EVERY_TWO, "--resume", steps=16) == 0
    assert same_weights(weights(tmp_path), unbroken)


def test_a_diverging_loss_is_named_and_the_last_checkpoint_kept(scenes, tmp_path, monkeypatch, capsys):
    at_step(monkeypatch, 3, lambda t: t.model.roi_heads.box_predictor.variance.bias.data.fill_(torch.nan))
    assert train(scenes, tmp_path, *EVERY_TWO) == 2
    assert "diverged at iteration 3: loss_kl" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("*.pth")] == ["model_0000002.pth"]


def test_a_new_run_never_overwrites_an_old_one(scenes, trained_run, capsys):
    before = {path: path.stat().st_mtime_ns for path in trained_run.rglob("*")}
    assert train(scenes, trained_run) == 2
    assert "--resume" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in trained_run.rglob("*")}


def test_a_longer_schedule_continues_and_lists_the_changes(scenes, trained_run, tmp_path, capsys):
    folder = shutil.copytree(trained_run, tmp_path / "run")
    assert train(scenes, folder, "--resume", steps=122) == 0
    log = capsys.readouterr().err
    assert "SOLVER.MAX_ITER: 120 -> 122" in log and "steps 120 to 122" in log
    assert same_weights(weights(folder, "model_0000120.pth"), weights(trained_run))


def test_classes_match_by_name_whatever_their_ids(scenes, trained_run, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in data.rglob("*.json"):
        labels = json.loads(path.read_text())
        for entry, key in [(c, "id") for c in labels["categories"]] + [
            (a, "category_id") for a in labels["annotations"]
        ]:
            entry[key] = 20 - entry[key]
        labels["categories"].append({"id": 0, "name": "shapes"})
        path.write_text(json.dumps(labels))
    assert evaluate(trained_run, tmp_path, "--data", data) == 0
    assert metrics(tmp_path)["AP"] == pytest.approx(metrics(trained_run)["AP"])
    assert [20 - r["category_id"] for r in results(tmp_path)] == [
        r["category_id"] for r in results(trained_run)
    ]


def test_fine_tuning_on_other_classes_restarts_the_class_layers(scenes, trained_run, tmp_path, capsys):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in data.rglob("*.json"):
        path.write_text(path.read_text().replace("disc", "coin"))
    assert train(data, tmp_path / "run", "--weights", trained_run / "model_final.pth") == 0
    assert "(the classes differ): roi_heads.box_predictor" in capsys.readouterr().err
    assert evaluate(trained_run, tmp_path, "--data", data) == 2


def test_an_image_that_cannot_be_read_is_saved_before(scenes, unbroken, tmp_path, monkeypatch, capsys):
    data, run = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "run"
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda _: [path.write_bytes(b"damaged") for path in (data / "train").glob("*.jpg")])
        assert train(data, run, "MODEL.DEVICE", "cpu", steps=16) == 2
    assert "continue with --resume" in capsys.readouterr().err and any(run.glob("model_000*.pth"))
    shutil.copytree(scenes, data, dirs_exist_ok=True)
    assert train(data, run, "MODEL.DEVICE", "cpu", "--resume", steps=16) == 0
    assert same_weights(weights(run), unbroken)


def test_a_folder_that_another_command_holds_is_refused(scenes, trained_run, tmp_path, capsys):
    with FileLock(tmp_path / LOCK_FILE):
        assert train(scenes, tmp_path) == evaluate(trained_run, tmp_path) == 2
    assert capsys.readouterr().err.count("Another command is writing") == 2


def test_images_without_objects_are_counted_and_a_val_of_them_refused(scenes, tmp_path, capsys):
    def empty_three(labels):
        bare = [image["id"] for image in labels["images"][:3]]
        labels["annotations"] = [label for label in labels["annotations"] if label["image_id"] not in bare]

    data = relabelled(scenes, tmp_path / "data", empty_three)
    assert train(data, tmp_path / "run", steps=1) == 0
    assert "48 images, 3 of them without objects" in capsys.readouterr().err
    for split in ("val", "test"):
        path = next(data.rglob(f"*{split}*.json"))
        whole = path.read_text()
        path.write_text(json.dumps(json.loads(whole) | {"annotations": []}))
        assert train(data, tmp_path / "refused", "--split", split) == 2
        assert f"'{split}'" in capsys.readouterr().err and not (tmp_path / "refused").exists()
        path.write_text(whole)


def test_no_figure_comes_from_an_image_that_the_weights_learned_on(scenes, trained_run, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    leaked = sorted((data / "val").glob("*.jpg"))[:2]
    for copy, original in zip(leaked, sorted((data / "train").glob("*.jpg")), strict=False):
        original.replace(copy)
        cv2.imwrite(str(original), 255 - cv2.imread(str(copy)))  # only the first run has seen the copies
    assert evaluate(trained_run, tmp_path / "scored", "--data", data) == 0
    assert train(data, tmp_path / "tuned", "--weights", trained_run / "model_final.pth", steps=1) == 0
    assert evaluate(tmp_path / "tuned", tmp_path / "again") == 0
    for name in ("scored", "tuned", "again"):
        assert (metrics(tmp_path / name)["split"], metrics(tmp_path / name)["images"]) == ("val", 7)


def test_12_bit_images_train_as_their_8_bit_copies_and_the_run_keeps_the_scale(scenes, tmp_path):
    def as_png(labels):
        for image in labels["images"]:
            image["file_name"] = image["file_name"].replace(".jpg", ".png")

    for name, levels, dtype in (("8", 255, np.uint8), ("12", 4095, np.uint16)):
        data = relabelled(scenes, tmp_path / name, as_png)
        for path in list(data.rglob("*.jpg")):
            grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) / 255
            cv2.imwrite(str(path.with_suffix(".png")), (grey * levels).round().astype(dtype))
            path.unlink()
        assert train(data, tmp_path / f"run{name}", "MODEL.DEVICE", "cpu", steps=2) == 0
    assert same_weights(weights(tmp_path / "run8"), weights(tmp_path / "run12"))
    assert [r["bbox"] for r in results(tmp_path / "run8")] == [r["bbox"] for r in results(tmp_path / "run12")]
    assert load_config(tmp_path / "run12").MODEL.SOFTER_IOU.WHITE_LEVEL == 4095

    # The run that has seen only 8-bit images takes the scale of the data that it is given.
    assert evaluate(tmp_path / "run8", tmp_path / "crossed", "--data", data) == 0
    assert [r["bbox"] for r in results(tmp_path / "crossed")] == [
        r["bbox"] for r in results(tmp_path / "run8")
    ]
    found = []
    for name in ("8", "12"):
        flags = [
            tmp_path / name / "val",
            "--threshold",
            0,
            "--no-pictures",
            "--output",
            tmp_path / f"out{name}",
        ]
        assert main(["predict", *map(str, [tmp_path / "run8", *flags])]) == 0
        found.append(
            [r["bbox"] for r in json.loads((tmp_path / f"out{name}" / "predictions.json").read_text())]
        )
    assert found[0] == found[1] != []


def test_a_run_stores_its_pipeline_and_a_default_one_follows_the_settings(trained_run):
    stored = yaml.safe_load((trained_run / "config.yaml").read_text())["MODEL"]["SOFTER_IOU"]["PIPELINE"]
    assert stored == pipeline_spec(load_config("demo"))
    for change in (["TEST.DETECTIONS_PER_IMAGE", "7"], ["MODEL.SOFTER_IOU.IOU.ENABLED", "False"]):
        assert pipeline_spec(load_config(trained_run, change)) == pipeline_spec(load_config("demo", change))


def test_training_can_stop_before_scoring(scenes, tmp_path):
    overrides = ["MODEL.SOFTER_IOU.DATA", scenes, "OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", 1]
    assert jobs.train(load_config("demo", list(map(str, overrides))), score=False) == {}
    assert (tmp_path / "model_final.pth").exists() and not (tmp_path / "inference").exists()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_training_on_a_gpu(precision, scenes, tmp_path):
    assert (
        train(scenes, tmp_path, "MODEL.DEVICE", "cuda", "MODEL.SOFTER_IOU.PRECISION", precision, steps=120)
        == 0
    )
    assert metrics(tmp_path)["AP50"] > 15


def test_a_set_without_splits_is_scored_on_the_part_that_training_held_out(scenes, tmp_path, capsys):
    data = shutil.copytree(scenes / "train", tmp_path / "data")
    shutil.copy(next(scenes.rglob("*train*.json")), data / "labels.json")
    assert train(data, tmp_path / "run") == 0
    assert "38 images for training, 10 for validation" in capsys.readouterr().err
    assert evaluate(tmp_path / "run", tmp_path / "again") == 0
    assert results(tmp_path / "again") == results(tmp_path / "run")


def test_a_moved_run_resumes_where_it_lies(trained_run, tmp_path):
    folder = shutil.copytree(trained_run, tmp_path / "moved")
    assert main(["train", "--config", str(folder), "--resume", "SOLVER.MAX_ITER", "121"]) == 0
    assert (folder / "model_0000121.pth").exists() and not (trained_run / "model_0000121.pth").exists()
