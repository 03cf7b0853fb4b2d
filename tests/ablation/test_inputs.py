from dataclasses import replace

import numpy as np
import pytest
import torch
from ablation.fake import FakeSource

from softer_iou.ablation.inputs import Inputs
from softer_iou.ablation.network_pass import collect
from softer_iou.ablation.splits import divide, splits_for_detector, splits_for_file
from softer_iou.data import generate_scenes, load_training_splits
from softer_iou.errors import UserError
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates

ARRAYS = {
    "version": 1,
    "boxes": [[0, 0, 10, 10]],
    "scores": [0.5],
    "classes": [1],
    "images": [0],
    "image_ids": [7],
    "class_names": ["a", "b"],
}


def about(ids, splits=()):
    return Candidates(Detections([], [], []), [str(i) for i in ids], image_splits=list(splits))


def test_candidates_are_reused_only_for_the_same_detector_and_images(small_splits, tmp_path):
    dataset, path = small_splits[0], tmp_path / "candidates.npz"
    picture = tmp_path / "picture.jpg"
    picture.write_bytes(dataset.images[0].path.read_bytes())
    dataset.images[0] = replace(dataset.images[0], path=picture)

    def images_run(dataset=dataset, **source):
        source = FakeSource(dataset.class_names, **source)
        collect(source, [dataset], path)
        return source.images_seen

    relabelled = replace(dataset, images=[replace(image, boxes=image.boxes + 1) for image in dataset.images])
    assert (images_run(), images_run(), images_run(relabelled)) == (12, 0, 0)
    picture.write_bytes(dataset.images[1].path.read_bytes())
    assert (images_run(), images_run()) == (12, 0)
    path.write_bytes(path.read_bytes()[:-100])
    assert (images_run(), images_run(fingerprint="retrained")) == (12, 12)


def test_the_saved_file_is_a_source_of_the_same_candidates(splits, scene_folder, tmp_path):
    live = Inputs.from_source(FakeSource(splits[0].class_names), splits, tmp_path)
    stored = Inputs.from_file(tmp_path / "candidates.npz", scene_folder)
    assert (stored.tuning.dataset.split, stored.reporting.dataset.split) == ("val", "test")
    assert stored.network_ms == pytest.approx(100)
    expected = live.source.detections(splits[1]).columns()
    assert stored.reporting.candidates.columns().keys() == expected.keys()
    assert all(torch.equal(getattr(stored.reporting.candidates, name), expected[name]) for name in expected)


def test_a_file_written_with_plain_numpy_loads(tmp_path):
    np.savez_compressed(tmp_path / "mine.npz", **ARRAYS)
    loaded = Candidates.load(tmp_path / "mine.npz")
    assert (loaded.image_ids, loaded.detections.boxes.tolist()) == (["7"], [[0, 0, 10, 10]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"scores": None}, "lacks scores"),
        ({"box_std": [1.0]}, r"box_std has shape \(1,\), not \(1, 4\)"),
        ({"images": [7]}, "images must be positions in image_ids"),
        ({"class_names": None}, "classes must be positions in category_ids"),
        ({"image_ids": np.array([{}])}, "Object arrays cannot be loaded"),
    ],
)
def test_a_bad_candidates_file_is_explained(tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **{k: v for k, v in (ARRAYS | change).items() if v is not None})
    with pytest.raises(UserError, match=message):
        Candidates.load(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("tune", "report", "expected"),
    [
        (None, None, ["val", "test"]),
        (None, "val", ["val"]),
        (None, "valid", ["val"]),
        (None, "train", ["val", "train"]),
        ("train", None, ["train", "test"]),
        ("test", None, ["test", "val"]),
        ("test", "test", ["test"]),
    ],
)
def test_splits_for_a_detector(scene_folder, tune, report, expected):
    assert [d.split for d in splits_for_detector(scene_folder, tune, report, trained_here=True)] == expected


def test_a_run_is_not_judged_on_its_training_images(tmp_path):
    generate_scenes(tmp_path, {"train": 20}, size=32)
    [held_out] = splits_for_detector(tmp_path, None, None, trained_here=True)
    trained_on = load_training_splits(tmp_path)[0]
    assert not {image.id for image in held_out.images} & {image.id for image in trained_on.images}
    assert len(splits_for_detector(tmp_path, None, None, trained_here=False)[0].images) == 20


@pytest.mark.parametrize(
    ("candidates", "report", "expected"),
    [
        (about(range(1, 101)), None, ["val"]),
        (about(range(1, 61)), None, ["test"]),
        (about(range(1, 61)), "val", ["val"]),
        (about(range(1, 5), ["train"] * 4), None, ["train"]),
        (about([1, 1], ["val", "test"]), None, ["val", "test"]),
    ],
)
def test_splits_for_a_file(scene_folder, candidates, report, expected):
    assert [d.split for d in splits_for_file(scene_folder, None, report, candidates)] == expected


@pytest.mark.parametrize(
    ("ids", "message"),
    [(range(1, 20), "could be for either"), (["x"], "their ids look like 'x'"), ([], "none")],
)
def test_ids_that_name_no_one_split_are_refused(scene_folder, ids, message):
    with pytest.raises(UserError, match=message):
        splits_for_file(scene_folder, None, None, about(ids))


def test_no_image_is_both_tuned_and_reported_on(splits):
    val = splits[0]
    tune, report = divide([val])
    assert sorted(image.id for image in tune.images + report.images) == list(range(1, 101))
    assert (len(tune.images), divide([val])[0].images) == (50, tune.images)
    assert divide([val, val.subset(range(10))])[0].images == val.images[10:]
    with pytest.raises(UserError, match="No labelled object to tune on"):
        divide([val.subset([0])])
