"""Guessing at paths never reaches another set or another picture, and a damaged split is an error."""

import json
import shutil

import pytest
from data.sample_sets import LABELS, coco_document, labels_of, write, write_images, write_labels, write_set

from softer_iou.data import list_splits, load_dataset, load_training_splits
from softer_iou.data.loading import check_dataset
from softer_iou.errors import UserError

OTHER = {"a": [("ant", (2, 2, 12, 12))]}
NAMES = "names: [ant, big bee]\n"


def yolo_set(root, labels, description, splits=("train", "valid")):
    for split in splits:
        write_images(root / split / "images", labels)
        write_labels("yolo", root / split / "labels", labels)
    return write(root / "data.yaml", NAMES + description)


@pytest.mark.parametrize(
    "description",
    [
        "path: {original}\ntrain: train/images\nval: valid/images",
        "path: ../original\ntrain: train/images\nval: valid/images",
        "path: original\ntrain: train/images\nval: valid/images",
        "train: {original}/train/images\nval: {original}/valid/images",
        "path: {original}\ntrain: train/images\nval: list.txt",
    ],
)
def test_a_copy_is_read_and_not_its_original(tmp_path, description):
    original, copy = tmp_path / "original", tmp_path / "copy"
    for root, labels in ((original, OTHER), (copy, LABELS)):
        yolo_set(root, labels, description.format(original=original))
        write(root / "list.txt", "\n".join(f"{original}/valid/images/{stem}.jpg" for stem in labels))
    for path in (copy, copy / "data.yaml"):
        assert labels_of(load_dataset(path, "train")) == labels_of(load_dataset(path, "val")) == LABELS
    shutil.rmtree(copy / "valid")
    with pytest.raises(UserError, match=r"images are missing|only the original"):
        load_dataset(copy, "val")


def test_an_export_inside_another_one(tmp_path):
    description = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    yolo_set(tmp_path, OTHER, description, ("train", "valid", "test"))
    inner = yolo_set(tmp_path / "second", LABELS, description).parent
    write_images(inner / "images")
    assert list_splits(inner) == ["train", "val"]
    assert labels_of(load_dataset(inner, "train")) == labels_of(load_dataset(inner, "val")) == LABELS


@pytest.mark.parametrize(
    ("path", "place"),
    [("x", "project/datasets/x"), ("x", "datasets/x"), ("../datasets/x", "datasets/x"), ("{}/x", "x")],
)
def test_a_description_apart_from_its_set(tmp_path, path, place):
    yolo_set(tmp_path / place, LABELS, "").unlink()
    write_images(tmp_path / "project" / "valid" / "images", ["unlabelled"])
    text = f"{NAMES}path: {path.format(tmp_path)}\ntrain: train/images\nval: valid/images"
    assert labels_of(load_dataset(write(tmp_path / "project" / "x.yaml", text))) == LABELS


def test_a_folder_elsewhere_joins_the_sets_own(tmp_path):
    write_set("yolo", tmp_path / "more", {"d": OTHER["a"]})
    write(write_set("yolo", tmp_path / "set") / "data.yaml", NAMES + "train: [images, ../more/images]")
    assert labels_of(load_dataset(tmp_path / "set")) == {**LABELS, "d": OTHER["a"]}


def test_labels_beside_the_named_folder_are_not_its_own(tmp_path):
    write_labels("yolo", tmp_path / "labels", OTHER)
    write_images(tmp_path / "set")
    write_labels("yolo", tmp_path / "set")
    write(tmp_path / "set" / "classes.txt", "ant\nbig bee")
    assert labels_of(load_dataset(tmp_path / "set")) == LABELS


@pytest.mark.parametrize("day2_exists", [False, True])
@pytest.mark.parametrize("layout", ["coco", "coco per folder", "voc", "yolo"])
def test_a_missing_image_is_not_taken_from_another_folder(tmp_path, layout, day2_exists):
    images = tmp_path if layout == "coco per folder" else tmp_path / "images"
    write_images(images / "day1", OTHER)
    write_images(images / "day2", ["b"] if day2_exists else [])
    for day, split in (("day1", "train"), ("day2", "val")):
        if layout == "coco":
            write(tmp_path / f"{split}.json", json.dumps(coco_document({f"{day}/a": OTHER["a"]})))
        elif layout == "coco per folder":
            write_labels("coco", tmp_path / day / f"{split}.json", OTHER)
        else:
            write_labels(layout, tmp_path / "labels" / day, OTHER)
            write(tmp_path / f"{split}.txt", f"images/{day}/a.jpg")
    assert load_dataset(tmp_path, "train").images[0].path == images / "day1" / "a.jpg"
    with pytest.raises(UserError, match="image is missing"):
        load_dataset(tmp_path, "val")


@pytest.mark.parametrize("prefix", ["", "val/"])
def test_a_missing_image_is_not_taken_from_above_its_folder(tmp_path, prefix):
    write_images(tmp_path, LABELS)
    write_images(tmp_path / "val", ["b", "c"])
    write(tmp_path / "val.json", json.dumps(coco_document({prefix + stem: LABELS[stem] for stem in LABELS})))
    with pytest.raises(UserError, match=r"(?s)\(1\): labels whose image is missing.*a\.jpg"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("text", ["", "\n", '{"info": {"year": 20', "{}", "[]", '{"info": {}}', "\0" * 9])
@pytest.mark.parametrize("place", ["{}.json", "{}/labels.json"])
@pytest.mark.parametrize(("damaged", "sound"), [("train", "val"), ("val", "train")])
def test_a_damaged_coco_split_is_an_error(tmp_path, place, text, damaged, sound):
    write_images(tmp_path / "images")
    write_labels("coco", tmp_path / place.format(sound))
    file = write(tmp_path / place.format(damaged), text)
    assert [problem.file for problem in check_dataset(tmp_path)[1].errors] == [str(file)]


@pytest.mark.parametrize("format_", ["coco", "voc", "yolo"])
def test_a_val_without_images_is_an_error(tmp_path, format_):
    write_set(format_, tmp_path)
    if format_ == "coco":
        (tmp_path / "annotations.json").rename(tmp_path / "train.json")
        write_labels("coco", tmp_path / "val.json", {})
    else:
        write(tmp_path / "train.txt", "images/a.jpg\nimages/b.jpg")
        write(tmp_path / "val.txt", "")
    (error,) = check_dataset(tmp_path)[1].errors
    assert (error.cause.startswith("split without images"), error.detail) == (True, "val")


@pytest.mark.parametrize("place", ["{0}/labels.json", "{0}/{0}.json"])
def test_coco_files_per_class_are_not_trained_on_in_part(tmp_path, place):
    for name in ("ant", "car", "train"):
        write_images(tmp_path / name)
        write_labels("coco", tmp_path / place.format(name))
    with pytest.raises(UserError, match="no split to train on"):
        load_training_splits(tmp_path)


def test_a_copied_coco_file_with_absolute_names(tmp_path):
    document = coco_document({f"{tmp_path}/original/photos/{stem}": LABELS[stem] for stem in LABELS})
    for name in ("original", "copy"):
        write_images(tmp_path / name / "photos")
    write(tmp_path / "copy" / "labels.json", json.dumps(document))
    write(tmp_path / "labels alone" / "labels.json", json.dumps(document))
    for named, read in (("copy", "copy"), ("labels alone", "original")):
        folders = {image.path.parent for image in load_dataset(tmp_path / named).images}
        assert folders == {tmp_path / read / "photos"}
