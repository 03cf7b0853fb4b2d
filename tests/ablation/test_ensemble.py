import json

import numpy as np
import pytest
import torch

from softer_iou import Detections, Predictor, UserError
from softer_iou.cli import main
from softer_iou.data import generate_scenes, load_dataset
from softer_iou.evaluation import evaluate, read_results
from softer_iou.evaluation.results import result_entries


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    generate_scenes(folder := tmp_path_factory.mktemp("scenes"), {"val": 80, "test": 40}, size=64)
    return folder


def write_detector(path, data, noise, scale=1.0):
    """One box an object, with edges that are off by `noise` of the side."""
    rng, entries = np.random.default_rng(sum(path.name.encode())), []
    for dataset in (load_dataset(data, split) for split in ("val", "test") if noise):
        for image in dataset.images:
            boxes = image.boxes + rng.normal(0, noise, image.boxes.shape) * np.tile(
                image.boxes[:, 2:] - image.boxes[:, :2], 2
            )
            found = Detections(boxes, scale * rng.uniform(0.3, 1, len(boxes)), image.classes)
            own = result_entries(found, [image.id], dataset.category_ids, dataset.class_names)
            entries += [entry | {"file_name": str(image.path)} for entry in own]
    path.write_text(json.dumps(entries))
    return str(path)


def fit(files, data, run):
    assert main(["fit", "--detections", *files, "--data", str(data), "--output", str(run)]) == 0
    return json.loads((run / "ablation" / "report.json").read_text())["rows"]


def test_two_detectors_beat_either_and_predict_gives_that_result(data, tmp_path, capsys):
    files = [
        write_detector(tmp_path / "a.json", data, 0.05),
        write_detector(tmp_path / "b.json", data, 0.05, 0.3),
    ]
    rows = fit(files, data, run := tmp_path / "run")
    assert rows[0]["name"].startswith("Only") and rows[-1]["interval"][0] > 4
    predict = [
        "predict",
        str(run),
        str(data / "test"),
        "--no-pictures",
        "--threshold",
        "0",
        "--output",
        str(tmp_path / "out"),
    ]
    for wrong, message in [(files[::-1], "in the order of the fit"), (files[:1], "a.json, b.json")]:
        assert main([*predict, "--detections", *wrong]) == 2 and message in capsys.readouterr().err
    assert main([*predict, "--detections", *files]) == 0
    test = load_dataset(data, "test")
    predicted = read_results(tmp_path / "out" / "predictions.json", test)
    assert evaluate(predicted, test)["AP"] == pytest.approx(rows[-1]["metrics"]["AP"], abs=0.05)

    entries = [
        [
            e
            for e in json.loads((tmp_path / f"{name}.json").read_text())
            if e["file_name"] == str(test.images[0].path)
        ]
        for name in "ab"
    ]
    for index, own in enumerate(entries):
        (tmp_path / f"{index}.json").write_text(json.dumps(own))
    parts = [read_results(tmp_path / f"{index}.json", test) for index in (0, 1)]
    improved = Predictor(run, score_threshold=0).improve(parts, 64, 64)
    torch.testing.assert_close(
        improved.boxes.float(), predicted[predicted.images == 0].boxes.float(), atol=1e-3, rtol=0
    )
    with pytest.raises(UserError, match="was given 1"):
        Predictor(run).improve(parts[0], 64, 64)


def test_an_empty_or_much_weaker_detector_does_no_harm(data, tmp_path):
    noises = {"empty": 0, "good": 0.02, "weak": 0.2}
    rows = fit(
        [write_detector(tmp_path / f"{name}.json", data, noise) for name, noise in noises.items()],
        data,
        tmp_path / "run",
    )
    assert "good.json" in rows[0]["name"] and rows[-1]["change"] > -0.5
