"""Files of format version 1 open whole. Never change `v1/` to make these pass: migrate in the readers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from softer_iou import Predictor
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.postprocess.learned.remover import load_remover
from softer_iou.training.run_folder import flatten

STORED = Path(__file__).parent / "v1"


def stored(name):
    return yaml.safe_load((STORED / name).read_text())


def random_tensors(shapes):
    torch.manual_seed(0)
    return {name: torch.rand(shape) for name, shape in shapes.items()}


def test_a_config_keeps_every_setting():
    loaded = dict(flatten(yaml.safe_load(load_config(STORED / "config.yaml").dump())))
    settings = dict(flatten(stored("config.yaml")))
    assert {key: loaded[key] for key in settings} == settings


def test_a_checkpoint_fills_every_tensor(tmp_path):
    tensors, names = random_tensors(stored("checkpoint.yaml")), tuple("abcdefghijklmnopqrst")
    tensors["roi_heads.box_predictor.corner_deltas"] = torch.tensor(1.0)
    tensors["roi_heads.box_predictor.variance.form"] = torch.tensor(0)  # AbsVal
    about = {"version": 1, "class_names": names, "box_encoding": "corners"}
    torch.save({"model": tensors, "softer_iou": about, "training": {}}, tmp_path / "model_final.pth")
    shutil.copy(STORED / "config.yaml", tmp_path)
    predictor = Predictor(tmp_path, device="cpu")
    assert predictor.class_names == names
    torch.testing.assert_close(predictor.run.detectron2.model.state_dict(), tensors, check_dtype=False)


@pytest.mark.parametrize("remover", stored("removers.yaml").values(), ids=stored("removers.yaml"))
def test_a_remover_fills_every_tensor(remover, tmp_path):
    tensors = random_tensors(remover["shapes"])
    torch.save({"version": 1, "settings": remover["settings"], "weights": tensors}, tmp_path / "remover.pth")
    loaded = load_remover(tmp_path / "remover.pth")
    assert {name: getattr(loaded, name) for name in remover["settings"]} == remover["settings"]
    torch.testing.assert_close(loaded.state_dict(), tensors)


def test_a_candidates_file_keeps_every_array(tmp_path):
    columns = random_tensors(
        dict.fromkeys(["boxes", "box_std", "next_boxes", "next_std"], (3, 4))
        | dict.fromkeys(["scores", "pred_iou", "next_iou", "next_scores"], (3,))
    ) | {"images": torch.tensor([0, 1, 1]), "classes": torch.tensor([1, 0, 1])}
    about = {"image_ids": ["007", "b"], "image_splits": ["val", "test"], "class_names": ["bolt", "nut"]}
    about |= {"category_ids": ["3", "9"], "key": "abc", "network_ms": 2.5, "iou_head_ms": 0.5}
    np.savez(tmp_path / "boxes.npz", version=1, **columns, **about)
    loaded = Candidates.load(tmp_path / "boxes.npz")
    assert {name: getattr(loaded, name) for name in about} == about
    torch.testing.assert_close({name: getattr(loaded.detections, name) for name in columns}, columns)
