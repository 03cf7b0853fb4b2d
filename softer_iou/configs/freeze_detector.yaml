# --freeze-detector lays this schedule over the detector's own config.
MODEL:
  SOFTER_IOU:
    FREEZE_DETECTOR: true
    FAST_CONV: true
    IOU: # a config that has an IoU branch already keeps its own
      HEAD: bands
      BOXES_PER_IMAGE: 12
      COPY_IOU: 0.8
    SOLVER:
      OPTIMIZER: AdamW
      IOU_LR_FACTOR: 4.0
      IOU_MUON: true
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupLinearLR
  WARMUP_ITERS: 50
  MAX_ITER: 2400
  CHECKPOINT_PERIOD: 400
