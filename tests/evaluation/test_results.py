import json

import pytest
import torch
from evaluation.cases import dataset, random_case, record

from softer_iou.cli import main
from softer_iou.data import load_dataset
from softer_iou.errors import UserError
from softer_iou.evaluation import evaluate, read_results, write_results
from softer_iou.postprocess import Detections

ENTRY = {"image_id": "000007", "category_id": 1, "bbox": [1, 2, 30, 40], "score": 0.5}
DATA = dataset([record("000003", []), record("000007", [(1, 2, 31, 42)], [1])], "ab")


def read(tmp_path, content, encoding="utf-8"):
    text = content if isinstance(content, str) else json.dumps(content)
    (tmp_path / "results.json").write_text(text, encoding=encoding)
    return read_results(tmp_path / "results.json", DATA)


def score(capsys, labels, entries, *flags):
    results = labels.with_name("results.txt")
    results.write_text(json.dumps(entries))
    status = main(["evaluate", str(results), "--data", str(labels), *flags])
    return status, capsys.readouterr()


def perfect(image_ids=(1, 2), category_ids=(1, 2)):
    return [
        {"image_id": image, "category_id": category, "bbox": [10, 10, 30, 20], "score": 0.9}
        for image, category in zip(image_ids, category_ids, strict=True)
    ]


def test_a_written_file_reads_back_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("softer_iou.evaluation.results._ROWS_AT_ONCE", 7)
    monkeypatch.setattr("softer_iou.evaluation.results_json._CHUNK_BYTES", 50)
    plain, data = random_case(0)
    noise = torch.rand(len(plain), 10, generator=torch.Generator().manual_seed(0))
    detections = plain.replace(
        boxes=plain.boxes.float() + noise[:, :4],
        box_std=noise[:, 4:8],
        pred_iou=noise[:, 8],
        scores=noise[:, 9],
    )
    write_results(tmp_path / "out.json", detections, data)
    first = json.loads((tmp_path / "out.json").read_text())[0]
    assert first.keys() == {*ENTRY, "file_name", "category_name", "class_score", "pred_iou", "box_std"}
    assert first["image_id"] == data.images[0].id
    back = read_results(tmp_path / "out.json", data).columns()
    for name, column in detections.columns().items():
        assert torch.equal(back[name].double(), column.double()), name


def test_no_detections_make_an_empty_list(tmp_path):
    write_results(tmp_path / "out.json", Detections([], [], []), DATA)
    assert len(read_results(tmp_path / "out.json", DATA)) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"image_id": 7},
        {"image_id": 7.0, "category_id": 1.0},
        {"category_id": "1", "bbox": ["1", "2", "30", "40"], "score": "0.5"},
        {"category_id": 18, "category_name": "b"},
        {"pred_iou": None, "segmentation": {"size": [1, 1], "counts": ""}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_spellings_of_an_entry(tmp_path, change, encoding):
    found = read(tmp_path, [ENTRY | change], encoding)
    assert (found.images.tolist(), found.classes.tolist(), found.boxes.tolist()) == (
        [1],
        [1],
        [[1, 2, 31, 42]],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{", "breaks off or is invalid at entry 1"),
        (json.dumps([ENTRY, ENTRY])[:-1], "breaks off"),
        (json.dumps([ENTRY]) * 2, "trailing garbage"),
        ([[7, 1, 2, 3, 4, 0.5, 1]], "entry 1 is not an object"),
        ({"boxes": [ENTRY]}, "neither a list nor `annotations`"),
        pytest.param("[" * 100_000, "nested more than 100 deep", id="deep"),
        ([ENTRY, {"score": 1}], "entry 2 has no 'image_id'"),
        ([{"bbox": [1, 2, 3, 4], "image_id": 7, "category_id": 1}], "entry 1 has no 'score'"),
        ([ENTRY | {"bbox": [1, 2, 3]}], r"entry 1 has the bbox \[1, 2, 3\]"),
        ([ENTRY | {"score": None}], "entry 1 has the score null"),
        ([ENTRY, ENTRY | {"score": float("nan")}], "invalid at entry 2 .*NaN"),
        ([ENTRY, ENTRY | {"pred_iou": 0.5}], "only 1 of its 2 entries have 'pred_iou'"),
        ([ENTRY | {"image_id": 8}], "not in the split 'val', such as '8'"),
        ([ENTRY | {"category_id": 5}], r"no class with the id '5'. Its classes are 0 \(a\), 1 \(b\)"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("bbox", "message"), [([0.1, 0.1, 0.5, 0.5], "are fractions"), ([300, 300, 390, 390], "plainly corners")]
)
def test_boxes_in_other_units_are_refused(tmp_path, bbox, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, [ENTRY | {"bbox": bbox}])


@pytest.mark.parametrize("ids", [(0, 1), ("b", "a"), (2**40, 5)])
def test_perfect_results_score_100_under_any_ids(capsys, coco_folder, ids):
    status, output = score(capsys, coco_folder(ids, ids), perfect(ids, ids), "--json")
    assert (status, json.loads(output.out)["AP"]) == (0, pytest.approx(100))


def test_edited_labels_are_read_afresh(capsys, coco_folder):
    for box, expected in [((10, 10, 30, 20), 100), ((60, 50, 30, 20), 0)]:
        _, output = score(capsys, coco_folder(box=box), perfect(), "--json")
        assert json.loads(output.out)["AP"] == pytest.approx(expected)


def test_the_table_keeps_class_names_as_text(capsys, coco_folder):
    _, output = score(capsys, coco_folder(), perfect()[1:])
    assert output.out.splitlines()[2].split()[:2] == ["[bold]dog", "100.0"]
    assert output.out.splitlines()[3].split()[:3] == ["all", "classes", "50.0"]


def test_a_gain_over_other_results_comes_with_its_interval(tmp_path, scenes, capsys):
    data = load_dataset(scenes)
    labels = Detections.cat(
        [
            Detections(r.boxes, [0.9] * len(r.boxes), r.classes, images=[n] * len(r.boxes))
            for n, r in enumerate(data.images)
        ]
    )
    write_results(tmp_path / "all.json", labels, data)
    write_results(tmp_path / "half.json", labels[::2], data)

    def against(name, *flags):
        paths = [tmp_path / "all.json", "--data", scenes, "--against", tmp_path / name]
        assert main(["evaluate", *map(str, paths), *flags]) == 0
        return capsys.readouterr().out

    gain = json.loads(against("half.json", "--json"))
    assert gain["baseline_AP"] == pytest.approx(evaluate(labels[::2], data)["AP"])
    assert 0 < gain["interval"][0] < gain["change"] == pytest.approx(100 - gain["baseline_AP"])
    assert "+0.00 to +0.00" in against("all.json")
