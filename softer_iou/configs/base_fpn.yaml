# Faster R-CNN FPN with both branches, from ImageNet weights as timm publishes them.
VERSION: 2
SEED: 0
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res2, res3, res4, res5]
    STRIDE_IN_1X1: false
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  PROPOSAL_GENERATOR:
    NAME: SofterRPN
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS:
    NAME: SofterROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    POOLER_TYPE: PrRoI
  ROI_MASK_HEAD:
    NUM_CONV: 4
  SOFTER_IOU:
    PRECISION: auto
    FAST_CONV: true
    IOU:
      HEAD: bands
      BOXES_PER_IMAGE: 12
      COPY_IOU: 0.8
      FEATURE_GRADIENT: 0.3
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
