"""Write the weights that a Faster R-CNN R50-FPN starts from, so that a short schedule is enough.

They are those of a trained R18-FPN, with DETR's COCO-trained ResNet-50 in place of its own ResNet. The FPN's
lateral layers are fitted by least squares to give what they gave before, so the later layers still work.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForObjectDetection

from softer_iou.data import load_dataset
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.model import build
from softer_iou.detectors.detectron2.transforms import training_input
from softer_iou.modeling.imagenet import detectron2_name
from softer_iou.training.checkpoint import read_checkpoint

_RESNET = "backbone.bottom_up."
_LEVELS = (3, 4, 5)
_IMAGES, _SHORT_EDGE = 120, 288
_RIDGE = 0.01  # as a share of the inputs' mean square


def fit_lateral(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The weight (K, C, 1, 1) and bias (K,) of the 1×1 convolution from (n, C) cells to (n, K)."""
    inputs = F.pad(inputs, (0, 1), value=1.0)
    gram = (inputs.T @ inputs).double()
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    solution = torch.linalg.solve(gram, (inputs.T @ outputs).double()).float().T
    return solution[:, :-1, None, None].contiguous(), solution[:, -1].contiguous()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("r18", type=Path, help="a folder with config.yaml and model_final.pth")
    parser.add_argument("data", type=Path, help="the dataset that it was trained on")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    cfg = load_config(args.r18 / "config.yaml", ["MODEL.DEVICE", "cpu"])
    state, r18 = read_checkpoint(args.r18 / "model_final.pth").model, build(cfg).eval()
    r18.backbone.load_state_dict(
        {key.removeprefix("backbone."): value for key, value in state.items() if key.startswith("backbone.")}
    )
    r50 = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").model.backbone.model.eval()

    cells, rng = {level: [] for level in _LEVELS}, np.random.default_rng(0)
    for record in load_dataset(args.data, "train").images[:_IMAGES]:
        image = r18.preprocess_image([training_input(cfg, record, _SHORT_EDGE, rng)]).tensor
        old, new = r18.backbone.bottom_up(image), r50(image)[-len(_LEVELS) :]
        for level, given in zip(_LEVELS, new, strict=True):
            wanted = getattr(r18.backbone, f"fpn_lateral{level}")(old[f"res{level}"])
            cells[level].append([each[0].flatten(1).T for each in (given, wanted)])

    state = {key: value for key, value in state.items() if not key.startswith(_RESNET)}
    state |= {_RESNET + detectron2_name(key): value for key, value in r50.state_dict().items()}
    for level, pairs in cells.items():
        name = f"backbone.fpn_lateral{level}"
        state[f"{name}.weight"], state[f"{name}.bias"] = fit_lateral(
            *map(torch.cat, zip(*pairs, strict=True))
        )
    args.output.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": state}, args.output)


if __name__ == "__main__":
    main()
