"""Tiny models built by Detectron2 alone, as a user's checkpoint would be."""

import json
import shutil

import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

import softer_iou.modeling  # noqa: F401  (registers the tiny backbone)

_COMMON = {
    "MODEL.DEVICE": "cpu",
    "MODEL.BACKBONE.NAME": "build_tiny_fpn_backbone",
    "MODEL.PIXEL_STD": [58.0, 58.0, 58.0],
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[24], [48]],
    "MODEL.RPN.IN_FEATURES": ["p3", "p4"],
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 60,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 40,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4"],
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 2,
    "INPUT.MIN_SIZE_TRAIN": (96,),
    "INPUT.MIN_SIZE_TEST": 96,
    "SOLVER.IMS_PER_BATCH": 2,
    "TEST.DETECTIONS_PER_IMAGE": 20,
}
KINDS = {
    "faster": {},
    "mask": {"MODEL.MASK_ON": True},
    "keypoint": {"MODEL.KEYPOINT_ON": True},
    "cascade": {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True},
    "retinanet": {
        "MODEL.META_ARCHITECTURE": "RetinaNet",
        "MODEL.RETINANET.IN_FEATURES": ["p3", "p4"],
        "MODEL.RETINANET.NUM_CLASSES": 3,
        "MODEL.RETINANET.NUM_CONVS": 1,
        "MODEL.RETINANET.PRIOR_PROB": 0.05,
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 50,
    },
}


def stock_config(kind, changes=None):
    cfg = get_cfg()
    cfg.merge_from_list([word for pair in (_COMMON | KINDS[kind] | (changes or {})).items() for word in pair])
    return cfg


def save_stock_run(kind, folder, changes=None):
    """Write config.yaml and model_final.pth, with weights that spread the scores; return the model."""
    cfg = stock_config(kind, changes)
    torch.manual_seed(0)
    model = build_model(cfg)
    with torch.no_grad():
        for _ in range(30):  # settle the batch norms
            model.backbone(torch.randn(2, 3, 32, 32))
        for name, weight in model.named_parameters():
            if name.endswith(("cls_score.weight", "bbox_pred.weight", "objectness_logits.weight")):
                weight *= 5
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(cfg.dump())
    torch.save({"model": model.state_dict()}, folder / "model_final.pth")
    return model.eval()


def stock_flags(folder):
    """The options that train from, or score, the weights in `folder`, with a small IoU branch."""
    return ["--weights", folder / "model_final.pth", "MODEL.SOFTER_IOU.IOU.FC_DIM", 16]


def relabelled(scenes, folder, change):
    """A copy of the scenes after `change` has edited each split's COCO labels in place."""
    shutil.copytree(scenes, folder)
    for path in folder.rglob("*.json"):
        labels = json.loads(path.read_text())
        change(labels)
        path.write_text(json.dumps(labels))
    return folder
