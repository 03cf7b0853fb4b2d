# The baseline with our IoU branch alone.
_BASE_: ../../softer_iou/configs/r18_baseline.yaml
OUTPUT_DIR: runs/iou_edges
MODEL:
  SOFTER_IOU:
    IOU:
      ENABLED: true
