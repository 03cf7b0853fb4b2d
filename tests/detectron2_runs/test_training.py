import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from running import evaluate, metrics, results, same_weights, train, train_arguments, weights

from softer_iou.cli import main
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
    if any(name.startswith(".model_0000006") for name in os.listdir({str(tmp_path)!r})):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)
os.fsync = fsync
main({arguments!r})"""
    assert subprocess.run([sys.executable, "-c", dies_on_the_third_save]).returncode == -signal.SIGKILL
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


@pytest.mark.parametrize("crop", ["relative_range", "absolute"])
def test_cropped_batches_train(crop, scenes, tmp_path):
    size = "[0.3, 0.3]" if crop == "relative_range" else "[50, 500]"
    assert (
        train(scenes, tmp_path, "INPUT.CROP.ENABLED", True, "INPUT.CROP.TYPE", crop, "INPUT.CROP.SIZE", size)
        == 0
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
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
