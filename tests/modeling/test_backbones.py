import copy

import pytest
import timm
import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_backbone

from softer_iou import UserError
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.model import build, load_backbone
from softer_iou.modeling import imagenet
from softer_iou.modeling.fast_conv import FastConv2d, use_fast_convs
from softer_iou.training.checkpoint import Checkpoint


def scramble_norms(model):
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d | torch.nn.BatchNorm2d):
            for tensor in (module.weight.data, module.running_var):
                tensor.uniform_(0.5, 1)
            for tensor in (module.bias.data, module.running_mean):
                tensor.normal_(0, 0.1)


def close(a, b, tolerance=1e-3):
    return (a - b).norm() <= tolerance * b.norm()


def test_fast_convolutions_compute_and_learn_the_same():
    torch.manual_seed(0)
    plain = build_backbone(load_config("r18_cpu"))
    scramble_norms(plain)
    fast = copy.deepcopy(plain)
    use_fast_convs(fast)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert all(isinstance(conv, FastConv2d) for conv in fast.output_convs)
    x = torch.randn(1, 3, 256, 256)
    for model in (plain, fast):
        with torch.no_grad():
            model(x)  # what this caches must not outlive the update
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3, fused=True)
        sum(level.square().mean().log() for level in model(x).values()).backward()
        optimizer.step()
    pairs = zip(fast.parameters(), plain.parameters(), strict=True)
    assert all(close(a.grad, b.grad, 1e-2) for a, b in pairs if b.requires_grad)
    with torch.no_grad():
        assert close(fast(x)["p3"], plain(x)["p3"])
        scramble_norms(plain)
        fast.load_state_dict(plain.state_dict())
        assert close(fast(x)["p3"], plain(x)["p3"])


@pytest.mark.parametrize(("config", "name"), [("r18_cpu", "resnet18"), ("voc_r50_fpn", "resnet50")])
def test_timm_weights_give_timms_features(config, name, monkeypatch):
    theirs = timm.create_model(name, num_classes=0).eval()
    scramble_norms(theirs)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: theirs)
    model = build(load_config(config, ["MODEL.DEVICE", "cpu"]))
    load_backbone(model, Checkpoint(imagenet.resnet_weights(name)), name)
    x = torch.randn(1, 3, 64, 64)
    assert close(model.backbone.bottom_up(x)["res5"], theirs.forward_features(x))


def test_a_timm_resnet_with_other_layers_under_the_same_names_is_refused(monkeypatch):
    theirs = timm.create_model("resnetblur18", num_classes=0)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: theirs)
    with pytest.raises(UserError, match="not a plain ResNet"):
        imagenet.resnet_weights("resnetblur18")


@pytest.mark.parametrize("modulated", [False, True])
def test_a_deformable_resnet_starts_from_plain_weights_and_learns(modulated):
    torch.manual_seed(0)
    small = "MODEL.DEVICE cpu MODEL.RESNETS.WIDTH_PER_GROUP 4 MODEL.RESNETS.RES2_OUT_CHANNELS 16"
    deformed = f"MODEL.RESNETS.DEFORM_ON_PER_STAGE [0,0,0,1] MODEL.RESNETS.DEFORM_MODULATED {modulated}"
    plain, model = (build(load_config("voc_r50_fpn", f"{small} {more}".split())) for more in ("", deformed))
    load_backbone(model, Checkpoint(plain.backbone.bottom_up.state_dict()), "plain")
    for block in plain.backbone.bottom_up.res5 if modulated else ():
        block.conv2.weight.data /= 2  # each tap's modulation starts at sigmoid(0)
    x, resnet = torch.randn(1, 3, 96, 96), model.backbone.bottom_up
    assert close(resnet(x)["res5"], plain.backbone.bottom_up(x)["res5"])
    with torch.autocast("cpu"):
        resnet(x)["res5"].sum().backward()
    assert resnet.res5[0].conv2_offset.weight.grad.abs().sum() > 0
