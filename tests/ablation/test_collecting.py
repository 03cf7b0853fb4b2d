from dataclasses import replace

import numpy as np
import pytest
import torch
from ablation.fake import FakeDetector, subject_of

from softer_iou.ablation.collecting import collect
from softer_iou.ablation.subject import Source, open_subject


def test_candidates_are_reused_only_for_the_same_detector_and_images(small_splits, tmp_path):
    dataset, picture = small_splits[0], tmp_path / "picture.jpg"
    picture.write_bytes(dataset.images[0].path.read_bytes())
    dataset.images[0] = replace(dataset.images[0], path=picture)

    def images_run(dataset=dataset, **settings):
        detector = FakeDetector([dataset], **settings)
        collect(detector, [dataset], tmp_path)
        return detector.images_seen

    relabelled = replace(dataset, images=[replace(image, boxes=image.boxes + 1) for image in dataset.images])
    assert (images_run(), images_run(), images_run(relabelled)) == (12, 0, 0)
    picture.write_bytes(dataset.images[1].path.read_bytes())
    assert (images_run(), images_run(), images_run(fingerprint="retrained")) == (12, 0, 12)
    assert [path.name for path in tmp_path.glob("*.npz")] == ["candidates.npz"]


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_users_own_candidates_file_is_kept(small_splits, tmp_path, is_readable):
    theirs, detector = tmp_path / "candidates.npz", FakeDetector(small_splits)
    arrays = {"boxes": [[0, 0, 9, 9]], "scores": [1.0], "classes": [0], "images": [0], "image_ids": [1]}
    np.savez(theirs, **arrays, class_names=["disc"], **({"version": 1} if is_readable else {}))
    before = theirs.read_bytes()
    for _ in range(2):
        collect(detector, small_splits, tmp_path)
    assert theirs.read_bytes() == before and detector.images_seen == 24


def test_the_saved_file_is_a_source_of_the_same_candidates(splits, scene_folder, tmp_path):
    live = subject_of(FakeDetector(splits), splits).label(splits, tmp_path)
    subject = open_subject(Source(detections=tmp_path / "candidates.npz", data=scene_folder))
    stored = subject.label([subject.plan.tuning, subject.plan.reporting], tmp_path)
    assert [split.dataset.split for split in stored] == ["val", "test"]
    assert stored[0].network_ms == pytest.approx(100)
    torch.testing.assert_close(stored[1].candidates.columns(), live[1].candidates.columns())
