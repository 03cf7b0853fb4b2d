# The KL loss alone, in the AbsVal form of the paper's first version, with our floor.
_BASE_: ../../softer_iou/configs/r18_cpu.yaml
OUTPUT_DIR: runs/kl_absval
MODEL:
  SOFTER_IOU:
    IOU:
      ENABLED: false
