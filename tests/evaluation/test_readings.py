"""The classes and the boxes of results, as other tools write them."""

import json

import numpy as np
import pytest
from data.sample_sets import write
from evaluation.sets import HEIGHT, NAMES, WIDTH, bare, evaluated, save, without, write_coco

from softer_iou.evaluation import open_results, tie_results

PERFECT = pytest.approx(100)


@pytest.fixture
def entries(tmp_path):
    return write_coco(tmp_path / "set", "abcd")


@pytest.fixture
def score(capsys, tmp_path):
    def run(results, *flags):
        path = save(tmp_path / "results.json", results) if isinstance(results, list | dict) else results
        return evaluated(capsys, path, tmp_path / "set", *flags)

    return run


def renumbered(entries, numbers):
    return bare([entry | {"category_id": numbers[entry["category_name"]]} for entry in entries])


@pytest.mark.parametrize(
    ("ids", "numbers", "said"),
    [
        ((0, 1, 2), (1, 2, 3), "counted from 1"),
        ((1, 2, 3), (0, 1, 2), "counted from 0"),
        ((1, 18, 63), (0, 1, 2), "counted from 0"),
        ((0, 1, 2), (1, 18, 63), "COCO's ids"),
        ((1, 18, 63), (0, 16, 57), "80 classes counted from 0"),
    ],
)
def test_classes_are_counted_as_the_boxes_show(tmp_path, score, ids, numbers, said):
    names = ("person", "dog", "sofa")
    metrics = score(
        renumbered(write_coco(tmp_path / "set", "ab", names, ids), dict(zip(names, numbers, strict=True)))
    )
    assert metrics["AP"] == PERFECT
    assert said in metrics["said"]
    stored = tie_results(open_results(tmp_path / "results.json"), tmp_path / "set").class_map
    assert [stored[str(number)] for number in numbers] == list(names)


def test_a_shift_is_seen_even_where_every_id_is_one_of_the_datasets(entries, score):
    metrics = score(renumbered([e for e in entries if e["category_name"] != "ant"], {"bee": 1, "cat": 2}))
    assert [row["AP"] for row in metrics["per_class"].values()] == [0, PERFECT, PERFECT]


def test_classes_in_another_order_need_a_map(entries, score):
    shuffled = renumbered(entries, {"ant": 3, "bee": 1, "cat": 2})
    refusal = score(shuffled)
    assert "AP" not in refusal
    assert "1=bee,2=cat,3=ant" in refusal["said"]
    assert score(shuffled, "--class-map", "1=bee,2=cat,3=ant")["AP"] == PERFECT


@pytest.mark.parametrize("seed", range(5))
def test_an_untrained_detector_is_still_scored(tmp_path, score, seed):
    rng, entries = np.random.default_rng(seed), bare(write_coco(tmp_path / "set", "abcdefghij"))
    guesses = [
        entry | {"category_id": int(rng.integers(1, 3)), "bbox": rng.uniform(10, 70, 4).tolist()}
        for entry in entries * 5
    ]
    metrics = score(guesses)
    assert (metrics["AP"] < 5, metrics["said"]) == (True, "")


@pytest.mark.parametrize("form", [bare, list])
def test_a_class_without_labels_is_left_out_and_said(entries, score, form):
    extra = entries[0] | {"category_id": 4, "category_name": "dog", "bbox": [190, 140, 5, 5], "score": 1}
    metrics = score(form([*entries, extra]))
    assert metrics["AP"] == PERFECT
    assert "left out" in metrics["said"]


def test_other_spellings_take_a_map(entries, score):
    renamed = [e | {"category_name": e["category_name"].replace("cat", "cats")} for e in entries]
    assert "cats=cat" in score(renamed)["said"]
    assert score(renamed, "--class-map", "cats=cat,never seen=ant")["AP"] == PERFECT


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "plainly corners"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "plainly centres"),
        (lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT], "fractions"),
        (lambda *box: [3.2 * value for value in box], "a resized one"),
    ],
)
def test_boxes_in_another_form_are_refused_by_name(entries, score, convert, message):
    refusal = score([entry | {"bbox": convert(*entry["bbox"])} for entry in entries])
    assert "AP" not in refusal
    assert message in refusal["said"]


def test_a_candidates_file_of_sizes_is_refused(tmp_path, entries, score):
    boxes, images = [e["bbox"] for e in entries], [e["image_id"] - 1 for e in entries]
    arrays = {"scores": [0.9] * 12, "classes": [0] * 12, "image_ids": [1, 2, 3, 4], "class_names": ["ant"]}
    np.savez(tmp_path / "boxes.npz", version=1, boxes=boxes, images=images, **arrays)
    assert "plainly [x, y, width, height]" in score(tmp_path / "boxes.npz")["said"]


def test_scored_annotations_bring_their_own_images_and_classes(tmp_path, entries, score):
    document = json.loads((tmp_path / "set/_annotations.coco.json").read_text())
    for row in (*document["images"], *document["categories"]):
        row["id"] = 5 - row["id"]
    turned = [e | {key: 5 - e[key] for key in ("image_id", "category_id")} for e in bare(entries)]
    assert score(document | {"annotations": turned})["AP"] == PERFECT
    assert "has no 'score'" in score(document | {"annotations": without(turned, "score")})["said"]


@pytest.mark.parametrize(
    ("ending", "message"), [(" 0.9", ""), (" 0.9 17", ""), ("", "no confidence"), (" 17", "save_conf=True")]
)
def test_a_save_txt_folder(tmp_path, entries, score, ending, message):
    for stem in "abcd":
        rows = [
            f"{e['category_id'] - 1} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}"
            + ending
            for e in entries
            for x, y, w, h in [e["bbox"]]
            if e["file_name"] == f"{stem}.png"
        ]
        write(tmp_path / "predict" / "labels" / f"{stem}.txt", "\ufeff" + "\r\n".join(rows))
    for folder in ("predict", "predict/labels"):
        metrics = score(tmp_path / folder)
        assert metrics.get("AP") == (None if message else PERFECT)
        assert message in metrics["said"]


def test_the_devkits_files_count_pixels_from_one(tmp_path, entries, score):
    for name in NAMES:
        rows = [
            f"{e['file_name'][0]} 0.9 {x + 1} {y + 1} {x + w} {y + h}\n"
            for e in entries
            for x, y, w, h in [e["bbox"]]
            if e["category_name"] == name
        ]
        last = write(tmp_path / "Main" / f"comp4_det_test_{name}.txt", "".join(rows))
    assert score(tmp_path / "Main")["AP"] == PERFECT
    assert [row["AP"] for row in score(last)["per_class"].values()] == [0, 0, PERFECT]
    x, y, w, h = next(e["bbox"] for e in entries if e["category_name"] == "cat")
    assert open_results(last).candidates.detections.boxes[0].tolist() == [x, y, x + w, y + h]


def test_what_is_no_results_is_named(tmp_path, entries, score):
    assert "no results file" in score(tmp_path / "absent.json")["said"]
    assert "holds no results" in score(tmp_path / "set")["said"]
