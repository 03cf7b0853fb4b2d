import json
import re
import tracemalloc

import numpy as np
import pytest
from data.sample_sets import (
    LABELS,
    NAMES,
    coco_document,
    labels_of,
    voc_text,
    write,
    write_images,
    write_set,
)
from hypothesis import given
from hypothesis import strategies as st

from softer_iou.data import load_dataset
from softer_iou.data.loading import check_dataset
from softer_iou.errors import UserError


def load_coco(root, document):
    write_images(root / "images")
    return load_dataset(write(root / "annotations.json", json.dumps(document)))


def test_coco_without_optional_fields(tmp_path):
    document = coco_document()
    del document["info"]
    for entry in document["images"] + document["annotations"]:
        for key in ("area", "iscrowd", "width", "height", *(["id"] if "bbox" in entry else [])):
            entry.pop(key, None)
    dataset = load_coco(tmp_path, document)
    first = dataset.images[0]
    assert labels_of(dataset) == LABELS
    assert (first.width, first.height, first.areas.tolist(), first.crowd.any()) == (80, 40, [256, 640], False)


@pytest.mark.parametrize("spell", [lambda n: n - 1, lambda n: f"id-{n}", lambda n: n + 2**70, str])
def test_coco_keeps_its_own_ids(tmp_path, spell):
    document = coco_document()
    for entry in document["images"] + document["annotations"] + document["categories"]:
        entry.update({key: spell(value) for key, value in entry.items() if key.endswith("id")})
    dataset = load_coco(tmp_path, document)
    assert labels_of(dataset) == LABELS
    assert [image.id for image in dataset.images] == [spell(1), spell(2), spell(3)]
    assert dataset.category_ids == (spell(1), spell(2))


def test_coco_numbers_as_text_and_foreign_paths(tmp_path):
    document = coco_document()
    for each in document["annotations"]:
        each.update(bbox=list(map(str, each["bbox"])), image_id=str(each["image_id"]), iscrowd="0")
        each.update(category_id=float(each["category_id"]), area=str(each["area"]))
    for each in document["images"]:
        each.update(file_name="C:\\Users\\x\\" + each["file_name"], width="80")
    assert labels_of(load_coco(tmp_path, document)) == LABELS


def test_coco_crowds_masks_and_keypoints(tmp_path):
    document = coco_document()
    outline, mask = [8, 4, 24, 4, 16, 20], {"size": [40, 80], "counts": [3200]}
    document["annotations"][0].update(bbox=[], segmentation=[outline, [1, 1]], area=128, keypoints=[9, 9, 2])
    document["annotations"][1].update(iscrowd=True, segmentation=mask)
    dataset = load_coco(tmp_path, document)
    first, second, _ = dataset.images
    assert labels_of(dataset) == LABELS
    assert (first.crowd.tolist(), first.areas.tolist()) == ([False, True], [128, 640])
    assert (first.segmentations, first.keypoints) == ([[outline], mask], [[9, 9, 2], None])
    assert second.segmentations is second.keypoints is None


def test_coco_splits_match_classes_by_name(tmp_path):
    write_images(tmp_path / "images")
    write(tmp_path / "train.json", json.dumps(coco_document(first_id=10)))
    write(tmp_path / "val.json", json.dumps(coco_document(names=("parent", "big bee", "ant"), first_id=0)))
    train, val = load_dataset(tmp_path, "train"), load_dataset(tmp_path, "val")
    assert train.class_names == val.class_names == ("parent", *NAMES)
    assert labels_of(train) == labels_of(val) == LABELS
    assert (train.category_ids, val.category_ids) == ((0, 10, 11), (0, 2, 1))


def test_an_unused_parent_may_have_its_childs_name(tmp_path):
    document = coco_document()
    document["categories"].insert(0, {"id": 0, "name": "ant"})
    dataset = load_coco(tmp_path, document)
    assert (labels_of(dataset), dataset.category_ids) == (LABELS, (1, 2))


def test_with_classes(tmp_path):
    dataset = load_dataset(write_set("coco", tmp_path))
    matched = dataset.with_classes(["cow", "big bee", "ant"])
    assert labels_of(matched) == labels_of(dataset) == LABELS
    assert (matched.images[0].classes.tolist(), matched.category_ids) == ([2, 1], (3, 2, 1))
    assert dataset.subset([1]).with_classes(["big bee"]).images[0].classes.tolist() == [0]
    with pytest.raises(UserError, match="does not know: ant"):
        dataset.with_classes(["big bee"])


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r">(\d+)<", r"> \1.0 <"),
        (r"<(pose|difficult)>\w+</\1>", ""),
        (
            "<pose>",
            "<part><name>leg</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part><pose>",
        ),
        ("a.jpg", "b.jpg"),
        ("<size>.*</size>", ""),
        ("<width>80", "<width>0"),
        ("<width>80", "<width>640"),
        ("<width>80</width><height>40", "<width>40</width><height>80"),
        ("<width>80</width><height>40", "<width>1</width><height>1"),
        ("<xmin>", "<!-- checked --><xmin>"),
        ("<name>", "<name>\n  "),
        (r"</?\w+>", lambda match: match[0].upper()),
        ("<annotation>", '\n<?xml version="1.0"?><annotation verified="yes">'),
    ],
)
def test_voc_as_tools_write_it(tmp_path, pattern, replacement):
    write_set("voc", tmp_path)
    write(tmp_path / "Annotations" / "a.xml", re.sub(pattern, replacement, voc_text("a", LABELS["a"])))
    dataset = load_dataset(tmp_path)
    assert labels_of(dataset) == LABELS
    assert (dataset.images[0].width, dataset.images[0].height) == (80, 40)


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".Jpeg", ".bmp", ".tif", ".webp"])
def test_voc_corners_classes_and_image_types(tmp_path, suffix):
    write_images(tmp_path, ["x"], suffix)
    write(tmp_path / "x.XML", voc_text("x", [("dog", (1.5, 2, 10.25, 12))]).replace(">0<", ">1<"))
    dataset = load_dataset(tmp_path)
    (image,) = dataset.images
    assert (image.id, image.boxes.tolist(), image.difficult.tolist()) == ("x", [[1.5, 2, 10.25, 12]], [True])
    assert (len(dataset.class_names), image.classes.tolist()) == (20, [11])


@pytest.mark.parametrize(
    ("row", "description"),
    [
        ("1.0\t5e-1  0.5 1 1", ""),
        ("1 0 0.5 0.5 0 1 1", ""),
        ("1 0.5 0.5 1 1 0.2 0.2 2 0.3 0.3 2", "kpt_shape: [2, 3]"),
        ("1 0.5 0.5 1 1 0.2 0.2 2 0 0 0", ""),
        ("1 0.5 0.5 1 1 0.88", ""),
        ("1 0.5 0.5 1 1 17", ""),
        ("1 0.5 0.5 1 1 0.88 2", ""),
        ("1 0.5 0.5 1 1 0.88 1", ""),
        ("1 0.5 0.5 1 1\n1 0.50 0.50 1 1", ""),
    ],
    ids=["box", "polygon", "pose", "bare pose", "confidence", "track", "both", "first track", "repeated"],
)
def test_yolo_rows(tmp_path, row, description):
    write_set("yolo", tmp_path)
    write(tmp_path / "labels" / "b.txt", row)
    write(tmp_path / "data.yaml", f"train: images\nnames: [ant, big bee]\n{description}")
    assert labels_of(load_dataset(tmp_path)) == LABELS


def test_yolo_names_stay_text_or_default_to_numbers(tmp_path, caplog):
    write_set("yolo", tmp_path)
    (tmp_path / "classes.txt").unlink()
    assert load_dataset(tmp_path).class_names == ("0", "1")
    assert "named by number" in caplog.text
    write(tmp_path / "data.yaml", "names: [no, 010]\ndownload: !!python/name:no_such_module.function ''")
    assert load_dataset(tmp_path).class_names == ("no", "010")


def test_a_high_class_number_costs_little(tmp_path):
    write_set("yolo", tmp_path)
    (tmp_path / "classes.txt").unlink()
    write(tmp_path / "labels" / "b.txt", "99999 0.5 0.5 1 1")
    tracemalloc.start()
    dataset = load_dataset(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert labels_of(dataset)["b"] == [("99999", (0, 0, 80, 40))]
    assert peak < 40e6


@pytest.mark.parametrize("degrees", [0, 30, 90, 200.5])
@pytest.mark.parametrize("format_", ["coco", "voc"])
def test_cvats_rotation_gives_the_enclosing_box(tmp_path, format_, degrees):
    write_set(format_, tmp_path, labels := {"a": [("ant", (30, 16, 50, 24))]})
    if format_ == "coco":
        document = coco_document(labels)
        document["annotations"][0]["attributes"] = {"occluded": False, "rotation": degrees}
        write(tmp_path / "annotations.json", json.dumps(document))
    else:
        rotation = (
            f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
        )
        write(
            tmp_path / "Annotations" / "a.xml",
            voc_text("a", labels["a"]).replace("<pose>", f"{rotation}<pose>"),
        )
    corners = 40 + 20j + np.array([10 + 4j, 10 - 4j, -10 + 4j, -10 - 4j]) * np.exp(1j * np.radians(degrees))
    expected = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    np.testing.assert_allclose(load_dataset(tmp_path).images[0].boxes[0], expected)


@pytest.mark.parametrize("encoding", ["gb2312", "GBK", "Shift_JIS", "Big5", "UTF-16"])
def test_xml_in_the_encoding_that_it_declares(tmp_path, encoding):
    write_set("voc", tmp_path, labels := {"a": [("犬", (8, 4, 24, 20))]})
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_text("a", labels["a"])
    write(tmp_path / "Annotations" / "a.xml", text.encode(encoding))
    assert labels_of(load_dataset(tmp_path)) == labels


def test_an_absent_image_with_neither_size_nor_labels(tmp_path):
    document = coco_document()
    document["images"].append({"id": 9, "file_name": "images/later.jpg", "width": None, "height": None})
    assert labels_of(load_coco(tmp_path, document)) == LABELS
    assert labels_of(load_dataset(tmp_path, need_images=False)) == {**LABELS, "later": []}


@pytest.mark.parametrize("counts", [[324, 16, 2860], "T:`0\\i2"])
def test_run_length_masks_stay_as_written(tmp_path, counts):
    document, mask = coco_document(), {"size": [40, 80], "counts": counts}
    document["annotations"][0]["segmentation"] = mask
    assert load_coco(tmp_path, document).images[0].segmentations == [mask, None]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("part", "keys"),
    [
        ("images", ["id", "file_name", "width"]),
        ("categories", ["id", "name"]),
        ("annotations", ["image_id", "category_id", "bbox", "area", "iscrowd", "segmentation"]),
    ],
)
def test_any_value_in_coco_gives_a_problem_or_sound_boxes(tmp_path, part, keys):
    write_set("coco", tmp_path)

    @given(st.dictionaries(st.sampled_from(keys), JSON_VALUES, min_size=1, max_size=2))
    def check(changes):
        document = coco_document()
        document[part][0].update(changes)
        write(tmp_path / "annotations.json", json.dumps(document))
        (dataset,), problems = check_dataset(tmp_path)
        assert problems.errors or problems.warnings or sum(len(each.boxes) for each in dataset.images) == 3
        assert all((each.boxes[:, 2:] > each.boxes[:, :2]).all() for each in dataset.images)

    check()
