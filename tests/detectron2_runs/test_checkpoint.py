import os
import pickle

import numpy as np
import pytest
import torch
from running import evaluate, metrics, results, same_weights, weights

from softer_iou import UserError
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.model import build, load_backbone, read_weights
from softer_iou.training.checkpoint import read_checkpoint


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_describes_itself(trained_run):
    about = torch.load(trained_run / "model_final.pth")["softer_iou"]
    assert about == {"version": 1, "class_names": ("disc", "tile", "wedge"), "box_encoding": "corners"}


@pytest.mark.parametrize("name", ["w.pkl", "w.pth"])
def test_loading_never_runs_code(name, tmp_path):
    content, path = {"model": MakesAFolder(tmp_path / "made")}, tmp_path / name
    torch.save(content, path) if name == "w.pth" else path.write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match="not safe"):
        read_checkpoint(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_model_zoos_format_loads(protocol, trained_run, tmp_path):
    state = {key: value.contiguous().numpy() for key, value in weights(trained_run).items()}
    (tmp_path / "w.pkl").write_bytes(
        pickle.dumps({"model": state, "__author__": "Detectron2 Model Zoo"}, protocol)
    )
    assert same_weights(read_weights(str(tmp_path / "w.pkl")).model, weights(trained_run))


def test_caffe2s_imagenet_format_loads(tmp_path):
    model = build(load_config("voc_r50_fpn", ["MODEL.DEVICE", "cpu"]))
    blobs = {"fc1000_w": np.zeros((2, 2), np.float32)}
    for key, value in model.backbone.bottom_up.state_dict().items():
        name = key.replace("stem.conv1.norm", "res_conv1_bn").replace("stem.", "").replace(".norm", "_bn")
        for ours, theirs in {
            ".conv1": ".branch2a",
            ".conv2": ".branch2b",
            ".conv3": ".branch2c",
            "shortcut": "branch1",
        }.items():
            name = name.replace(ours, theirs)
        name = (
            name.replace("_bn.weight", "_bn_s")
            .replace(".bias", "_b")
            .replace(".weight", "_w")
            .replace(".", "_")
        )
        if "running" not in name:
            blobs[name] = np.full(value.shape, 2, np.float32)
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, 2))
    load_backbone(model, read_weights(str(tmp_path / "R-50.pkl")), "R-50.pkl")
    assert all((p == 2).all() for p in model.backbone.bottom_up.parameters())


def test_numpy_scalars_beside_the_weights_do_no_harm(tmp_path):
    torch.save({"model": {"module.w": torch.ones(1)}, "best": np.float64(0.5)}, tmp_path / "w.pth")
    assert list(read_checkpoint(tmp_path / "w.pth").model) == ["w"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["model"].clear(), "lacks"),
        (lambda c: c["model"].pop("roi_heads.iou_branch.head.fc1.weight"), "lacks 1 tensors"),
        (lambda c: c["model"].update(extra=torch.ones(1)), "no place"),
        (lambda c: c["model"].update({"roi_heads.box_head.fc1.bias": torch.ones(1)}), "another shape"),
        (lambda c: c["softer_iou"].update(version=2), "newer softer-iou"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message, trained_run, tmp_path, capsys):
    content = torch.load(trained_run / "model_final.pth")
    change(content)
    torch.save(content, tmp_path / "w.pth")
    assert evaluate(trained_run, tmp_path, "--weights", tmp_path / "w.pth") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("keep", [0, 100, 100_000])
def test_a_cut_off_file_is_named(keep, trained_run, tmp_path):
    (tmp_path / "w.pth").write_bytes((trained_run / "model_final.pth").read_bytes()[:keep])
    with pytest.raises(UserError, match=r"w\.pth is damaged"):
        read_checkpoint(tmp_path / "w.pth")


def test_random_weights_are_never_scored(scenes, tmp_path, capsys):
    assert evaluate("demo", tmp_path, "--data", scenes) == 2
    assert "--weights" in capsys.readouterr().err


def test_eval_only_repeats_the_runs_figures_and_writes_nothing_else(trained_run, tmp_path):
    assert evaluate(trained_run / "config.yaml", tmp_path) == 0
    assert results(tmp_path) == results(trained_run) and metrics(tmp_path) == metrics(trained_run)
    assert [path.name for path in tmp_path.iterdir()] == ["inference"]
