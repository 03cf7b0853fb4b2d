"""Moving boxes uphill on their predicted IoU."""

from collections.abc import Callable

import torch
from torch import Tensor

from softer_iou.ops.settings import check_settings

_SETTLED = 0.001  # a box stops once a step changes its predicted IoU by less than this,
_OVERSHOT = -0.01  # or lowers it by more than this


def refine(
    boxes: Tensor,
    predict_iou: Callable[[Tensor, Tensor], Tensor],
    steps: int = 5,
    step_size: float = 2.0,
    *,
    scale: Tensor | None = None,
    bounds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Optimization-based refinement (Jiang et al. 2018). Returns the best boxes seen, and their q.

    A step adds `step_size` · ∂q/∂box · (w, h, w, h), all measured in the network's input pixels. A box stops
    when q settles or falls, or when its next step is not finite or would invert it. No box ends with a lower
    q than it began with. It also works under `no_grad` and `inference_mode`, and leaves no gradient behind.

    Args:
        boxes: (n, 4) x1, y1, x2, y2.
        predict_iou: `(boxes, rows) -> q`, differentiable in `boxes`, which are the current places of the
            rows `rows` (int64). It is called at most `steps` + 1 times, on the rows that still move.
        scale: (n, 2) input pixels per pixel of `boxes`, x then y; by default 1.
        bounds: (n, 2) width and height of each box's image, to which steps are clipped; by default none.
    """
    check_settings(steps=steps, step_size=step_size)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"boxes must have shape (n, 4), not {tuple(boxes.shape)}")
    with torch.inference_mode(False):
        best = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32), copy=True)
        best_q = best.new_zeros(len(best))
        current, rows, previous = best.clone(), torch.arange(len(best), device=best.device), best_q
        for step in range(steps + 1):
            if not len(rows):
                break
            q, gradient = _evaluate(predict_iou, current, rows, with_gradient=step < steps)
            better = (q > best_q[rows]) | (step == 0)
            best[rows] = torch.where(better[:, None], current, best[rows])
            best_q[rows] = torch.where(better, q, best_q[rows])
            if gradient is None:
                break
            # In input pixels the gradient is divided by the scale and the size multiplied by it, which
            # cancels; the step then comes back to our pixels.
            reach = step_size * (current[:, 2:] - current[:, :2]) / (1 if scale is None else scale[rows])
            current = current + gradient * reach.repeat(1, 2)
            moving = current.isfinite().all(dim=1)
            if bounds is not None:
                current = current.clamp(min=0).minimum(bounds[rows].repeat(1, 2))
            moving &= (current[:, 2:] > current[:, :2]).all(dim=1)
            if step:
                moving &= ((q - previous).abs() >= _SETTLED) & (q - previous >= _OVERSHOT)
            still = moving.nonzero()[:, 0]
            current, rows, previous = current[still].to(best.dtype), rows[still], q[still]
    return best, best_q


def _evaluate(
    predict_iou: Callable[[Tensor, Tensor], Tensor], boxes: Tensor, rows: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    with torch.set_grad_enabled(with_gradient):
        boxes = boxes.detach().requires_grad_(with_gradient)
        q = predict_iou(boxes, rows)
        gradient = torch.autograd.grad(q.sum(), boxes)[0] if with_gradient else None
    return q.detach().to(boxes.dtype), gradient
