import json
import subprocess
import sys

import pytest
from data.sample_sets import (
    LABELS,
    coco_document,
    labels_of,
    voc_text,
    write,
    write_image,
    write_set,
    yolo_text,
)

from softer_iou.cli import guarded, main
from softer_iou.data import checks, load_dataset, load_training_splits
from softer_iou.errors import UserError

ALIAS_BOMB = (
    "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)) + "names: *a40"
)


def coco_with(part, **changes):
    document = coco_document()
    document[part][0].update(changes)
    return json.dumps(document)


@pytest.mark.parametrize(
    ("format_", "file", "text", "cause"),
    [
        ("coco", "annotations.json", json.dumps(coco_document())[:-20], "not valid JSON"),
        ("coco", "annotations.json", coco_with("annotations", image_id=9), "no image has the id 9"),
        ("coco", "annotations.json", coco_with("annotations", category_id=0), "no category has the id 0"),
        ("coco", "annotations.json", coco_with("annotations", bbox=[1, 2, 3]), "`bbox` must be"),
        ("coco", "annotations.json", coco_with("annotations", bbox=[1, 2, "nan", 4]), "not a finite number"),
        ("coco", "annotations.json", coco_with("annotations", bbox=[9, 9, -3, 4]), "negative width"),
        ("coco", "annotations.json", coco_with("annotations", bbox=[90, 9, 3, 4]), "outside its image"),
        (
            "coco",
            "annotations.json",
            coco_with("annotations", bbox=[1, 1, 1e6, 1e6]),
            "outside its image",
        ),
        ("coco", "annotations.json", coco_with("annotations", area=1e300), "too large"),
        ("coco", "annotations.json", coco_with("images", id="2"), "share an id"),
        ("coco", "annotations.json", coco_with("images", file_name="b.jpg"), "two sets of labels"),
        ("coco", "annotations.json", coco_with("images", file_name="z.jpg"), "image is missing"),
        ("coco", "annotations.json", coco_with("images", width=160, height=80), "160x80 is stated"),
        ("coco", "annotations.json", coco_with("categories", id=2), "same id"),
        ("coco", "annotations.json", coco_with("categories", name="big bee"), "share a name"),
        ("coco", "annotations.json", coco_with("annotations", bbox=[0.1, 0.1, 0.2, 0.4]), "in fractions"),
        ("coco", "annotations.json", coco_with("images", neg_category_ids=[2]), "LVIS"),
        ("voc", "Annotations/a.xml", voc_text("a", [("ant", (-0.9, -0.9, 0.3, 0.5))]), "in fractions"),
        ("voc", "Annotations/a.xml", voc_text("a", LABELS["a"], (160, 80)), "if the image was resized"),
        ("voc", "Annotations/a.xml", voc_text("a", [("ant", (4, 2, 12, 10))], (40, 20)), "was resized"),
        ("voc", "Annotations/a.xml", voc_text("a", [("ant", (60, 2, 99, 10))], (160, 40)), "was resized"),
        ("coco", "images/a.jpg", "<html>", "damaged"),
        ("voc", "Annotations/a.xml", "<annotation><object>", "not well-formed"),
        ("voc", "Annotations/a.xml", voc_text("a", [("", (1, 1, 5, 5))]), "object 1: no class name"),
        ("voc", "Annotations/a.xml", voc_text("a", [("ant", (1, 1, "5,5", 5))]), "'5,5' is not"),
        ("voc", "Annotations/a.xml", voc_text("a", [("ant", (9, 1, 5, 5))]), "negative width"),
        ("voc", "Annotations/z.xml", voc_text("a", []), "image is missing"),
        ("yolo", "labels/a.txt", "\n2 0.5 0.5 0.1 0.1", "line 2: class 2 is not one of 0 to 1"),
        ("yolo", "labels/a.txt", "-1 0.5 0.5 0.1 0.1", "class -1"),
        ("yolo", "labels/a.txt", "0 0.5 0.5 0.1", "4 values"),
        ("yolo", "labels/a.txt", "0 40 20 10 10", "divide pixels"),
        ("yolo", "labels/a.txt", "0 0.5 0.5 0.1 0.1".encode("utf-16"), "save it as UTF-8"),
        ("yolo", "classes.txt", "ant\nant", "both named 'ant'"),
        ("yolo", "classes.txt", "", "no class names"),
        ("yolo", "other.names", "bee\nant", "class lists that differ"),
        ("yolo", "data.yaml", "nc: 3\nnames: [ant, bee]", "`nc` is 3"),
        ("yolo", "data.yaml", "names: {1: ant, 2: bee}", "must be 0 to 1"),
        ("yolo", "data.yaml", "names: [ant, bee]\ntrain: gone", "split whose images are missing"),
        ("yolo", "data.yaml", "", "it is empty"),
        ("yolo", "data.yaml", ALIAS_BOMB, "YAML aliases"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fatal_problem_names_file_and_cause(tmp_path, format_, file, text, cause):
    write(write_set(format_, tmp_path) / file, text)
    for load in (load_dataset, load_training_splits):
        with pytest.raises(UserError) as error:
            load(tmp_path)
        assert cause in str(error.value)
        assert str(tmp_path / file) in str(error.value)


def test_two_images_cannot_share_a_label_file(tmp_path):
    write_image(write_set("yolo", tmp_path / "suffixes") / "images" / "a.png")
    for folder in ("cam1", "cam2"):
        write_image(tmp_path / "folders" / folder / "a.jpg")
    write(tmp_path / "folders" / "labels" / "a.txt", yolo_text(LABELS["a"]))
    for root in tmp_path.iterdir():
        with pytest.raises(UserError, match="share an id"):
            load_dataset(root)


@pytest.mark.parametrize(
    ("boxes", "areas_agree"),
    [([(50, 20, 70, 30), (40, 25, 60, 38), (1, 1, 9, 9)], False), ([(8, 4, 24, 12)], True)],
)
def test_coco_boxes_that_are_corners_are_refused(tmp_path, boxes, areas_agree):
    write_set("coco", tmp_path, labels := {"a": [("ant", box) for box in boxes]})
    assert labels_of(load_dataset(tmp_path)) == labels
    document = coco_document(labels)
    for annotation, box in zip(document["annotations"], boxes, strict=True):
        annotation.update(bbox=box, area=annotation["area"] if areas_agree else None)
    write(tmp_path / "annotations.json", json.dumps(document))
    with pytest.raises(UserError, match="boxes that are corners"):
        load_dataset(tmp_path)


def test_yolo_boxes_that_were_divided_twice_are_refused(tmp_path):
    write_set("yolo", tmp_path, {"a": [("ant", (0.1, 0.1, 0.3, 0.5))]})
    with pytest.raises(UserError, match="mostly smaller than a pixel"):
        load_dataset(tmp_path)


def test_a_voc_set_that_is_mostly_unlabelled_is_refused(tmp_path):
    for index in range(11):
        write_image(write_set("voc", tmp_path) / "images" / f"later{index}.jpg")
    with pytest.raises(UserError, match="mostly lack an XML file"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("format_", "point"), [("coco", (5, 5, 5, 5)), ("voc", (4, 4, 5, 5)), ("yolo", (5, 5, 5, 9))]
)
def test_zero_size_boxes_are_dropped_in_one_message(tmp_path, caplog, format_, point):
    write_set(format_, tmp_path, {stem: [("ant", point), *objects] for stem, objects in LABELS.items()})
    assert labels_of(load_dataset(tmp_path)) == LABELS
    assert len(caplog.records) == 1
    assert "(3): zero-size box" in caplog.text


@pytest.mark.parametrize("format_", ["voc", "yolo"])
def test_an_image_without_a_label_file_is_background(tmp_path, caplog, format_):
    write_image(write_set(format_, tmp_path) / "images" / "d.jpg")
    dataset = load_dataset(tmp_path)
    assert labels_of(dataset) == {**LABELS, "d": []}
    assert dataset.images[-1].boxes.shape == (0, 4)
    assert "d.jpg" in caplog.text


def test_harmless_problems_are_named_and_change_nothing(tmp_path, caplog):
    labels = {"a": [("ant", (-10, 4, 24, 20)), ("Ant", (5, 5, 5.5, 5.5))]}
    write_set("yolo", tmp_path, {"a": []})
    write(tmp_path / "classes.txt", "ant\nAnt")
    write(tmp_path / "labels" / "a.txt", yolo_text(labels["a"], ("ant", "Ant")))
    write(tmp_path / "labels" / "orphan.txt", "0 0.5 0.5 0.1 0.1")
    assert labels_of(load_dataset(tmp_path)) == labels
    for cause in ("past the edge", "orphan.txt", "smaller than a pixel", "'Ant' and 'ant'"):
        assert cause in caplog.text


def test_the_limit_on_objects(tmp_path):
    write_set("yolo", tmp_path)
    rows = [f"0 0.5 0.5 0.1 0.1{index:05}\n" for index in range(checks.MAX_OBJECTS + 1)]
    write(tmp_path / "labels" / "a.txt", "".join(rows[1:]))
    assert len(load_dataset(tmp_path).images[0].boxes) == checks.MAX_OBJECTS
    write(tmp_path / "labels" / "a.txt", "".join(rows))
    with pytest.raises(UserError, match="more than 10,000 objects"):
        load_dataset(tmp_path)


def test_check_data_counts_an_image_once(tmp_path, capsys):
    write_set("voc", tmp_path)
    for split, stems in {"train": "a\nc", "val": "b", "trainval": "a\nb\nc"}.items():
        write(tmp_path / "ImageSets" / "Main" / f"{split}.txt", stems)
    assert main(["check-data", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["boxes"], report["problems"]) == (3, 3, [])
    assert (report["classes"], report["splits"]["train"]) == (["ant", "big bee"], {"images": 2, "boxes": 2})


def test_check_data_lists_every_problem_at_once(tmp_path, capsys):
    write_set("voc", tmp_path)
    write(tmp_path / "Annotations" / "a.xml", "<annotation")
    write(tmp_path / "images" / "b.jpg", "")
    (tmp_path / "images" / "c.jpg").unlink()
    write_image(tmp_path / "images" / "\x1b[2J.jpg")
    assert main(["check-data", str(tmp_path), "--json"]) == 2
    found = {each["file"]: each["fatal"] for each in json.loads(capsys.readouterr().out)["problems"]}
    fatal = {str(tmp_path / name) for name in ("Annotations/a.xml", "images/b.jpg", "Annotations/c.xml")}
    assert found == {**dict.fromkeys(fatal, True), str(tmp_path / "images" / "\x1b[2J.jpg"): False}
    assert main(["check-data", str(tmp_path)]) == 2
    text = capsys.readouterr().out
    assert all(file in text for file in fatal)
    assert "\x1b" not in text


def test_check_data_imports_no_torch(tmp_path):
    code = (
        "import sys; from softer_iou.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "check-data", str(write_set("yolo", tmp_path))]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_no_message_passes_on_a_terminal_escape(tmp_path, capsys):
    root = write_set("yolo", tmp_path / "\x1b[2J")
    write_image(root / "images" / "d.jpg")

    def warn_then_fail(_):
        load_dataset(root)
        load_dataset(root, "test")

    assert guarded("evaluate", warn_then_fail, None) == 2
    with pytest.raises(SystemExit):
        main(["check-data", "x", str(root)])
    text = capsys.readouterr().err
    assert "\x1b" not in text
    assert text.count("\\x1b[2J") == 4
