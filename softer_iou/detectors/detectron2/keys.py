"""Every Detectron2 setting: what honours it, and the values that are refused.

A value is refused only for the jobs whose result it would change, so a training key never blocks inference.
"""

from collections.abc import Callable
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode

from softer_iou.errors import UserError
from softer_iou.modeling import imagenet
from softer_iou.training.run_folder import flatten

# Keys that Detectron2's main branch dumps and its v0.6 tag lacks, with their defaults.
MAIN_ONLY: dict[str, Any] = {
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
}

# A name that ends in a dot stands for its whole section.
HONOURED_BY: dict[str, str] = {
    "Detectron2's own code, or ours where tests hold it to the same result": """
        MODEL.PIXEL_MEAN MODEL.PIXEL_STD MODEL.BACKBONE. MODEL.FPN. MODEL.RESNETS. MODEL.ANCHOR_GENERATOR.
        MODEL.PROPOSAL_GENERATOR. MODEL.RPN. MODEL.ROI_HEADS. MODEL.ROI_BOX_HEAD. MODEL.ROI_BOX_CASCADE_HEAD.
        MODEL.ROI_MASK_HEAD. MODEL.ROI_KEYPOINT_HEAD. MODEL.RETINANET.""",
    "our code in its place": """
        MODEL.DEVICE MODEL.WEIGHTS MODEL.META_ARCHITECTURE MODEL.LOAD_PROPOSALS MODEL.MASK_ON
        MODEL.KEYPOINT_ON MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE
        INPUT.MIN_SIZE_TRAIN INPUT.MIN_SIZE_TRAIN_SAMPLING INPUT.MAX_SIZE_TRAIN INPUT.MIN_SIZE_TEST
        INPUT.MAX_SIZE_TEST INPUT.RANDOM_FLIP INPUT.FORMAT INPUT.MASK_FORMAT INPUT.CROP.ENABLED
        INPUT.CROP.TYPE INPUT.CROP.SIZE
        DATASETS.TRAIN DATASETS.TEST DATALOADER.NUM_WORKERS DATALOADER.ASPECT_RATIO_GROUPING
        DATALOADER.SAMPLER_TRAIN DATALOADER.REPEAT_THRESHOLD DATALOADER.REPEAT_SQRT
        DATALOADER.FILTER_EMPTY_ANNOTATIONS SOLVER.LR_SCHEDULER_NAME SOLVER.MAX_ITER SOLVER.BASE_LR
        SOLVER.BASE_LR_END SOLVER.MOMENTUM SOLVER.NESTEROV SOLVER.WEIGHT_DECAY SOLVER.WEIGHT_DECAY_NORM
        SOLVER.WEIGHT_DECAY_BIAS SOLVER.BIAS_LR_FACTOR SOLVER.GAMMA SOLVER.STEPS SOLVER.NUM_DECAYS
        SOLVER.WARMUP_FACTOR SOLVER.WARMUP_ITERS SOLVER.WARMUP_METHOD SOLVER.RESCALE_INTERVAL
        SOLVER.CHECKPOINT_PERIOD SOLVER.IMS_PER_BATCH SOLVER.REFERENCE_WORLD_SIZE SOLVER.AMP.ENABLED
        SOLVER.CLIP_GRADIENTS.ENABLED SOLVER.CLIP_GRADIENTS.CLIP_TYPE SOLVER.CLIP_GRADIENTS.CLIP_VALUE
        SOLVER.CLIP_GRADIENTS.NORM_TYPE TEST.EVAL_PERIOD TEST.KEYPOINT_OKS_SIGMAS TEST.DETECTIONS_PER_IMAGE
        OUTPUT_DIR SEED CUDNN_BENCHMARK FLOAT32_PRECISION VIS_PERIOD""",
    "nothing, so any but the neutral value is refused": """
        VERSION TEST.AUG.ENABLED TEST.PRECISE_BN.ENABLED TEST.EXPECTED_RESULTS
        MODEL.ROI_BOX_HEAD.USE_FED_LOSS""",
    "nothing, since only what is refused reads it": """
        MODEL.SEM_SEG_HEAD. MODEL.PANOPTIC_FPN. DATASETS.PROPOSAL_FILES_TRAIN DATASETS.PROPOSAL_FILES_TEST
        DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST TEST.AUG.
        TEST.PRECISE_BN. MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES
        GLOBAL.""",
}


class Job(Flag):
    """What is about to be done with a config."""

    ANY = auto()
    SCORING = auto()
    TRAINING = auto()
    TRAINING_BOX_HEAD = auto()  # that of an R-CNN which is not frozen
    TRAINING_KL_LOSS = auto()  # in place of such a head's box loss
    TRAINING_CORNERS = auto()
    TRAINING_BATCH_NORM = auto()
    STARTING_FROM_TIMM = auto()


class Rule(NamedTuple):
    """Each of `keys` must pass `test` for `job`; `wanted` says how, after "it must be"."""

    job: Job
    keys: str
    test: Callable[[Any], Any]
    wanted: str


def _one_of(job: Job, keys: str, *choices: Any, why: str = "") -> Rule:
    return Rule(job, keys, choices.__contains__, " or ".join(map(repr, choices)) + why)


def _within(job: Job, keys: str, low: float, high: float = np.inf) -> Rule:
    def test(value: Any) -> bool:
        numbers = value if isinstance(value, list | tuple) else [value]
        return all(type(number) in (int, float) and low <= number <= high for number in numbers)

    return Rule(job, keys, test, f"at least {low}" if high == np.inf else f"from {low} to {high}")


def _near(key: str, wanted: tuple[float, ...]) -> Rule:
    scaled = [round(255 * each, 3) for each in wanted]
    return Rule(
        Job.STARTING_FROM_TIMM,
        key,
        lambda value: len(value) == 3 and np.allclose(value, scaled, atol=0.1),
        f"{scaled}{_FOR_TIMM}",
    )


_FOR_TIMM = " for timm's weights"
_KL = ", since the KL loss replaces the box loss; or set MODEL.SOFTER_IOU.VARIANCE.ENABLED False"
_BOX_HEAD = "MODEL.ROI_BOX_HEAD"
RULES = (
    _one_of(Job.ANY, "VERSION", 2),
    _one_of(Job.ANY, "INPUT.FORMAT", "RGB", "BGR"),
    _one_of(Job.ANY, "FLOAT32_PRECISION", "", "highest", "high", "medium"),
    _one_of(Job.ANY, "MODEL.SOFTER_IOU.PRECISION", "auto", "float32", "bfloat16"),
    _within(Job.ANY, "INPUT.MIN_SIZE_TEST MODEL.SOFTER_IOU.LEFT_OUT_CLASSES", 0),
    _within(Job.ANY, "INPUT.MAX_SIZE_TEST MODEL.RPN.PRE_NMS_TOPK_TEST MODEL.RPN.POST_NMS_TOPK_TEST", 1),
    _within(Job.ANY, "MODEL.RETINANET.TOPK_CANDIDATES_TEST", 1),
    _within(Job.ANY, "MODEL.PIXEL_STD", 1e-6),
    _within(Job.ANY, "MODEL.ROI_HEADS.SCORE_THRESH_TEST MODEL.RETINANET.SCORE_THRESH_TEST", 0, 1),
    _within(Job.ANY, "MODEL.RPN.NMS_THRESH", 0, 1),
    _within(Job.ANY, "MODEL.SOFTER_IOU.WHITE_LEVEL", 0, 65535),
    _one_of(Job.SCORING, "TEST.AUG.ENABLED", False, why=", since we score one pass of the network"),
    _one_of(Job.SCORING, "TEST.EXPECTED_RESULTS", [], why="; read inference/metrics.json instead"),
    _within(Job.SCORING, "TEST.KEYPOINT_OKS_SIGMAS", 1e-6),
    _one_of(Job.TRAINING, "INPUT.RANDOM_FLIP", "horizontal", "vertical", "none"),
    _one_of(Job.TRAINING, "INPUT.MIN_SIZE_TRAIN_SAMPLING", "choice", "range"),
    _one_of(Job.TRAINING, "INPUT.MASK_FORMAT", "polygon", "bitmask"),
    _one_of(Job.TRAINING, "INPUT.CROP.TYPE", "relative", "relative_range", "absolute", "absolute_range"),
    Rule(Job.TRAINING, "INPUT.CROP.SIZE", lambda size: len(size) == 2, "two numbers"),
    Rule(Job.TRAINING, "INPUT.MIN_SIZE_TRAIN", len, "one size or more"),
    _one_of(Job.TRAINING, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "RepeatFactorTrainingSampler"),
    _one_of(
        Job.TRAINING,
        "SOLVER.LR_SCHEDULER_NAME",
        *("WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR", "WarmupLinearLR"),
    ),
    _one_of(Job.TRAINING, "SOLVER.WARMUP_METHOD", "linear", "constant"),
    _one_of(Job.TRAINING, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "value", "norm"),
    _one_of(Job.TRAINING, "MODEL.SOFTER_IOU.SOLVER.OPTIMIZER", "SGD", "AdamW"),
    _within(Job.TRAINING, "SOLVER.MAX_ITER SOLVER.IMS_PER_BATCH INPUT.MAX_SIZE_TRAIN", 1),
    _within(Job.TRAINING, "MODEL.RPN.BATCH_SIZE_PER_IMAGE MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 1),
    _within(Job.TRAINING, "MODEL.RPN.PRE_NMS_TOPK_TRAIN MODEL.RPN.POST_NMS_TOPK_TRAIN", 1),
    _within(
        Job.TRAINING, "SOLVER.BASE_LR SOLVER.BASE_LR_END SOLVER.WEIGHT_DECAY SOLVER.GAMMA SOLVER.STEPS", 0
    ),
    _within(Job.TRAINING, "SOLVER.WARMUP_ITERS SOLVER.WARMUP_FACTOR SOLVER.REFERENCE_WORLD_SIZE", 0),
    _within(Job.TRAINING, "SOLVER.NUM_DECAYS INPUT.MIN_SIZE_TRAIN INPUT.CROP.SIZE DATALOADER.NUM_WORKERS", 0),
    _within(Job.TRAINING, "MODEL.RPN.POSITIVE_FRACTION MODEL.ROI_HEADS.POSITIVE_FRACTION", 0, 1),
    _within(
        Job.TRAINING, "SOLVER.MOMENTUM DATALOADER.REPEAT_THRESHOLD MODEL.SOFTER_IOU.SOLVER.DECAY_FROM", 0, 1
    ),
    _one_of(
        Job.TRAINING_BOX_HEAD,
        f"{_BOX_HEAD}.USE_FED_LOSS {_BOX_HEAD}.USE_SIGMOID_CE",
        False,
        why=" to train the detector; such a model can be run, or trained with --freeze-detector",
    ),
    _one_of(Job.TRAINING_KL_LOSS, f"{_BOX_HEAD}.BBOX_REG_LOSS_TYPE", "smooth_l1", why=_KL),
    _one_of(Job.TRAINING_KL_LOSS, f"{_BOX_HEAD}.SMOOTH_L1_BETA", 0.0, why=_KL),
    _one_of(
        Job.TRAINING_CORNERS,
        f"{_BOX_HEAD}.BBOX_REG_WEIGHTS",
        (10, 10, 5, 5),
        why=", since corner deltas have their own scale; or set MODEL.SOFTER_IOU.BOX_ENCODING center",
    ),
    _one_of(
        Job.TRAINING_BATCH_NORM, "TEST.PRECISE_BN.ENABLED", False, why=": we keep the running statistics"
    ),
    _one_of(Job.STARTING_FROM_TIMM, "INPUT.FORMAT", "RGB", why=_FOR_TIMM),
    _one_of(Job.STARTING_FROM_TIMM, "MODEL.RESNETS.STRIDE_IN_1X1", False, why=_FOR_TIMM),
    _near("MODEL.PIXEL_MEAN", imagenet.MEAN),
    _near("MODEL.PIXEL_STD", imagenet.STD),
)


def check_settings(cfg: CfgNode, job: Job) -> None:
    """Raise one `UserError` that names every setting which `job` cannot honour."""
    values = MAIN_ONLY | dict(flatten(cfg))
    problems = [
        f"{key} is {values[key]!r:.80}, and must be {rule.wanted}"
        for rule in RULES
        for key in rule.keys.split()
        if rule.job in job and not rule.test(values[key])
    ]
    if problems:
        raise UserError(". ".join(problems))


def training_job(cfg: CfgNode, resumed: bool) -> Job:
    """All that training by `cfg` involves, but for batch norms, which only the built model shows."""
    added, job = cfg.MODEL.SOFTER_IOU, Job.TRAINING
    if cfg.MODEL.WEIGHTS.startswith(imagenet.PREFIX) and not resumed:
        job |= Job.STARTING_FROM_TIMM
    if added.FREEZE_DETECTOR or cfg.MODEL.META_ARCHITECTURE != "GeneralizedRCNN":
        return job
    if cfg.MODEL.ROI_HEADS.NAME == "SofterROIHeads" and added.VARIANCE.ENABLED:
        job |= Job.TRAINING_KL_LOSS
    if cfg.MODEL.ROI_HEADS.NAME == "SofterROIHeads" and added.BOX_ENCODING == "corners":
        job |= Job.TRAINING_CORNERS
    return job | Job.TRAINING_BOX_HEAD
