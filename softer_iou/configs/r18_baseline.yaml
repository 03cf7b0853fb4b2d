# r18_cpu without our branches: a plain Faster R-CNN with NMS, to compare against.
_BASE_: r18_cpu.yaml
OUTPUT_DIR: runs/r18_baseline
MODEL:
  SOFTER_IOU:
    BOX_ENCODING: center
    VARIANCE:
      ENABLED: false
    IOU:
      ENABLED: false
