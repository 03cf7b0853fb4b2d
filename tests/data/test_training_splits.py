import shutil

import pytest
from data.sample_sets import LABELS, write, write_set

from softer_iou.data import list_splits, load_dataset, load_training_splits
from softer_iou.errors import UserError

TEN = {str(index): LABELS["a"] for index in range(10)}


def stems(dataset):
    return {image.path.stem for image in dataset.images}


def test_a_set_without_splits_is_divided_alike_in_every_format_and_place(tmp_path, caplog):
    divisions = []
    for format_, labels in {"coco": dict(reversed(TEN.items())), "voc": TEN, "yolo": TEN}.items():
        root = write_set(format_, tmp_path / format_, labels)
        train, val = load_training_splits(root)
        divisions.append((stems(train), stems(val)))
        assert (train.split, val.split, list_splits(root)) == ("train", "val", ["all"])
        assert stems(load_dataset(root)) == set(TEN)
    assert divisions == [(set("01234567"), set("89"))] * 3  # "9" and "8" have the lowest SHA-256
    assert "8 images for training, 2 for validation" in caplog.text


def test_augmented_copies_stay_on_one_side(tmp_path):
    labels = {f"{stem}_jpg.rf.{copy}": objects for stem, objects in TEN.items() for copy in "xyz"}
    train, val = load_training_splits(write_set("yolo", tmp_path, labels))
    assert (len(train.images), len(val.images)) == (24, 6)
    assert {stem[0] for stem in stems(train)}.isdisjoint(stem[0] for stem in stems(val))


@pytest.mark.parametrize(
    ("lists", "used", "validated"),
    [
        ({"train": "012", "val": "34", "trainval": "01234", "test": "5"}, "01234", "34"),
        ({"trainval": "01234", "val": "34"}, "01234", "34"),
        ({"train": "01235", "val": "34", "test": "5"}, "01234", "34"),
        ({"trainval": "01234", "test": "56"}, "01234", None),
        ({"train": "01234", "test": "56"}, "01234", None),
        ({"train": "01234", "val": "01234"}, "01234", None),
        ({"default": "01234"}, "01234", None),
    ],
)
def test_training_never_sees_val_or_test(tmp_path, lists, used, validated):
    write_set("voc", tmp_path, TEN)
    for split, members in lists.items():
        write(tmp_path / "ImageSets" / "Main" / f"{split}.txt", "\n".join(members))
    train, val = map(stems, load_training_splits(tmp_path))
    assert train.isdisjoint(val)
    assert train | val == set(used)
    assert val == set(validated) if validated else len(val) == 1


def test_a_copy_leaks_but_a_namesake_does_not(tmp_path, caplog):
    for split in ("train", "val"):
        write_set("voc", tmp_path / split)
    shutil.copy(tmp_path / "train/images/a.jpg", tmp_path / "val/images/a.jpg")
    assert tuple(map(stems, load_training_splits(tmp_path))) == ({"b", "c"}, {"a", "b", "c"})
    assert "left out of training" in caplog.text


def test_a_fault_in_one_split_stops_only_its_users(tmp_path):
    for split in ("train", "val", "test"):
        write_set("voc", tmp_path / split)
    write(tmp_path / "test/Annotations/a.xml", "<")
    assert [len(each.images) for each in load_training_splits(tmp_path)] == [3, 3]
    with pytest.raises(UserError, match="not well-formed"):
        load_dataset(tmp_path, "test")


@pytest.mark.parametrize(
    ("objects", "cause"), [([], "no objects to train on"), (LABELS["a"], "at least two")]
)
def test_too_little_to_train_on(tmp_path, objects, cause):
    with pytest.raises(UserError, match=cause):
        load_training_splits(write_set("coco", tmp_path, {"a": objects, "b": []}))
