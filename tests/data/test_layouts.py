import json
import shutil
import unicodedata

import numpy as np
import pytest
from data.sample_sets import LABELS, NAMES, labels_of, write, write_images, write_labels, write_set

from softer_iou.data import list_splits, load_dataset
from softer_iou.errors import UserError

FORMATS = ("coco", "voc", "yolo")
# The same file names as in LABELS, with other objects: a reader that mixes up splits gives itself away.
VAL_LABELS = {"a": [("ant", (2, 2, 12, 12))], "b": []}
YAML = "names: [ant, big bee]\n"


@pytest.mark.parametrize(
    ("format_", "images", "labels", "extra"),
    [
        ("coco", "{}2017", "annotations/instances_{}2017.json", {}),
        ("coco", "images/{}2017", "annotations/instances_{}2017.json", {}),
        ("coco", "{}", "{}/_annotations.coco.json", {}),
        ("coco", "images/{}", "annotations/instances_{}.json", {}),
        ("coco", "{}/data", "{}/labels.json", {}),
        ("coco", "{}/images", "{}.json", {}),
        ("coco", "export/{}/images", "export/{}/annotations/instances_default.json", {}),
        ("voc", "{}", "{}", {}),
        ("voc", "images/{}", "annotations/{}", {}),
        ("voc", "{}/JPEGImages", "{}/Annotations", {}),
        ("yolo", "images/{}", "labels/{}", {"data.yaml": YAML + "train: images/train\nval: images/valid"}),
        (
            "yolo",
            "{}/images",
            "{}/labels",
            {"data.yaml": YAML + "nc: 2\ntrain: ../train/images\nval: ../valid/images\ntest: ../test/images"},
        ),
        (
            "yolo",
            "Images/{}",
            "Labels/{}",
            {"my.yml": YAML + "path: C:\\sets\\x\ntrain: [images\\train]\nval: D:\\x\\images\\valid\ntest:"},
        ),
        (
            "yolo",
            "set/images/{}",
            "set/labels/{}",
            {
                "cfg/d.yaml": "names: {1: big bee, 0: ant}\npath: ../set\n"
                "train: images/train\nval: images/valid"
            },
        ),
        ("yolo", "images/{}", "labels/{}", {"data.yaml": YAML}),
        (
            "yolo",
            "{}",
            "{}",
            {"train/_darknet.labels": "ant\nbig bee", "valid/_darknet.labels": "ant\nbig bee"},
        ),
        (
            "yolo",
            "obj_{}_data",
            "obj_{}_data",
            {
                "obj.data": "classes = 2\ntrain = data/t.txt\nvalid = data/v.txt\nnames = data/obj.names",
                "obj.names": "ant\nbig bee\n",
                "t.txt": "".join(f"data/obj_train_data/{stem}.jpg\n" for stem in "abc"),
                "v.txt": "E:\\data\\obj_valid_data\\A.JPG\r\n/gone/obj_valid_data/b.jpg",
            },
        ),
    ],
)
def test_split_layouts(tmp_path, format_, images, labels, extra):
    for name, content in (("train", LABELS), ("valid", VAL_LABELS)):
        write_images(tmp_path / images.format(name), content)
        write_labels(format_, tmp_path / labels.format(name), content)
    for name, text in extra.items():
        write(tmp_path / name, text)
    assert list_splits(tmp_path) == ["train", "val"]
    train, val = load_dataset(tmp_path, "train"), load_dataset(tmp_path)
    assert (labels_of(train), labels_of(val)) == (LABELS, VAL_LABELS)
    assert (val.format, val.split, val.class_names, train.class_names) == (format_, "val", NAMES, NAMES)
    assert {image.path.parent for image in val.images} == {tmp_path / images.format("valid")}


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\n" + text.replace(b"\n", b" \n\n"),
        lambda text: text.strip(),
    ],
    ids=["clean", "bom", "crlf", "cr", "blank lines", "no last newline"],
)
def test_text_as_editors_save_it(tmp_path, format_, save, caplog):
    write_set(format_, tmp_path)
    for file in tmp_path.rglob("*.*"):
        if file.suffix != ".jpg":
            file.write_bytes(save(file.read_bytes()))
    assert labels_of(load_dataset(tmp_path)) == LABELS
    assert not caplog.records


@pytest.mark.parametrize("format_", FORMATS)
def test_file_names_from_other_systems(tmp_path, format_):
    labels = {"my photo.v2": LABELS["a"], "写真 [1]": LABELS["b"], "café": LABELS["a"]}
    root = write_set(format_, tmp_path / "données 1", labels)
    for file in list((root / "images").iterdir()):
        file.rename(file.with_name(unicodedata.normalize("NFD", file.name).upper()))
    write(root / "images" / "._junk.jpg", "a resource fork")
    write(root / "__MACOSX" / "x.xml", "a resource fork")
    write(root / "runs" / "metrics.json", '{"a": 1}\n{"a": 2}\n')
    (root / "images" / "loop").symlink_to(root)
    expected = {unicodedata.normalize("NFD", stem).upper(): objects for stem, objects in labels.items()}
    assert labels_of(load_dataset(root)) == expected


def test_voc_devkit_lists(tmp_path, caplog):
    home = write_set("voc", tmp_path / "VOCdevkit" / "VOC2007")
    write_images(home / "SegmentationClass", suffix=".png")
    for name, text in {"Train": "a\r\nimages\\C.jpg", "val": "b\nnone", "ant_val": "b -1"}.items():
        write(home / "ImageSets" / "Main" / f"{name}.txt", text)
    assert list_splits(tmp_path) == ["train", "val"]
    assert [image.id for image in load_dataset(tmp_path, "train").images] == ["a", "c"]
    assert labels_of(load_dataset(tmp_path, "validation")) == {"b": LABELS["b"]}
    assert "line 2, none" in caplog.text
    with pytest.raises(UserError, match=r"no split 'val_night'.*train, val"):
        load_dataset(tmp_path, "val_night")


def test_a_label_file_as_the_path(tmp_path):
    write_images(tmp_path / "val2017")
    file = tmp_path / "annotations" / "instances_val2017.json"
    write_labels("coco", file)
    write_labels("yolo", tmp_path / "val2017", VAL_LABELS)
    description = write(tmp_path / "data.yaml", YAML + "val: val2017")
    assert labels_of(load_dataset(file)) == LABELS
    assert labels_of(load_dataset(description)) == {**VAL_LABELS, "c": []}


def test_scoring_needs_no_images_where_sizes_are_stated(tmp_path):
    write_labels("coco", tmp_path / "truth.json")
    assert labels_of(load_dataset(tmp_path / "truth.json", need_images=False)) == LABELS
    with pytest.raises(UserError, match="image is missing"):
        load_dataset(tmp_path / "truth.json")


def test_a_stray_file_of_another_format_does_not_hide_the_set(tmp_path, caplog):
    write_set("yolo", tmp_path)
    write_labels("voc", tmp_path / "labels", {"a": LABELS["a"]})
    assert labels_of(load_dataset(tmp_path)) == LABELS
    assert "YOLO is read, and not VOC" in caplog.text


def test_formats_that_disagree_are_refused(tmp_path):
    write_set("coco", tmp_path)
    write_labels("voc", tmp_path / "Annotations", {**LABELS, "a": LABELS["a"][:1]})
    with pytest.raises(UserError, match="several formats that disagree"):
        load_dataset(tmp_path)
    assert labels_of(load_dataset(tmp_path / "annotations.json")) == LABELS


@pytest.mark.parametrize("splits", [["all"], ["train", "val"]])
@pytest.mark.parametrize("format_", ["voc", "yolo"])
def test_a_class_folder_named_train_is_no_split(tmp_path, format_, splits):
    for split in splits:
        for name in ("bus", "car", "train"):
            folder = tmp_path / split / name
            write_images(folder, [f"{split}_{name}"])
            write_labels(format_, folder, {f"{split}_{name}": LABELS["a"]})
    assert list_splits(tmp_path) == splits
    for split in splits:
        ids = [image.id for image in load_dataset(tmp_path, split).images]
        assert ids == [f"{split}_bus", f"{split}_car", f"{split}_train"]


def test_class_folders_are_told_by_the_class_names(tmp_path):
    for name in ("ant", "train"):
        write_images(tmp_path / name)
        write_labels("voc", tmp_path / name)
    assert list_splits(tmp_path) == ["all"]
    (tmp_path / "ant").rename(tmp_path / "extra")
    assert list_splits(tmp_path) == ["train", "other"]


@pytest.mark.parametrize("format_", ["voc", "yolo"])
def test_one_name_in_two_folders(tmp_path, format_):
    for folder, labels in {"cam1": LABELS, "cam2": VAL_LABELS}.items():
        write_images(tmp_path / "images" / folder, labels)
        write_labels(format_, tmp_path / "labels" / folder, labels)
    found = {image.id: (image.path.parent.name, len(image.boxes)) for image in load_dataset(tmp_path).images}
    assert found == {
        "cam1/a": ("cam1", 2),
        "cam1/b": ("cam1", 1),
        "c": ("cam1", 0),
        "cam2/a": ("cam2", 1),
        "cam2/b": ("cam2", 0),
    }


def test_a_voc_list_may_name_the_images_folder(tmp_path):
    write_images(tmp_path / "photos", [*LABELS, "d"])
    write_labels("voc", tmp_path / "xml")
    write(tmp_path / "train.txt", "".join(f"photos/{stem}.jpg\n" for stem in "abcd"))
    assert labels_of(load_dataset(tmp_path)) == {**LABELS, "d": []}


def test_votts_lists_per_class(tmp_path, caplog):
    write_set("voc", tmp_path)
    for tag, flags in {"ant": (1, -1, -1), "big_bee": (1, 1, -1)}.items():
        write(tmp_path / "ImageSets" / "Main" / f"{tag}_train.txt", f"a.jpg {flags[0]}\nc.jpg {flags[2]}")
        write(tmp_path / "ImageSets" / "Main" / f"{tag}_val.txt", f"b.jpg {flags[1]}")
    ids = {
        name: [image.id for image in load_dataset(tmp_path, name).images] for name in list_splits(tmp_path)
    }
    assert ids == {"train": ["a", "c"], "val": ["b"]}
    assert not caplog.records


def test_other_formats_get_the_list_of_ours(tmp_path):
    write_images(tmp_path)
    write(tmp_path / "a.json", json.dumps({"imagePath": "a.jpg", "shapes": []}))
    with pytest.raises(UserError, match=r"(?s)COCO.*VOC.*YOLO.*LabelMe"):
        load_dataset(tmp_path)
    with pytest.raises(UserError, match="no such path"):
        load_dataset(tmp_path / "nowhere")


@pytest.mark.parametrize("format_", FORMATS)
def test_edited_labels_are_read_afresh(tmp_path, format_):
    assert labels_of(load_dataset(write_set(format_, tmp_path / "set"))) == LABELS
    shutil.rmtree(tmp_path / "set")
    assert labels_of(load_dataset(write_set(format_, tmp_path / "set", VAL_LABELS))) == VAL_LABELS


def test_cvat_exports_agree_to_a_pixel(shared_data):
    coco, *others = (labels_of(load_dataset(shared_data / "exports" / f"cvat_{each}")) for each in FORMATS)
    assert sum(map(len, coco.values())) == 18
    for other in others:
        assert other.keys() == coco.keys()
        for stem, objects in coco.items():
            for (name, box), (other_name, other_box) in zip(
                sorted(objects), sorted(other[stem]), strict=True
            ):
                assert name == other_name
                np.testing.assert_allclose(box, other_box, atol=1)


@pytest.mark.parametrize(
    ("folder", "images", "boxes"),
    [
        ("exports/labelimg_helmet", 5, 25),
        ("exports/roboflow_coco_seg", 4, 9),
        ("coco_sample", 50, 705),
        ("bccd", 87, 1137),
    ],
)
def test_real_sets(shared_data, folder, images, boxes):
    dataset = load_dataset(shared_data / folder)
    assert (len(dataset.images), sum(len(image.boxes) for image in dataset.images)) == (images, boxes)
