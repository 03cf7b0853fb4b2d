# The KL loss alone, as published at CVPR.
_BASE_: absval.yaml
OUTPUT_DIR: runs/kl_log_var
MODEL:
  SOFTER_IOU:
    VARIANCE:
      FORM: log_var
      LOSS_WEIGHT: 1.0
