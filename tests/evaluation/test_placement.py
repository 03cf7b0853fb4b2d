"""Which images a results file is about, and which it is scored on."""

from pathlib import Path

import pytest
from data.sample_sets import write
from evaluation.sets import bare, evaluated, save, without, write_coco

from softer_iou.data import load_training_splits
from softer_iou.data.policy import record_splits
from softer_iou.errors import UserError
from softer_iou.evaluation import evaluate, open_results, tie_results, tie_to_files


@pytest.fixture
def score(capsys, tmp_path):
    """`evaluate` on entries, against the dataset in `tmp_path / "set"`."""

    def run(entries, *flags, name="results.json"):
        return evaluated(capsys, save(tmp_path / name, entries), tmp_path / "set", *flags)

    return run


def summary(metrics):
    return round(metrics["AP"], 6), metrics["split"], metrics["images"]


def by_stem(entries):
    return [entry | {"image_id": int(Path(entry["file_name"]).stem)} for entry in entries]


@pytest.mark.parametrize("dropped", [(), ("file_name",), ("image_id",)])
def test_a_stem_is_not_taken_for_another_images_id(tmp_path, score, dropped):
    entries = by_stem(write_coco(tmp_path / "set", ["03", "01", "04", "02"]))
    assert summary(score(without(entries, *dropped))) == (100, "all", 4)


def test_folders_tell_namesakes_apart(tmp_path, score):
    entries = write_coco(tmp_path / "set", ["day1/7", "day2/7", "day2/8", "day1/9"])
    moved = [
        e | {"image_id": 7, "file_name": "C:\\old\\" + e["file_name"].replace("/", "\\")} for e in entries
    ]
    stranger = entries[0] | {"file_name": "day1/8.png", "score": 1.0}
    assert summary(score([*moved, stranger])) == (100, "all", 4)
    assert "could be" in score([entries[0] | {"image_id": 7, "file_name": "7.png"}])["said"]


def test_results_for_another_dataset_are_refused(tmp_path, score):
    entries = write_coco(tmp_path / "set", "abc")
    assert "such as 'x.png'" in score([entry | {"file_name": "x.png"} for entry in entries])["said"]
    assert "such as '9'" in score(bare([*entries, entries[0] | {"image_id": 9}]))["said"]


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize("form", [bare, list])
def test_the_boxes_tell_splits_that_restart_their_ids_and_names(tmp_path, score, split, form):
    entries = {
        name: write_coco(tmp_path / "set" / name, "abcd", seed=seed)
        for seed, name in enumerate(["train", "val", "test"])
    }
    assert summary(score(form(entries[split]))) == (100, split, 4)
    plan = tie_results(open_results(tmp_path / "results.json"), tmp_path / "set", learn=True).plan
    assert (plan.train, plan.tuning.split, plan.reporting) == (None, split, None)


def test_boxes_that_fit_neither_split_ask_for_one(tmp_path, score):
    for seed, name in enumerate(["val", "test"]):
        entries = write_coco(tmp_path / "set" / name, "abcd", seed=seed)
    astray = [entry | {"bbox": [190, 140, 5, 5]} for entry in bare(entries)]
    assert "--split" in score(astray)["said"]
    assert summary(score(astray, "--split", "test")) == (0, "test", 4)


def test_one_file_may_cover_every_split(tmp_path, score):
    entries = [
        entry | {"file_name": f"/moved/{name}/{entry['file_name']}"}
        for seed, name in enumerate(["train", "valid", "test"])
        for entry in write_coco(tmp_path / "set" / name, "abcd", seed=seed)
        if name != "train" or entry["image_id"] < 3
    ]
    assert summary(score(entries)) == (100, "val", 4)
    tied = tie_results(open_results(tmp_path / "results.json"), tmp_path / "set", learn=True)
    parts = [part.with_classes(part.class_names[::-1]) for _, part in tied.plan]
    assert [summary(evaluate(tied.detections(part), part)) for part in parts] == [
        (100, "train", 2),
        (100, "val", 4),
        (100, "test", 4),
    ]


def test_an_image_without_boxes_counts_as_missed(tmp_path, score):
    metrics = score(write_coco(tmp_path / "set", "abcd")[:6])
    assert (metrics["AP"], metrics["images"]) == (pytest.approx(5100 / 101), 4)


@pytest.mark.parametrize("flags", [(), ("--split", "val")])
@pytest.mark.parametrize("has_record", [True, False])
def test_a_runs_own_results_are_scored_on_the_images_that_it_held_out(tmp_path, score, flags, has_record):
    entries = write_coco(tmp_path / "set", "0123456789")
    train, val = load_training_splits(tmp_path / "set")
    if has_record:
        record_splits(tmp_path / "run", {"train": train, "tuning": val})
        write_coco(tmp_path / "set", "0123456789xyz")
    else:
        write(tmp_path / "run/config.yaml", f"MODEL: {{SOFTER_IOU: {{DATA: {tmp_path / 'set'}}}}}")
        write(tmp_path / "run/model_final.pth", "")
    own = bare([entry for entry in entries if entry["image_id"] == val.images[0].id])
    metrics = score(own, *flags, name="run/inference/results.json")
    assert summary(metrics) == (round(5100 / 101, 6), "val", 2)
    against = score(entries, *flags, "--against", tmp_path / "run/inference/results.json", "--images", "all")
    assert (against["images"], against["baseline_AP"]) == (2, pytest.approx(metrics["AP"]))


def test_files_that_cover_different_images_do_not_compare_unasked(tmp_path, score):
    entries = write_coco(tmp_path / "set", "abcdefgh")
    for first, second in [(entries, entries[:12]), (entries[:12], entries)]:
        against = ("--against", save(tmp_path / "other.json", second))
        assert "no boxes for 4 of the 8 images" in score(first, *against)["said"]
        common = score(first, *against, "--images", "common")
        assert (common["change"], common["images"]) == (0, 4)
        assert abs(score(first, *against, "--images", "all")["change"]) == pytest.approx(5000 / 101)


def test_a_file_for_another_split_with_the_same_ids_is_no_baseline(tmp_path, score):
    val, test = (
        bare(write_coco(tmp_path / "set" / name, "abcd", seed=seed))
        for seed, name in enumerate(["val", "test"])
    )
    assert "not in the split 'val'" in score(val, "--against", save(tmp_path / "other.json", test))["said"]
    astray = [entry | {"bbox": [190, 140, 5, 5]} for entry in val]
    assert score(val, "--against", save(tmp_path / "other.json", astray))["change"] == 100


def test_results_are_tied_to_files_without_labels(tmp_path):
    files = [Path("new/007.jpg"), Path("new/8.jpg")]
    entries = [
        {"image_id": 7, "category_id": label, "bbox": [1, 2, 30, 40], "score": 0.5} for label in (1, 2, 3)
    ]
    results = open_results(save(tmp_path / "results.json", entries))
    tied = tie_to_files(results, files, ["ant", "bee"], {"1": "bee", "2": "", "3": "ant"})
    assert [tied.detections(file, width=99, height=99).classes.tolist() for file in files] == [[1, 0], []]
    with pytest.raises(UserError, match="None of the images"):
        tie_to_files(results, files[1:], ["ant"], {"1": "ant"})
    with pytest.raises(UserError, match="none of those that the run knows"):
        tie_to_files(results, files, ["ant"], {"ant": "ant"})
    write(tmp_path / "labels/8.txt", "0 0.5 0.5 0.5 0.25 0.9")
    tied = tie_to_files(open_results(tmp_path / "labels"), files, ["ant"], {"0": "ant"})
    assert tied.detections(files[1], width=200, height=80).boxes.tolist() == [[50, 30, 150, 50]]
