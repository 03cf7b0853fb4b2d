# A detector small enough to train on a CPU. Give it a dataset with --data.
_BASE_: base_fpn.yaml
OUTPUT_DIR: runs/r18_cpu
INPUT:
  MIN_SIZE_TRAIN: [256, 288, 320]
  MAX_SIZE_TRAIN: 448
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 448
MODEL:
  WEIGHTS: timm://resnet18.tv_in1k
  BACKBONE:
    NAME: build_resnet_fine_fpn_backbone
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 128
  ANCHOR_GENERATOR:
    SIZES: [[32, 48], [72, 104], [150, 200], [270, 350]]
  RPN:
    IN_FEATURES: [p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 400
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TRAIN: 500
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    IN_FEATURES: [p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    FC_DIM: 512
  SOFTER_IOU:
    SOLVER:
      OPTIMIZER: AdamW
      BACKBONE_LR_FACTOR: 0.2
      IOU_LR_FACTOR: 8.0
      IOU_MUON: true
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0003
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupLinearLR
  WARMUP_ITERS: 150
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 500
