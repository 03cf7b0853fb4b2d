"""Training and running detectors. Needs Detectron2."""

from importlib.util import find_spec

from softer_iou.errors import UserError

if find_spec("detectron2") is None:
    raise UserError(
        "this needs Detectron2, which is not installed. Run `make env` in a checkout of softer-iou, or "
        "`conda install -c conda-forge detectron2 timm tensorboard`"
    )
