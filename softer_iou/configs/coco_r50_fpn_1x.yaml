_BASE_: base_fpn.yaml
OUTPUT_DIR: runs/coco_r50_fpn_1x
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
SOLVER:
  STEPS: [60000, 80000]
  MAX_ITER: 90000
