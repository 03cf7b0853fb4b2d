import json
import shutil

import numpy as np
import pytest
from data.sample_sets import LABELS, write, write_image, write_labels, write_set

from softer_iou.data import load_dataset, load_training_splits
from softer_iou.data.identity import copy_groups
from softer_iou.data.policy import (
    FittedImages,
    fitted_images,
    folds,
    plan_splits,
    record_splits,
    run_of,
    scoring_split,
)
from softer_iou.errors import UserError

TEN = {str(index): LABELS["a"] for index in range(10)}
FIFTH, REST = "89", "01234567"  # "9" and "8" have the lowest SHA-256


def stems(dataset):
    return dataset and "".join(sorted(image.path.stem for image in dataset.images))


def roles(plan):
    return tuple(stems(part) for _, part in plan)


def listed(root, **lists):
    """Ten images in VOC's layout, with these splits."""
    write_set("voc", root, TEN)
    for split, members in lists.items():
        write(root / "ImageSets" / "Main" / f"{split}.txt", "\n".join(members))
    return root


def copy_image(root, source, target):
    shutil.copy(root / "images" / f"{source}.jpg", root / "images" / f"{target}.jpg")


def trained(root):
    return FittedImages.of(load_training_splits(root)[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (None, "456", "789")),
        ({"learn": True}, ("0123", "456", "789")),
        ({"report": "valid"}, (None, "456", None)),
        ({"report": "train"}, (None, "456", "0123")),
        ({"tune": "train", "learn": True}, (None, "0123", "789")),
        ({"tune": "test"}, (None, "789", "456")),
        ({"tune": "test", "report": "test"}, (None, "789", None)),
        ({"train": "test"}, ("789", "456", None)),
        ({"learn": True, "usable": lambda dataset: dataset.split == "test"}, (None, "789", None)),
        ({"learn": True, "among": ["train"]}, (None, "0123", None)),
    ],
)
def test_each_split_gets_its_role(tmp_path, options, expected):
    assert roles(plan_splits(listed(tmp_path, train="0123", val="456", test="789"), **options)) == expected


def test_a_lone_split_stays_whole_unless_something_must_be_learned(tmp_path):
    root = listed(tmp_path)
    assert roles(plan_splits(root, learn=True)) == (None, REST + FIFTH, None)
    assert roles(plan_splits(root, learn="required")) == (REST, FIFTH, None)
    assert roles(plan_splits(root, fitted=trained(root))) == (None, FIFTH, None)


def test_without_val_a_run_tunes_on_what_it_held_out(tmp_path):
    root = listed(tmp_path, trainval="0123489", test="567")
    assert roles(plan_splits(root, fitted=trained(root))) == (None, "9", "567")
    assert roles(plan_splits(root, learn="required")) == ("012348", "9", "567")
    assert roles(plan_splits(root)) == (None, "567", None)


def test_val_and_test_that_name_the_training_folder_give_the_held_out_fifth(tmp_path):
    root = write_set("yolo", tmp_path, TEN)
    write(root / "data.yaml", "train: images\nval: images\ntest: images\nnames: [ant, big bee]")
    for fitted in (None, trained(root)):
        assert roles(plan_splits(root, fitted=fitted)) == (None, FIFTH, None)
        assert stems(scoring_split(root, "val", fitted=fitted)) == FIFTH
    with pytest.raises(UserError, match="learned on every image"):
        scoring_split(root, "test", fitted=FittedImages.of(load_dataset(root)))


def test_a_test_split_of_renamed_copies_is_no_second_split(tmp_path):
    root = listed(tmp_path, train="0123", val="456", test="789")
    copy_image(root, "4", "7")
    assert roles(plan_splits(root)) == (None, "56", "789")
    copy_image(root, "5", "8")
    copy_image(root, "6", "9")
    assert roles(plan_splits(root)) == (None, "456", None)
    assert roles(plan_splits(root, report="test")) == (None, "789", None)


def test_a_renamed_copy_is_never_on_both_sides_of_training(tmp_path):
    lone = listed(tmp_path / "lone")
    copy_image(lone, "9", "0")
    assert tuple(map(stems, load_training_splits(lone))) == ("1234567", "089")
    root = listed(tmp_path / "split", train="0123", val="456", test="789")
    copy_image(root, "4", "0")
    copy_image(root, "9", "1")
    assert stems(load_training_splits(root)[0]) == stems(plan_splits(root, learn=True).train) == "23"


def test_roboflow_siblings_in_two_splits_are_one_picture(tmp_path):
    for split, names in {"train": ["a_jpg.rf.1", "b_jpg.rf.2"], "valid": ["a_jpg.rf.3"]}.items():
        write_set("voc", tmp_path / split, dict.fromkeys(names, LABELS["a"]))
    assert stems(load_training_splits(tmp_path)[0]) == "b_jpg.rf.2"
    siblings = FittedImages.of(load_dataset(tmp_path, "val")).holds(load_dataset(tmp_path, "train"))
    assert siblings.tolist() == [True, False]


def test_files_that_differ_only_at_their_end_are_not_copies(tmp_path):
    images = load_dataset(listed(tmp_path)).images[:4]
    for image, last in zip(images, b"xyxz", strict=True):
        image.path.write_bytes(bytes(10_000) + bytes([last]))
    assert copy_groups(images).tolist() == [0, 1, 0, 3]


def test_fitted_pictures_are_known_in_another_set_under_other_names(tmp_path):
    fitted = FittedImages.from_plain(json.loads(json.dumps(trained(listed(tmp_path / "first")).to_plain())))
    other = listed(tmp_path / "second", train="0123", val="456", test="789")
    shutil.copy(tmp_path / "first/images/0.jpg", other / "images/5.jpg")
    shutil.copy(tmp_path / "first/images/1.jpg", other / "images/8.jpg")
    assert roles(plan_splits(other, fitted=fitted)) == (None, "46", "79")
    assert stems(scoring_split(other, "test", fitted=fitted)) == "79"


def test_absent_images_are_known_by_name_and_labels(tmp_path):
    write_labels("coco", tmp_path / "val.json", {"a": LABELS["a"], "b": LABELS["a"]})
    write_labels("coco", tmp_path / "test.json", {"a": LABELS["a"], "b": LABELS["b"]})
    plan = plan_splits(tmp_path, need_images=False)
    assert roles(plan) == (None, "b", "ab")
    fitted = FittedImages.of(plan.tuning)
    for name in "ab":
        write_image(tmp_path / f"{name}.jpg")
    assert fitted.holds(load_dataset(tmp_path, "val")).tolist() == [False, True]


def test_training_images_are_scored_only_under_their_own_name(tmp_path, caplog):
    root = listed(tmp_path, train=REST + FIFTH)
    fitted = trained(root)
    assert [stems(scoring_split(root, split, fitted=fitted)) for split in (None, "val")] == [FIFTH, FIFTH]
    assert stems(scoring_split(root, "train", fitted=fitted)) == REST + FIFTH
    assert "the model's training images" in caplog.text
    with pytest.raises(UserError, match="learned on every image"):
        plan_splits(
            listed(tmp_path / "three", train="0123", val="4"),
            tune="train",
            fitted=trained(tmp_path / "three"),
        )


def test_a_val_without_objects_is_refused_before_training(tmp_path):
    write_set("voc", tmp_path / "train")
    write_set("voc", tmp_path / "val", {"x": []})
    with pytest.raises(UserError, match=r"'val' .* has no objects"):
        load_training_splits(tmp_path)


def test_folds_keep_copies_together_and_share_the_objects_out(tmp_path):
    labels = {f"{index:02}": LABELS["abc"[index % 3]] for index in range(30)}
    root = write_set("voc", tmp_path, labels)
    copy_image(root, "01", "29")
    dataset = load_dataset(root)
    fold = folds(dataset)
    assert fold[1] == fold[29]
    assert np.bincount(fold, [len(image.boxes) for image in dataset.images]).tolist() == [6] * 5
    assert np.bincount(fold).tolist() == [6] * 5


def test_a_run_records_what_it_and_its_starting_weights_learned_on(tmp_path):
    root, run = listed(tmp_path / "set", train="0123", val="456", test="789"), tmp_path / "run"
    assert fitted_images(run) is None
    plan = plan_splits(root, learn=True)
    record_splits(run, plan, earlier=FittedImages.of(plan.reporting.subset([0])))
    assert roles(plan_splits(root, fitted=fitted_images(run))) == (None, "456", "89")
    assert fitted_images(run).holds(plan.train).all()
    assert (run_of(run / "inference" / "results.json"), run_of(root / "results.json")) == (run, None)
    write(run / "splits.json", json.dumps({"version": 2, "parts": {}}))
    with pytest.raises(UserError, match="version 2"):
        fitted_images(run)


def test_a_run_without_a_record_is_read_from_its_config(tmp_path):
    root, run = listed(tmp_path / "set"), tmp_path / "run"
    copy_image(root, "9", "0")  # such a run trained on "0", and so has seen "9"
    write(run / "config.yaml", f"MODEL:\n  SOFTER_IOU:\n    DATA: {root}\n")
    write(run / "model_final.pth", "")
    assert stems(scoring_split(root, fitted=fitted_images(run))) == "8"
    moved = shutil.move(root, tmp_path / "elsewhere" / "set")
    assert fitted_images(run) is None
    assert stems(scoring_split(moved, fitted=fitted_images(run, moved))) == "8"
