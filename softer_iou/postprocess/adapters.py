"""Other tools' results as the fields of `Detections`, and back. Each function takes one image.

Their types are read by their attributes, so a tool is imported only to build one of its objects.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.postprocess.fields import FIELDS, OPTIONAL_FIELDS, as_tensor

Fields = dict[str, Any]

# What travels under our own names, in the containers that take extra fields.
_EXTRAS = ("class_scores", *(name for name in OPTIONAL_FIELDS if FIELDS[name].stored))


def read(reader: Callable[[Any], Fields], result: Any) -> Fields:
    """`reader(result)`, with a UserError that says what it takes if `result` is something else."""
    try:
        return reader(result)
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(
            f"cannot read this {type(result).__name__} ({error!r}). Give one image's result or a list of"
            f" them, each of this kind: {reader.__doc__}"
        ) from error


def read_supervision(result: Any) -> Fields:
    """A `supervision.Detections` with `confidence`."""
    count = len(result.xyxy)
    scores = result.confidence if count else []
    classes = [0] * count if result.class_id is None else result.class_id
    return {"boxes": result.xyxy, "scores": scores, "classes": classes} | _extras(result.data)


def read_ultralytics(result: Any) -> Fields:
    """An Ultralytics `Results` with upright `boxes`, not oriented ones."""
    rows = as_tensor("boxes.data", result.boxes.data)  # a tracker puts its id between the box and the score
    fields = {"boxes": rows[:, :4], "scores": rows[:, -2], "classes": rows[:, -1]}
    return fields | _image_wh(result.orig_shape, len(rows))


def read_dict(result: Mapping[str, Any]) -> Fields:
    """A dict of `boxes`, `scores` and `labels`; transformers' `post_process_object_detection` gives them."""
    return {"boxes": result["boxes"], "scores": result["scores"], "classes": result["labels"]} | _extras(
        result
    )


def read_mmdetection(result: Any) -> Fields:
    """An MMDetection 3 `DetDataSample`, or its `pred_instances`."""
    instances = getattr(result, "pred_instances", result)
    boxes = getattr(instances.bboxes, "tensor", instances.bboxes)
    fields = {"boxes": boxes, "scores": instances.scores, "classes": instances.labels}
    extras = {name: getattr(instances, name) for name in _EXTRAS if hasattr(instances, name)}
    return fields | _image_wh(getattr(result, "ori_shape", None), len(boxes)) | extras


def read_detectron2(result: Any) -> Fields:
    """Detectron2's `Instances` with `pred_boxes`, or the dict in which a model returns them."""
    instances = result["instances"] if isinstance(result, Mapping) else result
    fields = {
        "boxes": instances.pred_boxes.tensor,
        "scores": instances.scores,
        "classes": instances.pred_classes,
    }
    return fields | _extras(instances.get_fields()) | _image_wh(instances.image_size, len(instances))


def to_supervision(columns: Mapping[str, Tensor], class_names: Sequence[str] | None) -> Any:
    """A `supervision.Detections` with copies of `columns`."""
    try:
        import supervision
    except ImportError as error:
        raise UserError("to_supervision needs that package: pip install supervision") from error
    _check_one_image(columns)
    arrays = {name: columns[name].numpy(force=True).copy() for name in columns.keys() - {"features"}}
    data = _extras(arrays)
    if class_names is not None:
        data["class_name"] = np.array(class_names, dtype=str)[arrays["classes"]]
    return supervision.Detections(
        arrays["boxes"], confidence=arrays["scores"], class_id=arrays["classes"], data=data
    )


def to_detectron2(columns: Mapping[str, Tensor], image_size: tuple[int, int]) -> Any:
    """Detectron2's `Instances` with copies of `columns`, since it clips and scales `Boxes` in place."""
    try:
        from detectron2.structures import Boxes, Instances
    except ImportError as error:
        raise UserError("to_detectron2 needs Detectron2; the README says how to install it") from error
    _check_one_image(columns)
    copies = {name: column.clone() for name, column in columns.items() if name != "image_wh"}
    stock = {
        "pred_boxes": Boxes(copies["boxes"]),
        "scores": copies["scores"],
        "pred_classes": copies["classes"],
    }
    return Instances(tuple(image_size), **stock, **_extras(copies))


def _extras(fields: Mapping[str, Any]) -> Fields:
    return {name: fields[name] for name in _EXTRAS if name in fields}


def _image_wh(height_and_width: Sequence[int] | None, count: int) -> Fields:
    if height_and_width is None:
        return {}
    return {"image_wh": np.tile(np.array(height_and_width[1::-1], np.float32), (count, 1))}


def _check_one_image(columns: Mapping[str, Tensor]) -> None:
    if (count := len(columns["images"].unique())) > 1:
        raise UserError(f"these detections are of {count} images: convert each entry of by_image(count)")
