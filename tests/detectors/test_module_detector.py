"""Any torch module as a detector, the names of models, and renaming classes."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from map_checks import noise
from torch import nn

from softer_iou import Detections
from softer_iou.detectors import InputImage
from softer_iou.detectors.alignment import Placement, align
from softer_iou.detectors.models import create_detector
from softer_iou.detectors.module import ModuleDetector
from softer_iou.detectors.renamed import Renamed
from softer_iou.errors import UserError

IMAGE = InputImage(noise(64, 48))


def one_of_each(class_names, layers=("1",), scores=None, padding=0):
    """A detector with one box for each class, whose x1 is the class's index."""
    network = nn.ModuleList([nn.AvgPool2d(2), nn.AvgPool2d(4), nn.Identity()])

    def run(rgb):
        network[1](network[0](F.pad(torch.from_numpy(rgb).permute(2, 0, 1)[None].float(), (0, padding))))
        indices = list(range(len(scores or class_names)))
        boxes = [[index, 0, 20, 20] for index in indices]
        return Detections(boxes, scores or [0.5] * len(boxes), indices), Placement(rgb.shape[1::-1])

    return ModuleDetector(network, layers, class_names, run)


@pytest.mark.parametrize(
    ("stride", "placement"),
    [
        (8, Placement((75, 50), (96, 64))),
        (8, Placement((75, 50), (96, 80), (8, 16))),
        (8, Placement((75, 50), (96, 64), (10, 7))),
        (14, Placement((168, 112))),
    ],
)
def test_aligned_cells_hold_their_own_centres(stride, placement):
    centres = [(torch.arange(side // stride) + 0.5) * stride for side in placement.tensor_wh]
    places = torch.stack(torch.meshgrid(*centres, indexing="xy"))[None]
    assert placement.stride_of(places) == stride
    aligned = align(places, stride, placement)[0] - torch.tensor(placement.offset)[:, None, None]
    step = 16 if stride == 14 else stride
    xs, ys = (torch.arange(0, side, step) + step / 2 for side in placement.input_wh)
    expected = torch.stack(torch.meshgrid(xs, ys, indexing="xy"))
    assert aligned.shape == expected.shape
    torch.testing.assert_close(aligned[:, :-1, :-1], expected[:, :-1, :-1])


def test_low_scores_go_and_no_hook_stays():
    detector = one_of_each("abc", ("0", "1"), scores=[0.06, 0.04, float("nan")])
    (output,) = detector([IMAGE])
    assert output.candidates.classes.tolist() == [0]
    assert detector.map_shapes == {"1": (8, 3)}
    assert output.maps.by_name["1"][0, 0, 1, 2] == pytest.approx(IMAGE.rgb[8:16, 16:24, 0].mean())
    assert not any(layer._forward_hooks for layer in detector.module)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": ["9"]}, "no layer '9'"),
        ({"layers": ["2"]}, "did not run"),
        ({"layers": ["0"]}, "stride from 4 to 32"),
        ({"padding": 32}, "do not span"),
        ({"scores": [0.5] * 3}, "outside its 2 class names"),
    ],
)
def test_a_wrong_description_of_a_module_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        one_of_each("ab", **arguments)([IMAGE])


@pytest.mark.parametrize(
    ("own", "class_map", "expected"),
    [
        (["N/A", "dog", "N/A", "car", "cat"], None, {1: 1, 4: 0}),
        (["kitten", "puppy", "wolf"], {"kitten": "cat", "puppy": "dog", "wolf": "dog"}, {0: 0, 1: 1, 2: 1}),
        (["1", "2"], None, {0: 0, 1: 1}),
        (["0", "1", "2"], None, {1: 0, 2: 1}),
        (["LABEL_0", "LABEL_1"], None, {0: 0, 1: 1}),
        (["1", "2"], {"1": "dog", "2": "cat"}, {0: 1, 1: 0}),
    ],
)
def test_renamed_gives_the_datasets_classes(own, class_map, expected):
    renamed = Renamed(one_of_each(own), ["cat", "dog"], class_map)
    found = renamed([IMAGE])[0].candidates
    assert dict(zip(found.boxes[:, 0].tolist(), found.classes.tolist(), strict=True)) == expected
    assert Renamed(one_of_each(own), ["cat", "dog"], renamed.class_map).fingerprint == renamed.fingerprint
    assert Renamed(one_of_each(own), ["dog", "cat"], renamed.class_map).fingerprint != renamed.fingerprint


def test_numbered_classes_that_the_order_cannot_settle_are_refused():
    with pytest.raises(UserError, match="--class-map"):
        Renamed(one_of_each("123"), ["cat", "dog"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["facebook/detr-resnet-50"], "hf:NAME_OR_FOLDER"),
        (["hf:"], "names no model"),
        (["absent.pt"], "no model file"),
        (["ultralytics:model.onnx"], r"\.pt or \.yaml"),
        (["hf:name", "weights.pth"], "its own weights"),
        (["hf:name", None, 10**6], "input size"),
    ],
)
def test_bad_specs_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        create_detector(*arguments)


@pytest.mark.parametrize(
    ("spec", "library", "install"),
    [
        ("hf:name", "transformers", "pip install transformers"),
        ("torchvision:name", "torchvision", "pip install torchvision"),
        ("ultralytics:name.pt", "ultralytics", "pip install ultralytics"),
    ],
)
def test_a_missing_library_is_named(spec, library, install, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=install):
        create_detector(spec)


def test_no_library_is_imported_until_it_is_used():
    code = (
        "import sys, softer_iou.detectors.models, softer_iou.detectors.frozen;"
        "assert not {'detectron2', 'torchvision', 'transformers', 'ultralytics'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
