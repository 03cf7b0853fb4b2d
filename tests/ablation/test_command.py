import json
import subprocess
import sys

import pytest
import yaml
from ablation.fake import FakeDetector, labels_as_detections

from softer_iou.cli import main
from softer_iou.evaluation import write_results
from softer_iou.postprocess import STAGES, Detections
from softer_iou.postprocess.candidates_file import Candidates

PLUGIN = """
from softer_iou.postprocess import register_stage

@register_stage
def unshift(detections, by=0):
    return detections.replace(boxes=detections.boxes - by)
"""


@pytest.fixture
def ablate(scene_folder, splits, tmp_path):
    """A function that runs the command on detections of the test split, and returns report.json."""

    def run(detections, *flags):
        write_results(tmp_path / "boxes.json", detections, splits[1])
        paths = ["--detections", tmp_path / "boxes.json", "--data", scene_folder, "--output", tmp_path]
        assert main(["ablate", *map(str, paths), "--split", "test", *flags]) == 0
        return json.loads((tmp_path / "report.json").read_text())

    return run


def test_a_plugin_stage_can_win(ablate, splits, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    raw = FakeDetector(splits, fields=()).detections(splits[1])
    flags = ["--plugin", str(tmp_path / "mine.py"), "--pipeline", "unshift(3) | nms"]
    report = ablate(raw.replace(boxes=raw.boxes + 3), *flags)
    del STAGES["unshift"]
    keys = {"PIPELINE": "unshift(by=3) | nms | top(100)", "SCORE_THRESHOLD": report["score_threshold"]}
    assert yaml.safe_load((tmp_path / "best.yaml").read_text()) == {"MODEL": {"SOFTER_IOU": keys}}
    assert (
        report["tuning"]["ids"] == report["reporting"]["ids"] == list(range(1, 61)) and report["folds"] == 5
    )
    assert report["notes"] == []


def test_suppressed_boxes_and_no_gain_are_said_plainly(ablate, splits, capsys):
    ablate(labels_as_detections(splits[1]))
    output = capsys.readouterr().out
    assert "already suppressed" in output
    assert "Keep the detector as given. Nothing clearly beats it" in output
    assert "Not run, for lack of σ from the variance branch: Softer-NMS" in output


def test_a_detector_that_needs_no_nms_is_left_as_it_is(scene_folder, tmp_path):
    """Each object gets a twin that overlaps it by more than NMS allows."""
    labels = json.loads((scene_folder / "annotations" / "instances_test.json").read_text())
    twins = [each | {"bbox": [each["bbox"][0] + 3, *each["bbox"][1:]]} for each in labels["annotations"]]
    labels["annotations"] += twins
    data, boxes = tmp_path / "val.json", tmp_path / "boxes.json"
    data.write_text(json.dumps(labels))
    boxes.write_text(json.dumps([each | {"score": 0.9} for each in labels["annotations"]]))
    assert main(["ablate", *map(str, ["--detections", boxes, "--data", data, "--output", tmp_path])]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    ap = {row["name"]: row["metrics"]["AP"] for row in report["rows"]}
    assert report["rows"][0]["name"] == "As given" and ap["NMS"] < ap["Tuned"] == ap["As given"] == 100
    assert (
        yaml.safe_load((tmp_path / "best.yaml").read_text())["MODEL"]["SOFTER_IOU"]["PIPELINE"] == "as_given"
    )


def test_logits_leave_out_the_methods_that_multiply_scores(ablate, splits):
    raw = FakeDetector(splits, fields=()).detections(splits[1])
    report = ablate(raw.replace(scores=4 * raw.scores - 5, class_scores=4 * raw.scores - 5))
    rows = {row["name"]: row for row in report["rows"]}
    assert list(rows) == ["NMS", "DIoU-NMS", "As given", "Tuned"] and rows["Tuned"]["change"] >= 0
    assert "logits" in {each["name"]: each["lacks"] for each in report["unavailable"]}["Soft-NMS, Gaussian"]
    assert report["score_threshold"] < 0 < report["at_threshold"]["recall"]


def test_no_candidates_need_no_detectron2_and_score_zero(scene_folder, splits, tmp_path):
    ids = [str(image.id) for image in splits[0].images]
    Candidates(Detections([], [], []), ids).save(tmp_path / "none.npz")
    script = "import sys; sys.modules['detectron2'] = None; from softer_iou.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "ablate", "--detections", "none.npz", "--data", scene_folder]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "found nothing" in result.stdout
    report = json.loads((tmp_path / "runs/ablation/report.json").read_text())
    assert {row["metrics"]["AP"] for row in report["rows"]} == {0}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run", "--config", "a.yaml"], "Give one source"),
        (["--metric", "mAP"], "Choose from AP, AP50"),
        (["--budget-ms", "0"], "positive"),
        (["--pipeline", "nsm"], "no stage 'nsm'"),
        (["--pipeline", "rescore | nms"], "'rescore' needs the predicted IoU"),
        (["--tune-split", "dev"], "no split 'dev'"),
    ],
)
def test_mistakes_get_one_message(scene_folder, splits, tmp_path, capsys, flags, message):
    write_results(tmp_path / "boxes.json", labels_as_detections(splits[0]), splits[0])
    paths = ["--detections", tmp_path / "boxes.json", "--data", scene_folder, "--output", tmp_path / "out"]
    assert main(["ablate", *flags, *map(str, paths)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
