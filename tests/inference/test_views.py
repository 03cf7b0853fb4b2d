"""Tiles and flips, on a detector that is perfect within what it sees, and through the commands."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from running import evaluate, metrics

from softer_iou import Detections, Pipeline, Predictor, UserError
from softer_iou.cli import main
from softer_iou.data import load_dataset, read_image
from softer_iou.detectors import InputImage, Output
from softer_iou.detectors.views import Views


class Blobs:
    """Boxes each white patch. Its second regression lies a pixel to the left."""

    class_names, fields, fingerprint = ("patch",), frozenset({"box_std", "next_boxes"}), ""

    def __call__(self, images):
        return [Output(self.find(image.rgb)) for image in images]

    def find(self, rgb):
        stats = cv2.connectedComponentsWithStats((rgb[..., 0] > 127).astype(np.uint8))[2][1:]
        boxes, count = (
            torch.tensor(np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])).float(),
            len(stats),
        )
        more = {"box_std": [[1, 2, 3, 4]] * count, "next_boxes": boxes - torch.tensor([1, 0, 1, 0])}
        return Detections(boxes, [0.9] * count, [0] * count, **more)


@pytest.mark.parametrize("flip", [False, True])
def test_every_object_of_a_large_image_is_found_once(flip):
    rgb, objects = np.zeros((900, 1300, 3), np.uint8), [[800, 100, 1200, 700]]  # larger than a tile
    objects += [
        [x, y, x + 20 + x // 17, y + 20 + y // 23] for x in range(3, 700, 67) for y in range(0, 800, 71)
    ]
    for x1, y1, x2, y2 in objects:
        rgb[y1:y2, x1:x2] = 255
    [output] = Views(160, flip).around(Blobs())([InputImage(rgb)])
    final = Pipeline("nms | top(20)")(output.candidates)
    found = sorted(final.boxes[final.scores > 0.5].tolist(), key=lambda box: np.round(box).tolist())
    np.testing.assert_allclose(found, sorted(objects), atol=1)


def test_the_mirror_images_fields_are_mirrored_back():
    rgb = np.zeros((50, 100, 3), np.uint8)
    rgb[10:30, 20:50] = 255
    found = Views(flip=True).around(Blobs())([InputImage(rgb)])[0].candidates
    assert found.boxes.tolist() == [[20, 10, 50, 30]] * 2 and found.next_boxes[:, 0].tolist() == [19, 21]
    assert found.box_std.tolist() == [[1, 2, 3, 4], [3, 2, 1, 4]]


def test_a_shrunken_image_is_pointed_to_tiles_which_find_its_objects(trained_run, scenes, caplog):
    photos = [read_image(image.path) for image in load_dataset(scenes).images]
    mosaic = np.vstack([np.hstack(photos[row : row + 3]) for row in (0, 3, 6)])
    plain = Predictor(trained_run, score_threshold=0.05)
    one_by_one = sum(map(len, plain(photos)))
    assert "--tile" not in caplog.text
    plain(mosaic)
    assert "--tile 128" in caplog.text
    assert len(Predictor(trained_run, score_threshold=0.05, tile=128)(mosaic)) > 0.7 * one_by_one > 0
    with pytest.raises(UserError, match="without tiles or flips"):
        Predictor(trained_run, "nms | refine", flip=True)
    with pytest.raises(UserError, match="32 pixels or more"):
        Predictor(trained_run, tile=3)


def test_an_ablation_with_views_is_what_predict_and_evaluation_then_use(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    assert main(["ablate", str(run), "--tile", "100", "--flip"]) == 0
    assert (Predictor(run).run.views, Predictor(run, tile=0).run.views) == (Views(100, True), Views(0, True))
    assert evaluate(run / "ablation" / "best.yaml", tmp_path / "scored") == 0
    tuned = json.loads((run / "ablation" / "report.json").read_text())["rows"][-1]
    assert metrics(tmp_path / "scored")["AP"] == pytest.approx(tuned["metrics"]["AP"], abs=0.01)
