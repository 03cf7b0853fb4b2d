# --freeze-detector lays this schedule over the detector's own config.
MODEL:
  SOFTER_IOU:
    FREEZE_DETECTOR: true
    SOLVER:
      OPTIMIZER: AdamW
      IOU_LR_FACTOR: 2.0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupLinearLR
  WARMUP_ITERS: 50
  MAX_ITER: 1200
  CHECKPOINT_PERIOD: 400
