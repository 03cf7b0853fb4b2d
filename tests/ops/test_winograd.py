import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from softer_iou.ops.onednn import compute_dtype
from softer_iou.ops.winograd import PackedConv3x3, conv3x3, transform_filter

small = st.integers(1, 11)


@given(st.sampled_from([2, 4]), st.integers(1, 3), small, small, small, small)
def test_values_and_gradients_equal_the_direct_convolution(tile, images, channels, filters, height, width):
    torch.manual_seed(0)
    shapes = [(images, channels, height, width), (filters, channels, 3, 3), (filters,)]
    x, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad = torch.randn(images, filters, height, width)
    ours, direct = conv3x3(x, transform_filter(weight, tile), bias), F.conv2d(x, weight, bias, padding=1)
    ours, direct = ([out, *torch.autograd.grad(out, inputs, grad)] for out in (ours, direct))
    torch.testing.assert_close(ours, direct, atol=5e-4, rtol=1e-4)


@pytest.mark.skipif(compute_dtype(torch.zeros(1)) is None, reason="needs oneDNN")
@given(st.sampled_from([2, 4]), st.integers(1, 3), small, small, st.integers(1, 70), st.integers(1, 70))
def test_packed_filters_give_the_direct_convolution_in_any_number_of_strips(
    tile, images, channels, filters, height, width
):
    torch.manual_seed(0)
    x, shortcut = (torch.randn(images, count, height, width) for count in (channels, filters))
    weight, bias = torch.randn(filters, channels, 3, 3), torch.randn(filters)
    direct = F.relu(F.conv2d(x, weight, bias, padding=1) + shortcut)
    torch.testing.assert_close(
        PackedConv3x3(weight, bias, tile)(x, True, shortcut), direct, atol=5e-4, rtol=1e-4
    )
