import numpy as np
import pytest

from softer_iou.errors import UserError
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


def test_a_file_written_with_plain_numpy_loads(tmp_path):
    np.savez_compressed(tmp_path / "mine.npz", **ARRAYS)
    loaded = Candidates.load(tmp_path / "mine.npz")
    assert (loaded.image_ids, loaded.detections.boxes.tolist()) == (["7"], [[0, 0, 10, 10]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has version 3"),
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
