"""Our settings, all under `MODEL.SOFTER_IOU`. docs/configuration.md describes each."""

from detectron2.config import CfgNode

CONFIG_VERSION = 1


def add_softer_iou_config(cfg: CfgNode) -> None:
    """Add `MODEL.SOFTER_IOU` to a Detectron2 config. Nothing else in it changes."""
    cfg.MODEL.SOFTER_IOU = CfgNode(
        {
            "VERSION": CONFIG_VERSION,
            "PIPELINE": "",
            "SCORE_THRESHOLD": 0.3,
            "BOX_ENCODING": "corners",
            "VARIANCE": {"ENABLED": True, "FORM": "absval", "FLOOR": 0.25, "LOSS_WEIGHT": 0.5},
            "IOU": {
                "ENABLED": True,
                "POOLER_TYPE": "PrRoI",
                "POOLER_RESOLUTION": 7,
                "MARGIN": 0.2,
                "FC_DIM": 1024,
                "BOXES_PER_IMAGE": 64,
                "MIN_IOU": 0.4,
                "TRAIN_ON_PRED_BOXES": True,
                "LOSS_WEIGHT": 5.0,
                "REGRESS": True,
                "REGRESS_LOSS_WEIGHT": 0.25,
            },
            # The rest is read by our commands only.
            "DATA": "",
            "TUNED_ON": "",
            "PRECISION": "float32",
            "FAST_CONV": False,
            "FREEZE_DETECTOR": False,
            "SOLVER": {"OPTIMIZER": "SGD", "BACKBONE_LR_FACTOR": 1.0, "CLIP_NORM": 10.0, "DECAY_FROM": 0.6},
        }
    )


def class_head(cfg: CfgNode) -> CfgNode:
    """The node that holds `NUM_CLASSES` for the configured model."""
    return cfg.MODEL.RETINANET if "RetinaNet" in cfg.MODEL.META_ARCHITECTURE else cfg.MODEL.ROI_HEADS


def stock_pipeline_spec(cfg: CfgNode) -> str:
    """Detectron2's own post-processing for this config."""
    return f"nms(iou_threshold={class_head(cfg).NMS_THRESH_TEST}){_cap(cfg)}"


def pipeline_spec(cfg: CfgNode) -> str:
    """The configured pipeline or, where none is, the best one that the model's branches allow."""
    ours = cfg.MODEL.SOFTER_IOU
    if ours.PIPELINE:
        return ours.PIPELINE
    regress = ours.IOU.ENABLED and ours.IOU.REGRESS
    own_variance = (
        "RetinaNet" not in cfg.MODEL.META_ARCHITECTURE and "Cascade" not in cfg.MODEL.ROI_HEADS.NAME
    )
    has_std = regress or (own_variance and ours.VARIANCE.ENABLED)
    if not (has_std or ours.IOU.ENABLED):
        return stock_pipeline_spec(cfg)
    stages = {
        "regress": regress,
        "rescore(iou_power=2)": ours.IOU.ENABLED,
        "soft_nms(sigma=0.5)": True,
        "variance_vote": has_std,
    }
    return " | ".join(stage for stage, used in stages.items() if used) + _cap(cfg)


def _cap(cfg: CfgNode) -> str:
    return f" | top({cfg.TEST.DETECTIONS_PER_IMAGE})" if cfg.TEST.DETECTIONS_PER_IMAGE >= 0 else ""
