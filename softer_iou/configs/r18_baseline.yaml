# r18_cpu without our branches: a plain Faster R-CNN with NMS, to compare against.
_BASE_: r18_cpu.yaml
OUTPUT_DIR: runs/r18_baseline
MODEL:
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  SOFTER_IOU:
    BOX_ENCODING: center
    VARIANCE:
      ENABLED: false
    IOU:
      ENABLED: false
      FEATURE_GRADIENT: 1.0 # this and the next two are for the published recipes that build on this file
      COPY_IOU: 1.0
    SOLVER:
      IOU_MUON: false
