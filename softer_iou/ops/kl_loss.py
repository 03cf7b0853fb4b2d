"""The KL loss of He et al. (2019), in its two published forms."""

import torch
import torch.nn.functional as F
from torch import Tensor

FORMS = ("absval", "log_var")
# The loss is unbounded below as the error goes to 0, so 1/σ² is bounded: σ stays within 0.01 to 100.
_MAX_LOG_PRECISION = 9.2


def precision(z: Tensor, form: str = "absval", floor: float = 0.25) -> Tensor:
    """1/σ² from a variance branch's output: |z| + floor for "absval", exp(-z) for "log_var"."""
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    if form == "absval":
        return (z.abs() + floor).clamp(max=1e4)
    if form == "log_var":
        return (-z).clamp(-_MAX_LOG_PRECISION, _MAX_LOG_PRECISION).exp()
    raise ValueError(f"form must be one of {FORMS}, not {form!r}")


def kl_loss(error: Tensor, z: Tensor, form: str = "absval", floor: float = 0.25) -> Tensor:
    """Elementwise α·smooth_l1(error) - ½·ln α, with α = `precision(z, form, floor)`.

    It is computed in float32 or better and may be negative. "absval" adds 1e-4 inside the logarithm, as
    published; `floor=0` gives the published loss, whose gradient spikes where z crosses zero.
    """
    alpha = precision(z, form, floor)
    error = error.to(alpha.dtype)
    distance = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
    return alpha * distance - 0.5 * (alpha + 1e-4 if form == "absval" else alpha).log()
