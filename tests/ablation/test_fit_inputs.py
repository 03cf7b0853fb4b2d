"""`fit --detections` and `predict --detections` where ids, names and classes could be mistaken."""

import json
import shutil
from dataclasses import replace

import pytest
from evaluation.sets import NAMES, bare, evaluated, save, without, write_coco

from softer_iou import Detections, Predictor, UserError
from softer_iou.cli import main
from softer_iou.data import load_training_splits
from softer_iou.data.policy import record_splits
from softer_iou.detectors.fit_record import FitRecord
from softer_iou.postprocess.candidates_file import Candidates

STEMS = ["3", "1", "2", "4"]  # the images' ids are 1 to 4


def cli(*arguments):
    return main(list(map(str, arguments)))


def fit(results, data, run):
    assert cli("fit", "--detections", results, "--data", data, "--output", run) == 0
    return json.loads((run / "ablation" / "report.json").read_text())


def predict(run, images, results, output):
    flags = ["--detections", results, "--threshold", 0, "--no-pictures", "--output", output]
    return cli("predict", run, images, *flags)


def write_splits(folder, stems=STEMS, splits=("val", "test")):
    return {name: write_coco(folder / name, stems, seed=seed) for seed, name in enumerate(splits)}


def in_folders(by_split):
    return [
        entry | dict.fromkeys(["file_name", "image_id"], f"{split}/{entry['file_name']}")
        for split, entries in by_split.items()
        for entry in entries
    ]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A folder with `data` and a `run` that was fitted to category ids, and each split's results."""
    home = tmp_path_factory.mktemp("fit_inputs")
    by_split = write_splits(home / "data")
    results = save(home / "all.json", without(in_folders(by_split), "category_name"))
    return home, by_split, fit(results, home / "data", home / "run")


@pytest.mark.parametrize("has_images", [True, False])
def test_splits_may_reuse_the_names_of_folders_and_files(tmp_path, has_images):
    stems = ["cam1/0001", "cam2/0001"] if has_images else STEMS
    by_split = write_splits(tmp_path / "data", stems)
    if not has_images:
        for split in by_split:
            (tmp_path / "data" / split / "_annotations.coco.json").rename(tmp_path / "data" / f"{split}.json")
            shutil.rmtree(tmp_path / "data" / split)
    report = fit(save(tmp_path / "all.json", in_folders(by_split)), tmp_path / "data", tmp_path / "run")
    assert report["reporting"]["split"] == "test" and report["rows"][0]["metrics"]["AP"] == pytest.approx(100)


def test_two_splits_results_under_the_same_ids_are_refused(fitted, tmp_path, capsys):
    home, by_split, _ = fitted
    joined = save(tmp_path / "joined.json", bare(by_split["val"] + by_split["test"]))
    assert "the boxes of both" in evaluated(capsys, joined, home / "data")["said"]


def test_a_split_that_the_file_covers_in_part_is_learned_on_and_never_tuned_on(tmp_path):
    by_split = write_splits(tmp_path / "data", splits=("train", "test"))
    by_split["train"] = by_split["train"][:6]
    report = fit(save(tmp_path / "all.json", in_folders(by_split)), tmp_path / "data", tmp_path / "run")
    assert report["tuning"]["split"] == report["reporting"]["split"] == "test"


def test_a_runs_own_results_are_fitted_on_the_images_that_it_held_out(tmp_path):
    entries = write_coco(tmp_path / "data", [f"p{number}" for number in range(10)])
    train, val = load_training_splits(tmp_path / "data")
    record_splits(tmp_path / "trained", {"train": train, "tuning": val})
    held_out = [image.id for image in val.images]
    results = save(tmp_path / "trained" / "val.json", [e for e in entries if e["image_id"] in held_out])
    report = fit(results, tmp_path / "data", tmp_path / "run")
    assert report["reporting"]["ids"] == held_out and report["rows"][0]["metrics"]["AP"] == pytest.approx(100)


def test_the_report_says_why_there_is_no_corrector(fitted):
    lacks = {each["name"]: each["lacks"] for each in fitted[2]["unavailable"]}
    assert "50 found objects" in lacks["Correction from the boxes alone"]


def test_predict_knows_the_datasets_images_by_their_ids(fitted, tmp_path, capsys):
    home, by_split, _ = fitted
    results = save(tmp_path / "test.json", bare(by_split["test"]))
    assert predict(home / "run", home / "data" / "test", results, tmp_path / "out") == 0
    capsys.readouterr()
    assert evaluated(capsys, tmp_path / "out", home / "data")["AP"] == pytest.approx(100)
    assert predict(home / "run", home / "data" / "val", results, tmp_path / "other") == 2


def test_predict_takes_one_splits_boxes_from_a_candidates_file(fitted, tmp_path, capsys):
    home, by_split, _ = fitted
    stored = Candidates.load(home / "run" / "detections.npz")
    stems = [STEMS[int(each) - 1] for each in stored.image_ids]
    replace(stored, image_ids=stems, file_names=[]).save(file := tmp_path / "both.npz")
    images = shutil.copytree(home / "data" / "test", tmp_path / "test")
    assert predict(home / "run", images, file, tmp_path / "out") == 0
    found = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert sorted(entry["bbox"] for entry in found) == sorted(entry["bbox"] for entry in by_split["test"])
    assert predict(home / "run", images.rename(tmp_path / "photos"), file, tmp_path / "other") == 2
    assert "several splits" in capsys.readouterr().err


def test_classes_that_are_counted_otherwise_than_in_the_fit_are_refused(fitted, tmp_path, capsys):
    home, by_split, _ = fitted
    entries = [e | {"category_id": e["category_id"] - 1} for e in without(by_split["test"], "category_name")]
    results = save(tmp_path / "from_0.json", entries)
    assert predict(home / "run", home / "data" / "test", results, tmp_path / "out") == 2
    assert "counted in another way" in capsys.readouterr().err
    predictor, given = Predictor(home / "run", score_threshold=0), Detections([[0, 0, 9, 9]], [0.9], [0])
    assert predictor.improve(given, 20, 20, NAMES).classes.tolist() == [0]
    for arguments, message in [
        ((20, 20), "counted in another way"),
        ((20, 20, ["zebra"]), "none of class_names"),
        ((0, 0, NAMES), "must be positive"),
    ]:
        with pytest.raises(UserError, match=message):
            predictor.improve(given, *arguments)


def test_a_best_yaml_finds_its_fit_or_says_that_it_has_none(fitted, tmp_path):
    home = fitted[0]
    assert cli("ablate", home / "run", "--output", tmp_path / "of_run") == 0
    assert Predictor(tmp_path / "of_run" / "best.yaml").class_names == NAMES
    flags = ["--data", home / "data", "--output", tmp_path / "of_file"]
    assert cli("ablate", "--detections", home / "all.json", *flags) == 0
    with pytest.raises(UserError, match="holds only a pipeline"):
        Predictor(tmp_path / "of_file" / "best.yaml")


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / "run.yaml").write_text("version: 1\ndata: here\nclass_names: 3\n")
    with pytest.raises(UserError, match="class_names is not a list"):
        Predictor(tmp_path)


def test_a_fit_that_never_began_is_not_used_and_may_be_replaced(fitted, tmp_path):
    FitRecord("elsewhere", list(NAMES)).start(tmp_path)
    with pytest.raises(UserError, match="did not finish"):
        Predictor(tmp_path)
    assert fit(fitted[0] / "all.json", fitted[0] / "data", tmp_path)["rows"][0]["name"] == "As given"
