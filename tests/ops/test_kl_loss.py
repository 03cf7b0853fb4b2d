import math

import pytest
import torch

from softer_iou.ops import kl_loss


@pytest.mark.parametrize(
    ("error", "z", "options", "expected"),
    [
        (0.5, -2.0, {"floor": 0}, 2 * 0.125 - 0.5 * math.log(2.0001)),
        (-3.0, 1.0, {}, 1.25 * 2.5 - 0.5 * math.log(1.2501)),
        (0.5, -1.0, {"form": "log_var"}, math.e * 0.125 - 0.5),
        (2.0, 2.0, {"form": "log_var"}, math.exp(-2) * 1.5 + 1),
    ],
)
def test_formulas(error, z, options, expected):
    assert kl_loss(torch.tensor(error), torch.tensor(z), **options).item() == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("form", ["absval", "log_var"])
def test_gradients(form):
    torch.manual_seed(0)
    inputs = [torch.randn(20, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(lambda error, z: kl_loss(error, z, form), inputs)


@pytest.mark.parametrize("form", ["absval", "log_var"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_stays_finite_and_bounded_below(form, dtype):
    z = torch.tensor([0, 1e-6, 6e4, -6e4] * 2, dtype=dtype, requires_grad=True)
    loss = kl_loss(torch.tensor([0.0] * 4 + [300.0] * 4, dtype=dtype), z, form)
    loss.sum().backward()
    assert (
        loss.dtype == torch.float32 and loss.isfinite().all() and z.grad.isfinite().all() and loss.min() > -5
    )
