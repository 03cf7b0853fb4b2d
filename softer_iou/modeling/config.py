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
                "HEAD": "edges",
                "RECLASSIFY": True,
                "POOLER_TYPE": "PrRoI",
                "POOLER_RESOLUTION": 10,
                "MARGIN": 0.2,
                "FC_DIM": 256,
                "BOXES_PER_IMAGE": 32,
                "PRED_BOXES_PER_IMAGE": 48,
                "MIN_IOU": 0.4,
                "LOSS_WEIGHT": 5.0,
                "REGRESS_LOSS_WEIGHT": 0.25,
            },
            # The rest is read by our commands only.
            "DATA": "",
            "TUNED_ON": "",
            "PRECISION": "float32",
            "FAST_CONV": False,
            "FREEZE_DETECTOR": False,
            "SOLVER": {
                "OPTIMIZER": "SGD",
                "BACKBONE_LR_FACTOR": 1.0,
                "IOU_LR_FACTOR": 1.0,
                "CLIP_NORM": 10.0,
                "DECAY_FROM": 0.6,
            },
        }
    )


def class_head(cfg: CfgNode) -> CfgNode:
    """The node that holds `NUM_CLASSES` for the configured model."""
    return cfg.MODEL.RETINANET if "RetinaNet" in cfg.MODEL.META_ARCHITECTURE else cfg.MODEL.ROI_HEADS


def stock_pipeline_spec(cfg: CfgNode) -> str:
    """Detectron2's own post-processing for this config."""
    return f"nms(iou_threshold={class_head(cfg).NMS_THRESH_TEST}){_cap(cfg)}"


def pipeline_spec(cfg: CfgNode) -> str:
    """The configured pipeline or, where none is, the default one."""
    ours = cfg.MODEL.SOFTER_IOU
    takes_variance = (
        "RetinaNet" not in cfg.MODEL.META_ARCHITECTURE and "Cascade" not in cfg.MODEL.ROI_HEADS.NAME
    )
    return ours.PIPELINE or default_pipeline_spec(cfg, takes_variance and ours.VARIANCE.ENABLED)


def default_pipeline_spec(cfg: CfgNode, has_variance: bool) -> str:
    """The best pipeline that the configured IoU branch allows, for boxes that come with σ or without."""
    ours = cfg.MODEL.SOFTER_IOU
    regress = ours.IOU.ENABLED and ours.IOU.HEAD == "edges"
    if not (has_variance or ours.IOU.ENABLED):
        return stock_pipeline_spec(cfg)
    stages = {
        "reclassify": ours.IOU.ENABLED and ours.IOU.RECLASSIFY,
        "regress": regress,
        "rescore(iou_power=2)": ours.IOU.ENABLED,
        "soft_nms(sigma=0.5)": True,
        "variance_vote(sigma_t=0.005)": regress,
        "variance_vote": has_variance and not regress,
    }
    return " | ".join(stage for stage, used in stages.items() if used) + _cap(cfg)


def _cap(cfg: CfgNode) -> str:
    return f" | top({cfg.TEST.DETECTIONS_PER_IMAGE})" if cfg.TEST.DETECTIONS_PER_IMAGE >= 0 else ""
