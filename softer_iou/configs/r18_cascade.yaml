# A plain Cascade R-CNN on the schedule of r18_cpu, to compare against.
_BASE_: r18_baseline.yaml
OUTPUT_DIR: runs/r18_cascade
MODEL:
  ROI_HEADS:
    NAME: SofterCascadeROIHeads
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: true
