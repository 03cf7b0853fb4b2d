"""Heads on a frozen model: what they learn, what is stored, the disk budget and resuming."""

import shutil
from dataclasses import replace

import pytest
import torch
from toy_detector import loose_detector

from softer_iou.data import load_dataset
from softer_iou.detectors import detect
from softer_iou.detectors.frozen import HeadSettings, load_heads, read_heads, train_heads, training
from softer_iou.detectors.frozen import cache as cache_module
from softer_iou.detectors.renamed import Renamed
from softer_iou.errors import UserError
from softer_iou.nn.neck import Neck
from softer_iou.ops.geometry import paired_iou
from softer_iou.training.settings import Schedule

QUICK = HeadSettings(
    schedule=Schedule(steps=7, checkpoint_period=2), images_per_step=3, neck_channels=8, branch={"fc_dim": 16}
)


@pytest.fixture(scope="module")
def train_set(scenes):
    return load_dataset(scenes, "train")


@pytest.fixture(scope="module")
def few(train_set):
    return train_set.subset(range(8))


@pytest.fixture(scope="module")
def quick_run(few, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick")
    train_heads(loose_detector(few), few, folder, QUICK)
    return folder


def interrupt(monkeypatch, owner, name, call):
    """Make that call of the function, counted from 1, raise KeyboardInterrupt. Returns the calls made."""
    original, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def assert_same_heads(folder, other):
    first, second = (read_heads(each).heads.state_dict() for each in (folder, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_heads_tighten_loose_boxes_on_new_images(scenes, train_set, tmp_path):
    new = load_dataset(scenes, "test")
    detector = loose_detector(train_set, new)
    schedule = Schedule(steps=150, learning_rate=4e-3, warmup_steps=10)
    settings = HeadSettings(schedule=schedule, images_per_step=2, neck_channels=32, branch={"fc_dim": 64})
    train_heads(detector, train_set, tmp_path, settings)
    found = [output.candidates for output in detect(load_heads(tmp_path, detector), new.images)]
    truth = torch.cat([torch.tensor(record.boxes).float() for record in new.images])
    before = paired_iou(torch.cat([each.boxes for each in found]), truth).mean()
    after = paired_iou(torch.cat([each.next_boxes for each in found]), truth).mean()
    assert after > before + 0.03


def test_the_model_runs_once_an_image_and_only_our_files_stay(few, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "SAMPLE_IMAGES", 2)
    detector = loose_detector(few)
    candidates = train_heads(detector, few, tmp_path, QUICK)
    assert len(detector.calls) == 2 + 8
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"heads.pth", "heads_metrics.json", "train_candidates.npz"}
    assert candidates.image_ids == [str(record.id) for record in few.images]
    for stored, output in zip(candidates.detections.by_image(8), detect(detector, few.images), strict=True):
        assert torch.equal(stored.boxes, output.candidates.boxes)
    assert {key.split(".")[0] for key in read_heads(tmp_path).heads.state_dict()} == {"neck", "branch"}


def test_a_finished_fit_is_not_repeated(few, quick_run):
    detector = loose_detector(few)
    assert len(train_heads(detector, few, quick_run, QUICK).image_ids) == 8
    assert detector.calls == []
    with pytest.raises(UserError, match="in its schedule"):
        train_heads(detector, few, quick_run, replace(QUICK, schedule=Schedule(steps=9)))


def test_interrupted_caching_resumes_to_the_same_heads(few, quick_run, tmp_path, monkeypatch):
    interrupt(monkeypatch, Neck, "reduce", call=6)
    with pytest.raises(KeyboardInterrupt):
        train_heads(loose_detector(few), few, tmp_path, QUICK)
    train_heads(detector := loose_detector(few), few, tmp_path, QUICK)
    assert len(detector.calls) == 3
    assert_same_heads(tmp_path, quick_run)


def test_interrupted_training_resumes_to_the_same_heads(few, quick_run, tmp_path, monkeypatch):
    steps = interrupt(monkeypatch, training, "_losses", call=5)
    with pytest.raises(KeyboardInterrupt):
        train_heads(loose_detector(few), few, tmp_path, QUICK)
    train_heads(detector := loose_detector(few), few, tmp_path, QUICK)
    assert (len(steps), detector.calls) == (5 + 3, [])
    assert_same_heads(tmp_path, quick_run)


def test_resuming_with_another_model_data_or_settings_is_refused(few, train_set, tmp_path, monkeypatch):
    interrupt(monkeypatch, Neck, "reduce", call=3)
    with pytest.raises(KeyboardInterrupt):
        train_heads(loose_detector(few), few, tmp_path, QUICK)
    relabelled = replace(few, images=[replace(record, classes=0 * record.classes) for record in few.images])
    for cause, seed, dataset, settings in [
        ("model", 1, few, QUICK),
        ("data", 0, train_set.subset(range(1, 9)), QUICK),
        ("data", 0, relabelled, QUICK),
        ("settings", 0, few, replace(QUICK, neck_channels=16)),
    ]:
        with pytest.raises(UserError, match=f"in its {cause}"):
            train_heads(loose_detector(few, seed=seed), dataset, tmp_path, settings)


def test_heads_refuse_another_model_and_a_bad_file(few, quick_run, tmp_path):
    with pytest.raises(UserError, match="other weights"):
        load_heads(quick_run, loose_detector(few, seed=1))
    stored = torch.load(quick_run / "heads.pth")
    for contents, message in [(stored | {"version": 2}, "version 2"), (stored | {"weights": {}}, "damaged")]:
        torch.save(contents, tmp_path / "heads.pth")
        with pytest.raises(UserError, match=message):
            read_heads(tmp_path)
    (tmp_path / "heads.pth").write_bytes((quick_run / "heads.pth").read_bytes()[:999])
    with pytest.raises(UserError, match="damaged"):
        read_heads(tmp_path)


IMAGE_BYTES = 2 * (64 * 48 * 48 + 32 * 24 * 24)  # of the toy detector's two maps, in float16


@pytest.mark.parametrize("limit", ["disk budget", "free disk"])
def test_fewer_images_are_used_where_room_is_short(limit, few, tmp_path, monkeypatch, caplog):
    room, settings = 3.5 * IMAGE_BYTES, QUICK
    if limit == "disk budget":
        settings = replace(QUICK, disk_gb=room / 1e9)
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=cache_module._DISK_RESERVE + room)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    candidates = train_heads(loose_detector(few), few, tmp_path, settings)
    assert f"3 of 8 images, as the {limit}" in caplog.text
    held = read_heads(tmp_path).fitted.holds(few)
    assert [str(few.images[index].id) for index in held.nonzero()[0]] == candidates.image_ids
    assert held.sum() == 3


def test_max_images_and_a_budget_without_room(few, tmp_path):
    with pytest.raises(UserError, match="no room"):
        train_heads(loose_detector(few), few, tmp_path / "none", replace(QUICK, disk_gb=1e-6))
    assert len(train_heads(loose_detector(few), few, tmp_path, replace(QUICK, max_images=2)).image_ids) == 2


def test_a_folder_of_the_users_is_never_taken_for_the_cache(few, tmp_path):
    (tmp_path / "map_cache").mkdir()
    (tmp_path / "map_cache" / "mine.pt").write_text("mine")
    with pytest.raises(UserError, match="not a cache"):
        train_heads(loose_detector(few), few, tmp_path, QUICK)
    assert (tmp_path / "map_cache" / "mine.pt").read_text() == "mine"


def test_images_without_objects_or_candidates_train_beside_others_but_not_alone(few, tmp_path):
    def crowds(record):
        return replace(record, crowd=record.crowd | True)

    mixed = replace(few, images=[few.images[0], *map(crowds, few.images[1:])])
    finds_little = loose_detector(few.subset([0, 1]))
    assert len(train_heads(finds_little, mixed, tmp_path / "mixed", QUICK).image_ids) == 8
    with pytest.raises(UserError, match="labelled object"):
        train_heads(loose_detector(few), mixed.subset(range(1, 8)), tmp_path / "empty", QUICK)


@pytest.mark.parametrize("change", ["rotated", "two swapped"])
def test_numbered_classes_in_another_order_than_the_datasets_are_refused(change, train_set, tmp_path):
    names, detector = train_set.class_names, loose_detector(train_set)
    detector.class_names = tuple(map(str, range(len(names))))
    other = (*names[1:], names[0]) if change == "rotated" else (names[1], names[0], *names[2:])
    reordered, settings = train_set.with_classes(other), replace(QUICK, max_images=24)
    with pytest.raises(UserError, match="not in the dataset's order") as refusal:
        train_heads(Renamed(detector, other), reordered, tmp_path, settings)
    class_map = dict(zip(detector.class_names, names, strict=True))
    assert any(f"--class-map {own}={name}," in str(refusal.value) for own, name in class_map.items())
    found = [output.candidates for output in detect(detector, train_set.images)]
    Renamed(detector, names).check_order(found, train_set.images)
    train_heads(Renamed(detector, other, class_map), reordered, tmp_path, settings)


def test_the_neck_folds_its_reductions_and_fills_missing_levels():
    torch.manual_seed(0)
    neck = Neck(strides=[4, 16, 16], channels=[12, 9, 5], components=[3, 9, 2], out_channels=6)
    in_three_dimensions = torch.einsum("ck,nkhw->nchw", torch.randn(12, 3), torch.randn(1, 3, 19, 25)) + 7
    maps = [in_three_dimensions, torch.randn(1, 9, 5, 7), torch.randn(1, 5, 5, 7)]
    neck.fit_reductions([maps])
    reduced, basis = neck.reduce(maps), neck.reductions[0].basis
    restored = reduced[0] @ basis / basis[0].square().sum() + neck.reductions[0].mean
    torch.testing.assert_close(restored.permute(2, 0, 1), maps[0][0], atol=1e-4, rtol=0)
    assert reduced[0].square().mean() == pytest.approx(1, abs=1e-3)
    pyramid = neck(maps)
    assert {k: tuple(v.shape[2:]) for k, v in pyramid.items()} == {
        "p2": (19, 25),
        "p3": (10, 13),
        "p4": (5, 7),
    }
    torch.testing.assert_close(pyramid, neck.from_reduced(reduced), atol=1e-4, rtol=0)
