_BASE_: coco_r50_fpn_1x.yaml
OUTPUT_DIR: runs/coco_r101_fpn_3x
MODEL:
  WEIGHTS: timm://resnet101.tv_in1k
  RESNETS:
    DEPTH: 101
SOLVER:
  STEPS: [210000, 250000]
  MAX_ITER: 270000
