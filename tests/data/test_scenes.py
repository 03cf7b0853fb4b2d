import numpy as np

from softer_iou.data import generate_scenes, load_dataset, load_training_splits, read_image


def test_scenes_are_a_clean_and_crowded_coco_set(tmp_path, caplog):
    generate_scenes(tmp_path, {"train": 20, "val": 2}, size=96)
    train, val = load_training_splits(tmp_path)
    assert (len(train.images), len(val.images), train.class_names) == (20, 2, ("disc", "tile", "wedge"))
    assert not caplog.records
    overlapping = 0
    for image in train.images:
        boxes, brightness = image.boxes, read_image(image.path).max(axis=2)
        assert (boxes >= 0).all() and (boxes <= 96).all()
        covered = np.zeros((96, 96), dtype=int)
        for x1, y1, x2, y2 in boxes.round().astype(int):
            covered[y1:y2, x1:x2] += 1
            assert brightness[y1:y2, x1:x2].max() > 150
        assert np.quantile(brightness[covered == 0], 0.99) < 120
        overlapping += covered.max() > 1
    assert overlapping >= 15


def test_a_scene_depends_on_its_seed_and_split_only(tmp_path):
    def first(folder, counts, seed, split="val"):
        generate_scenes(tmp_path / folder, counts, seed, size=32)
        return load_dataset(tmp_path / folder, split).images[0].path.read_bytes()

    scene = first("a", {"val": 1}, seed=0)
    assert scene == first("b", {"train": 2, "val": 3}, seed=0)
    assert scene != first("c", {"val": 1}, seed=1)
    assert scene != first("d", {"train": 1}, seed=0, split="train")
