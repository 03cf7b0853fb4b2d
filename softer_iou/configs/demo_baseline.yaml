# The demo's detector without our branches: a plain Faster R-CNN with NMS.
_BASE_: demo.yaml
OUTPUT_DIR: runs/demo_baseline
MODEL:
  SOFTER_IOU:
    BOX_ENCODING: center
    VARIANCE:
      ENABLED: false
    IOU:
      ENABLED: false
