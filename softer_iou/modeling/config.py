"""Our settings, all under `MODEL.SOFTER_IOU`. docs/configuration.md describes each."""

from detectron2.config import CfgNode

from softer_iou.data.images import FULL_RANGE

CONFIG_VERSION = 1
SCORE_FLOOR = 0.05  # Detectron2's own default; rescoring needs the weak candidates above it


def add_softer_iou_config(cfg: CfgNode) -> None:
    """Add `MODEL.SOFTER_IOU` to a Detectron2 config. Nothing else in it changes."""
    cfg.MODEL.SOFTER_IOU = CfgNode(
        {
            "VERSION": CONFIG_VERSION,  # the format of these settings
            "PIPELINE": "",  # the post-processing; empty is the default for the model's branches
            "SCORE_THRESHOLD": 0.3,  # the lowest final score that prediction returns
            "BOX_ENCODING": "corners",  # or "center", for a stock regressor
            "LEFT_OUT_CLASSES": [],  # indices of the classes that never become candidates
            "VARIANCE": {
                "ENABLED": True,  # σ for each edge, with the KL loss in place of the box loss
                "FORM": "absval",  # 1/σ² = |z| + FLOOR; or "log_var", σ² = exp z
                "FLOOR": 0.25,  # keeps the gradient finite where z crosses zero
                "LOSS_WEIGHT": 0.5,  # of the KL loss
            },
            "IOU": {
                "ENABLED": True,  # the IoU branch
                "HEAD": "edges",  # or "bands", which the shipped configs choose, or IoU-Net's "fc"
                "RECLASSIFY": True,  # also give a second class score
                "POOLER_TYPE": "PrRoI",  # `refine` needs this one
                "POOLER_RESOLUTION": 10,  # the cells a side of the grid of "edges" and "fc"
                "MARGIN": 0.2,  # that grid reaches this share of the box's side past each edge
                "FC_DIM": 256,  # the width of the fully connected layers
                "BOXES_PER_IMAGE": 32,  # training boxes made from the true ones
                "PRED_BOXES_PER_IMAGE": 48,  # the most that are made from the detector's own
                "MIN_IOU": 0.4,  # the lowest IoU of either
                "LOSS_WEIGHT": 5.0,  # of the losses on the IoU
                "REGRESS_LOSS_WEIGHT": 0.25,  # of the losses on the better box
                "FEATURE_GRADIENT": 1.0,  # the share of the branch's gradient that reaches the backbone
                "COPY_IOU": 1.0,  # a candidate that overlaps a better one by more shares its judgement
            },
            # The rest is read by our commands only.
            "DATA": "",  # the dataset's path, in place of DATASETS
            "SPLITS": {"TRAIN": "", "TUNE": "", "REPORT": ""},  # of DATA; empty is train, val and test
            "CLASS_NAMES": [],  # the model's classes in its own order, and then any that it lacks
            "RENAMED_FROM": [],  # the checkpoint's own names, where CLASS_NAMES replaces them
            "WHITE_LEVEL": FULL_RANGE,  # the value of a 16-bit image that becomes white; 0 takes the data's
            "TILE": 0,  # detect in tiles of this side, in the image's pixels; 0 is none
            "FLIP": False,  # also detect in the mirror image
            "IMAGE_SIDE": 0,  # the usual long side of the training images; 0 is unknown
            "TUNED_ON": "",  # a hash of the weights that PIPELINE was tuned on
            "PRECISION": "float32",  # or "bfloat16", or "auto" for that where it is faster
            "FAST_CONV": False,  # channels-last memory, folded batch norms and Winograd's convolution
            "FREEZE_DETECTOR": False,  # train only the variance and IoU branches
            "SOLVER": {
                "OPTIMIZER": "SGD",  # or "AdamW"
                "BACKBONE_LR_FACTOR": 1.0,  # multiplies the learning rate of the ImageNet layers
                "IOU_LR_FACTOR": 1.0,  # multiplies the learning rate of the IoU branch
                "IOU_MUON": False,  # under AdamW, Muon updates the IoU branch's weight matrices
                "CLIP_NORM": 10.0,  # the largest norm of the whole gradient; 0 is no limit
                "DECAY_FROM": 0.6,  # the share of the run after which WarmupLinearLR falls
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
    regress = ours.IOU.ENABLED and ours.IOU.HEAD != "fc"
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
