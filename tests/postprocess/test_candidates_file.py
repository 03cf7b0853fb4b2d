import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from softer_iou import Detections, UserError
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.postprocess.fields import FIELDS, STORED_FIELDS, Kind

MINIMAL = {"boxes": [[0, 0, 9, 9]], "scores": [0.5], "classes": [0], "images": [0]}
LABELS = {"version": 1, "image_ids": ["a"], "class_names": ["nut"]}


def test_every_stored_field_and_label_comes_back(tmp_path):
    torch.manual_seed(0)
    numbers = {n: torch.rand(2, *FIELDS[n].row_shape) for n in STORED_FIELDS if FIELDS[n].kind is not Kind.ID}
    d = Detections(**numbers, classes=[0, 0], images=[1, 0])
    stored = Candidates(d, ["1", "2"], ["nut"], file_names=["day/1.jpg", "é.png"], key="k")
    stored.save(tmp_path / "c.npz")
    loaded = Candidates.load(tmp_path / "c.npz")
    torch.testing.assert_close(loaded.detections.columns(), d.columns(), rtol=0, atol=0)
    assert replace(loaded, detections=d) == stored


def test_map_coordinates_keep_their_digits(tmp_path):
    box = [500_000.01, 5_400_000.01, 500_003.01, 5_400_003.01]
    np.savez(tmp_path / "c.npz", **MINIMAL | {"boxes": [box]}, **LABELS)
    assert Candidates.load(tmp_path / "c.npz").detections.boxes.tolist() == [box]


def test_file_names_must_fit_the_images(tmp_path):
    np.savez(tmp_path / "c.npz", **MINIMAL, **LABELS, file_names=["a.jpg", "b.jpg"])
    with pytest.raises(UserError, match="file_names must be as long"):
        Candidates.load(tmp_path / "c.npz")


def test_a_small_file_that_unpacks_hugely_is_refused_unread(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "c.npz", **MINIMAL | {"scores": np.zeros(2**24 + 1)}, **LABELS)
    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", None)
    with pytest.raises(UserError, match="unpacks to 128 MB"):
        Candidates.load(tmp_path / "c.npz")


@pytest.mark.parametrize(("name", "descr"), [("boxes", "<f4"), ("class_names", "<U0")])
def test_a_header_that_promises_terabytes_is_refused(tmp_path, name, descr):
    np.savez(tmp_path / "c.npz", **{key: value for key, value in (MINIMAL | LABELS).items() if key != name})
    with zipfile.ZipFile(tmp_path / "c.npz", "a") as archive, archive.open(f"{name}.npy", "w") as member:
        header = {"descr": descr, "fortran_order": False, "shape": (2**42,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UserError, match="not a usable"):
        Candidates.load(tmp_path / "c.npz")


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    np.savez_compressed(path := tmp_path / "c.npz", **MINIMAL, **LABELS)
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 5):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            assert Candidates.load(path).detections.boxes.tolist() == MINIMAL["boxes"]
        except UserError:
            refused += 1
    assert refused > len(whole) / 10
