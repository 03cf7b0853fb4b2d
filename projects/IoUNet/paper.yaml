# The baseline with IoU-Net's head, loss, training boxes and post-processing, as published.
_BASE_: ../../softer_iou/configs/r18_baseline.yaml
OUTPUT_DIR: runs/iou_paper
MODEL:
  SOFTER_IOU:
    PIPELINE: iou_guided_nms | top(100) | refine(step_size=0.5)
    IOU:
      ENABLED: true
      HEAD: fc
      RECLASSIFY: false
      POOLER_RESOLUTION: 7
      MARGIN: 0.0
      FC_DIM: 1024
      BOXES_PER_IMAGE: 64
      PRED_BOXES_PER_IMAGE: 0
      MIN_IOU: 0.5
      LOSS_WEIGHT: 1.0
    SOLVER:
      IOU_LR_FACTOR: 1.0
