import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from running import results

from softer_iou import Detections, IoUNet, Predictor, UserError
from softer_iou.ablation.learning.remover import remover_pipeline
from softer_iou.cli import main
from softer_iou.data import load_dataset, read_image
from softer_iou.detectors.opening import open_run
from softer_iou.detectors.with_branch import judge
from softer_iou.inference.drawing import draw_detections
from softer_iou.postprocess.learned.remover import Remover


@pytest.fixture(scope="module")
def photos(scenes):
    return [image.path for image in load_dataset(scenes).images[:2]]


def predict(*arguments):
    return main(["predict", *map(str, arguments)])


def test_paths_arrays_and_batches_give_the_evaluations_detections(trained_run, photos):
    predictor = Predictor(trained_run, score_threshold=0)
    expected = [r["score"] for r in results(trained_run) if r["image_id"] == 1]
    array = read_image(photos[0])
    for found in (
        predictor(photos[0]),
        predictor(array),
        predictor([array, str(photos[1])])[0],
        predictor(array[None])[0],
    ):
        assert found.scores.tolist() == expected
    with pytest.raises(UserError, match="RGB uint8"):
        predictor(array / 255)


def test_boxes_and_std_are_in_the_images_own_pixels(trained_run, photos):
    detector = Predictor(trained_run).run.detectron2
    image = {"image": torch.from_numpy(read_image(photos[0])).permute(2, 0, 1)}
    small, large = (
        judge(
            detector.heads.iou_branch, detector.forward([image | {"width": 128 * x, "height": 128 * y}])[0]
        ).candidates
        for x, y in ((1, 1), (4, 2))
    )
    for field in ("boxes", "box_std", "next_boxes", "next_std"):
        torch.testing.assert_close(getattr(large, field), getattr(small, field) * torch.tensor([4, 2, 4, 2]))
    torch.testing.assert_close(large.pred_iou, small.pred_iou)


def test_refinement_raises_the_predicted_iou(trained_run, photos):
    before, after = (
        Predictor(trained_run, spec, 0)(photos[0])
        for spec in ("rescore(0) | nms | top(20)", "nms | top(20) | refine")
    )
    assert after.pred_iou.mean() > before.pred_iou.mean() and not torch.equal(after.boxes, before.boxes)


def test_the_tuned_pipeline_is_used_only_with_its_own_weights(trained_run, tmp_path, caplog):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "ablation").mkdir()
    (run / "ablation" / "best.yaml").write_text(open_run(run).best_yaml("nms | top(3)", 0.125))
    assert (str(Predictor(run).pipeline), Predictor(run).score_threshold) == ("nms | top(3)", 0.125)
    content = torch.load(run / "model_final.pth")
    content["model"]["roi_heads.box_head.fc1.bias"] += 1
    torch.save(content, run / "model_final.pth")
    for given in (run, run / "ablation" / "best.yaml"):
        caplog.clear()
        predictor, own = Predictor(given), Predictor(trained_run)
        assert (predictor.pipeline, predictor.score_threshold) == (own.pipeline, own.score_threshold)
        assert "other weights" in caplog.text


def test_another_detectors_boxes_get_what_iou_net_gives(trained_run, photos, tmp_path):
    entry = {"image_id": photos[0].stem, "category_name": "coin", "bbox": [20, 30, 40, 50], "score": 0.9}
    (tmp_path / "theirs.json").write_text(json.dumps([entry]))
    flags = [
        "--detections",
        tmp_path / "theirs.json",
        "--class-map",
        "coin=disc",
        "--output",
        tmp_path / "out",
    ]
    assert predict(trained_run, photos[0], *flags) == 0
    [found] = json.loads((tmp_path / "out" / "predictions.json").read_text())
    expected = IoUNet(trained_run)(photos[0], Detections([[20, 30, 60, 80]], [0.9], [0]))
    assert found["bbox"][:2] == pytest.approx(expected.boxes[0, :2].tolist()) and found["bbox"][0] != 20


def test_a_threshold_must_be_a_number(trained_run, photos, tmp_path, capsys):
    assert predict(trained_run, photos[0], "--threshold", "nan", "--output", tmp_path) == 2
    assert "must be a number" in capsys.readouterr().err


@pytest.mark.parametrize("remover", ["run/learned/yesnet/remover.pth", "elsewhere/remover.pth"])
def test_a_moved_run_keeps_its_tuned_remover(remover, trained_run, photos, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    Remover("yesnet").save(tmp_path / remover)
    (run / "ablation").mkdir()
    (run / "ablation" / "best.yaml").write_text(
        open_run(run).best_yaml(str(remover_pipeline(tmp_path / remover, 100)), 0)
    )
    before = Predictor(run)(photos[0])
    moved = Predictor(run.rename(tmp_path / "the lab's run"))
    assert str(moved.pipeline).startswith("yesnet")
    assert moved(photos[0]).scores.tolist() == before.scores.tolist() != []


def test_one_bad_file_loses_nothing_else(trained_run, photos, tmp_path, capsys):
    folder, output = tmp_path / "in put", tmp_path / "out"
    (folder / "猫").mkdir(parents=True)
    shutil.copy(photos[0], folder / "a.JPG")
    Image.open(photos[1]).save(folder / "猫" / "a.png")
    (folder / "b.jpg").write_bytes(b"not an image")
    (folder / "c.mp4").write_bytes(b"not a video")
    writer = cv2.VideoWriter(str(folder / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (128, 128))
    for photo in photos:
        writer.write(cv2.imread(str(photo)))
    writer.release()
    assert predict(trained_run, folder, "--output", output, "--threshold", 0.01) == 2
    errors = capsys.readouterr().err
    assert "b.jpg" in errors and "c.mp4" in errors
    assert {path.name for path in output.iterdir()} == {"a.jpg", "a-2.jpg", "v.mp4", "predictions.json"}
    entries = json.loads((output / "predictions.json").read_text())
    assert {entry["image_id"] for entry in entries} == {"a", "a-2", "v/0", "v/1"}
    assert {"bbox", "score", "category_name", "pred_iou", "box_std", "file_name"} <= entries[0].keys()
    assert cv2.VideoCapture(str(output / "v.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 2


def test_pictures_never_replace_files(trained_run, photos, capsys):
    assert predict(trained_run, photos[0], "--output", photos[0].parent) == 2
    assert "not empty" in capsys.readouterr().err


def test_each_edges_band_is_as_wide_as_its_interval():
    found = Detections([[40, 40, 160, 160]], [0.9], [0], box_std=[[10, 1, 1, 1]])
    row = np.asarray(draw_detections(np.zeros((200, 200, 3), np.uint8), found, ["x"]))[100].any(1)
    assert row[24:56].all() and not row[:22].any() and not row[58:157].any() and not row[163:].any()
