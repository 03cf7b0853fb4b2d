"""A stage that lives outside the package. Load it with `--plugin`, or import it."""

from softer_iou import Detections, register_stage


@register_stage(needs=["box_std"])
def drop_uncertain(detections: Detections, max_relative_std: float = 0.25) -> Detections:
    """Drop the boxes that have an edge whose σ is more than this share of their width or height."""
    sizes = (detections.boxes[:, 2:] - detections.boxes[:, :2]).repeat(1, 2)
    return detections[(detections.box_std <= max_relative_std * sizes).all(dim=1)]
