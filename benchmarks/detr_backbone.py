"""Write DETR-R50's COCO-trained ResNet under Detectron2's names, to start a strong Faster R-CNN from."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForObjectDetection

from softer_iou.modeling.imagenet import detectron2_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    resnet = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").model.backbone.model
    state = {detectron2_name(key): value for key, value in resnet.state_dict().items()}
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": state}, output)


if __name__ == "__main__":
    main()
