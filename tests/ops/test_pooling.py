import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from softer_iou.ops import pooling, prroi_pool

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def slow_pool(features, box, size, samples=150):
    """The mean of the bilinear surface over a fine grid in each bin."""

    def hats(low, high, cells):
        points = low + (high - low) * (torch.arange(size * samples) + 0.5) / (size * samples)
        return (1 - (points[:, None] - torch.arange(cells)).abs()).clamp(min=0)

    surface = hats(box[1], box[3], features.shape[1]) @ features @ hats(box[0], box[2], features.shape[2]).T
    return surface.view(-1, size, samples, size, samples).mean((2, 4))


def random_rois(count, images, dtype=torch.float32):
    corner = torch.rand(count, 2, dtype=dtype) * 12 - 3
    index = torch.randint(images, (count, 1)).to(dtype)
    return torch.cat([index, corner, corner + 0.3 + torch.rand(count, 2, dtype=dtype) * 9], 1)


@pytest.mark.parametrize(
    ("ramp", "box", "expected"),
    [
        (False, (-0.5, 1, 0.5, 2), 0.875),
        (False, (-0.5, -0.5, 0.5, 0.5), 0.765625),
        (True, (0.3, 0.2, 2.9, 1.6), 10.6),
    ],
)
def test_values_worked_out_by_formula(ramp, box, expected):
    features = torch.arange(5.0) + 10 * torch.arange(4.0)[:, None] if ramp else torch.ones(4, 5)
    pooled = prroi_pool(features[None, None], torch.tensor([[0.0, *box]]), 1, aligned=False)
    assert pooled.item() == pytest.approx(expected)


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_equals_the_mean_of_the_surface(seed, size):
    torch.manual_seed(seed)
    features, rois = torch.randn(2, 3, 6, 9), random_rois(4, 2)
    expected = torch.stack([slow_pool(features[int(r[0])], r[1:] * 0.5 - 0.5, size) for r in rois])
    torch.testing.assert_close(prroi_pool(features, rois, size, 0.5), expected, atol=1e-3, rtol=0)


def test_roi_align_converges_to_it():
    torch.manual_seed(0)
    features, boxes = torch.randn(1, 4, 20, 20), [torch.tensor([[9.0, 10, 50, 61], [20, 21, 27, 30]])]
    expected = roi_align(features, boxes, (2, 3), 0.25, sampling_ratio=100, aligned=True)
    torch.testing.assert_close(prroi_pool(features, boxes, (2, 3), 0.25), expected, atol=1e-3, rtol=0)


@given(st.integers(0, 10**6), st.integers(0, 20), st.sampled_from([0, 1, 2]), st.booleans())
def test_our_roi_align_is_torchvisions(seed, count, ratio, aligned):
    torch.manual_seed(seed)
    features, rois, grad = (
        torch.randn(2, 3, 4, 9, requires_grad=True),
        random_rois(count, 2),
        torch.randn(count, 3, 2, 3),
    )
    rois[:1, 3] = rois[:1, 1]  # no width
    images = rois[:, 0].long()
    ours = pooling.roi_align_pyramid(
        [features], rois[:, 1:], images, 0 * images, (2, 3), [0.7], ratio, aligned
    )
    theirs = roi_align(features, rois, (2, 3), 0.7, ratio, aligned)
    results = [(each, *torch.autograd.grad(each, features, grad)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_gradients_of_features_and_boxes():
    torch.manual_seed(0)
    features, rois = torch.randn(2, 3, 5, 6, dtype=torch.float64), random_rois(5, 2, torch.float64)

    def pool(features, boxes):
        return prroi_pool(features, torch.cat([rois[:, :1], boxes], 1), (2, 3), 0.7)

    assert torch.autograd.gradcheck(pool, (features.requires_grad_(), rois[:, 1:].clone().requires_grad_()))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("count", [0, 30])
def test_plain_torch_path_agrees_with_the_cpu_kernels(device, count, monkeypatch):
    torch.manual_seed(0)
    maps, rois = [torch.randn(2, 5, 9, 11), torch.randn(2, 5, 4, 6)], random_rois(count, 2)
    levels, grad = torch.randint(2, (count,)), torch.randn(count, 5, 3, 2)

    def run(device):
        boxes, *features = (t.to(device).clone().requires_grad_() for t in (rois[:, 1:], *maps))
        images = rois[:, 0].long().to(device)
        pooled = pooling.prroi_pool_pyramid(features, boxes, images, levels.to(device), (3, 2), [1, 0.5])
        assert pooled.device.type == device
        return [t.cpu() for t in (pooled, *torch.autograd.grad(pooled, (boxes, *features), grad.to(device)))]

    def plain(images, levels, *rest):
        ys, xs = pooling.Taps(*rest[:3]), pooling.Taps(*rest[3:6])
        cells = ys.length.sum(1) * xs.length.sum(1)
        loads = [int(n) for level in (0, 1) for n in ((levels == level).sum(), cells[levels == level].sum())]
        return pooling.contract(images, levels, ys, xs, rest[6:], loads)

    expected = run("cpu")
    monkeypatch.setattr(pooling.CpuContraction, "apply", plain)
    torch.testing.assert_close(run(device), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(
    ("count", "channels", "dtype", "layout"),
    [
        (0, 5, torch.float32, torch.contiguous_format),
        (60, 5, torch.float32, torch.contiguous_format),
        (60, 300, torch.float32, torch.channels_last),
        (60, 32, torch.bfloat16, torch.channels_last),
        (60, 32, torch.float16, torch.channels_last),
    ],
)
def test_a_gpu_pools_fixed_boxes_as_the_cpu_does(triton, count, channels, dtype, layout, monkeypatch):
    if triton and not pooling.has_triton():
        pytest.skip("needs Triton")
    monkeypatch.setattr(pooling, "has_triton", lambda: triton)
    torch.manual_seed(0)
    maps = [torch.randn(2, channels, *size).to(dtype, memory_format=layout) for size in [(9, 11), (1, 6)]]
    rois, levels = random_rois(count, 2), torch.randint(2, (count,))
    rois[:3, 1:] = torch.tensor([[2, 2, 2, 4], [4, 4, 1, 1], [-1e9, -1e9, -1e8, -1e8]])[:count]
    grad = torch.randn(count, channels, 3, 2).to(dtype)

    def run(device):
        boxes, images, on = (t.to(device) for t in (rois[:, 1:], rois[:, 0].long(), levels))
        features = [level.to(device).requires_grad_() for level in maps]
        pooled = pooling.prroi_pool_pyramid(features, boxes, images, on, (3, 2), [1, 0.5])
        return [t.cpu() for t in (pooled, *torch.autograd.grad(pooled, features, grad.to(device)))]

    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(run("cuda"), run("cpu"), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("box", [(2, 2, 2, 4), (4, 4, 1, 1), (50, 50, 60, 60), (-1e9, -1e9, -1e8, -1e8)])
def test_empty_inverted_and_distant_boxes_give_zero_and_no_gradient(box):
    rois = torch.tensor([[0.0, *box]], requires_grad=True)
    pooled = prroi_pool(torch.ones(1, 2, 6, 6), rois, 2)
    pooled.sum().backward()
    assert not pooled.any() and not rois.grad.any()


def test_half_precision_features_keep_float32_geometry():
    features, rois = torch.randn(1, 2, 4, 600).bfloat16(), torch.tensor([[0, 513.3, 1, 515.1, 3]])
    assert torch.equal(prroi_pool(features, rois, 2), prroi_pool(features.float(), rois, 2).bfloat16())


@pytest.mark.parametrize("roi", [[1, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, 0, 0, torch.nan, 1], [0, 0, 1, 1]])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_bad_rois_are_refused(roi, device):
    with pytest.raises(ValueError, match="rois must"):
        prroi_pool(torch.ones(1, 1, 3, 3).to(device), torch.tensor([roi]).float().to(device), 2)
