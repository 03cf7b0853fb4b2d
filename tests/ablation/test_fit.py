"""`fit` on a results file and on a frozen module, without Detectron2."""

import json
import shutil
import zlib

import numpy as np
import pytest
from toy_detector import loose_detector

from softer_iou import Detections, Predictor, UserError, fit_model
from softer_iou.cli import main
from softer_iou.data import generate_scenes, load_dataset
from softer_iou.detectors.frozen import HeadSettings
from softer_iou.evaluation import evaluate, read_results
from softer_iou.training.settings import Schedule

THEIR_NAMES = {"disc": "coin", "tile": "tile", "wedge": "wedge"}


def cli(*arguments):
    return main(list(map(str, arguments)))


def habitual_boxes(image, habit):
    """The labels, a little noisy. With a `habit`, discs are too wide and the others too tall."""
    rng = np.random.default_rng(zlib.crc32(f"{image.path.parent.name}/{image.id}".encode()))
    sides = np.tile(image.boxes[:, 2:] - image.boxes[:, :2], 2)
    bias = np.where(image.classes[:, None] == 0, [-1, 0, 1, 0], [0, -1, 0, 1]) * habit
    boxes = (image.boxes + sides * (bias + rng.normal(0, 0.02, sides.shape))).clip(0, 128)
    return Detections(boxes, rng.uniform(0.5, 1, len(boxes)), image.classes)


def write_detections(path, datasets, habits):
    entries = []
    for dataset, habit in zip(datasets, habits, strict=True):
        for image in dataset.images:
            found = habitual_boxes(image, habit)
            for (x1, y1, x2, y2), score, index in zip(
                found.boxes.tolist(), found.scores.tolist(), image.classes, strict=True
            ):
                name, file = THEIR_NAMES[dataset.class_names[index]], f"{dataset.split}/{image.path.name}"
                entry = {"image_id": file, "file_name": file, "category_name": name, "score": score}
                entries.append(entry | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    path.write_text(json.dumps(entries))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit_scenes")
    generate_scenes(folder, {"train": 40, "val": 30, "test": 20})
    return folder, [load_dataset(folder, split) for split in ("train", "val", "test")]


def fit(folder, detections, output):
    flags = ["--data", folder, "--class-map", "coin=disc", "--output", output]
    assert cli("fit", "--detections", detections, *flags) == 0
    report = json.loads((output / "ablation" / "report.json").read_text())
    return report, {row["name"]: row for row in report["rows"]}


@pytest.fixture(scope="module")
def fitted(data, tmp_path_factory):
    """A run that was fitted and then moved, the results file, and the report's rows."""
    home = tmp_path_factory.mktemp("fitted")
    file = write_detections(home / "theirs.json", data[1], [0.08] * 3)
    rows = fit(data[0], file, home / "first")[1]
    return (home / "first").rename(home / "run"), file, rows


def test_a_habit_is_learned_on_train_and_mended_on_test(fitted):
    rows = fitted[2]
    assert next(iter(rows)) == "As given"
    assert rows["Tuned"]["pipeline"].startswith("correct(") and rows["Tuned"]["interval"][0] > 10


def test_predict_and_python_give_the_tuned_row_from_a_moved_run(data, fitted, tmp_path):
    (run, file, rows), test = fitted, data[1][2]
    flags = ["--detections", file, "--threshold", 0, "--output", tmp_path, "--no-pictures"]
    assert cli("predict", run, data[0] / "test", *flags) == 0
    predictor = Predictor(run / "ablation" / "best.yaml", score_threshold=0)
    their_names = ["zebra", *THEIR_NAMES.values()]
    improved = []
    for image in test.images:
        given = habitual_boxes(image, 0.08)
        given = Detections.cat([given.replace(classes=given.classes + 1), given[0].replace(classes=[0])])
        improved.append(predictor.improve(given, image.width, image.height, their_names))
    for final in (read_results(tmp_path / "predictions.json", test), Detections.join_images(improved)):
        assert evaluate(final, test)["AP"] == pytest.approx(rows["Tuned"]["metrics"]["AP"], abs=0.05)
    with pytest.raises(UserError, match="cannot detect by itself"):
        predictor(test.images[0].path)
    with pytest.raises(UserError, match="above 1"):
        predictor.improve(given.replace(scores=100 * given.scores), 128, 128, their_names)


def test_ablate_takes_the_run_and_finds_the_same(fitted, tmp_path):
    assert cli("ablate", fitted[0], "--output", tmp_path) == 0
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert rows[-1]["metrics"] == fitted[2]["Tuned"]["metrics"]


def test_a_habit_that_only_train_shows_is_not_trusted(data, tmp_path):
    file = write_detections(tmp_path / "theirs.json", data[1], [0.08, 0, 0])
    rows = fit(data[0], file, tmp_path / "run")[1]
    assert rows["Correction from the boxes alone"]["change"] < -10
    assert rows["Tuned"]["change"] > -0.5


def test_too_few_training_images_leave_the_learning_to_the_tuning_images(data, tmp_path):
    file = write_detections(tmp_path / "theirs.json", [data[1][0].subset([0, 1]), *data[1][1:]], [0.08] * 3)
    assert fit(data[0], file, tmp_path / "run")[1]["Tuned"]["change"] > 10


@pytest.mark.parametrize(("habit", "least_gain", "most_gain"), [(0.08, 10, 100), (0, 0, 0)])
def test_a_lone_split_is_cross_validated(data, tmp_path, habit, least_gain, most_gain):
    file = write_detections(tmp_path / "theirs.json", data[1][1:2], [habit])
    report, rows = fit(data[0], file, tmp_path / "run")
    assert report["folds"] == 5 and len(report["reporting"]["ids"]) == 30
    assert least_gain <= rows["Tuned"]["change"] <= most_gain


def test_nothing_is_overwritten_and_no_option_is_ignored(data, fitted, tmp_path, capsys):
    run = shutil.copytree(fitted[0], tmp_path / "run")
    other = write_detections(tmp_path / "other.json", data[1], [0] * 3)
    common = ["fit", "--detections", other, "--data", data[0], "--class-map", "coin=disc"]
    for flags, message in [
        (["--output", run], "holds a fit with another"),
        (["--output", tmp_path], "is not empty"),
        (["--output", tmp_path / "new", "--input-size", 480], "does not apply to --detections"),
    ]:
        assert cli(*common, *flags) == 2 and message in capsys.readouterr().err
    assert cli("export", run) == 2 and "Detectron2" in capsys.readouterr().err
    assert (run / "detections.npz").read_bytes() == (fitted[0] / "detections.npz").read_bytes()


def test_a_module_is_fitted_once_and_its_run_gives_the_tuned_row(data, tmp_path):
    (folder, datasets), model = data, loose_detector(*data[1])
    schedule = Schedule(steps=120, learning_rate=4e-3, warmup_steps=10)
    settings = HeadSettings(schedule=schedule, images_per_step=2, neck_channels=32, branch={"fc_dim": 64})
    findings = fit_model(model, folder, tmp_path, settings=settings)
    assert findings.baseline.name == "As given" and findings.tuned.change > 3
    assert {"Correction from the boxes alone", "Correction after the IoU branch"} <= {
        r.name for r in findings.rows
    }
    model.calls.clear()
    assert fit_model(model, folder, tmp_path, settings=settings).tuned.metrics == findings.tuned.metrics
    assert model.calls == []

    found = Predictor(tmp_path, score_threshold=0, model=model)([image.path for image in datasets[2].images])
    ap = evaluate(Detections.join_images(found), datasets[2])["AP"]
    assert ap == pytest.approx(findings.tuned.metrics["AP"], abs=0.05)
    with pytest.raises(UserError, match="model="):
        Predictor(tmp_path)
    with pytest.raises(UserError, match="other weights"):
        Predictor(tmp_path, model=loose_detector(*datasets, seed=1))
