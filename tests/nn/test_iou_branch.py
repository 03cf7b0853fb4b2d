import pytest
import torch

from softer_iou import Detections
from softer_iou.nn.band_head import BandHead, line_targets
from softer_iou.nn.bands import CELLS, FINE_CHANNELS, LINES, FineMap
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.nn.iou_heads import EdgeHead, FcHead
from softer_iou.nn.iou_samples import TrainingImage, jitter_boxes
from softer_iou.nn.pooler import PyramidPooler
from softer_iou.ops.geometry import paired_iou
from softer_iou.postprocess.branch_context import BranchContext, FeatureMaps

WH, SQUARE, ZERO = torch.tensor([50.0, 50]), torch.tensor([[10.0, 15, 40, 35]]), torch.tensor([0])
IMAGE = TrainingImage(WH, SQUARE, ZERO, SQUARE + 1, torch.tensor([0.9]), ZERO)


def make_branch(head="bands", **options):
    torch.manual_seed(0)
    pooler = PyramidPooler(10, [1.0])
    return IoUBranch(
        in_features=["map"], in_channels=2, pooler=pooler, num_classes=1, head=head, fc_dim=64, **options
    )


def picture():
    pixels = torch.zeros(1, 2, 50, 50)
    pixels[0, 0, 15:35, 10:40] = pixels[0, 1] = 1
    return pixels


@pytest.mark.parametrize("head", [FcHead, EdgeHead, BandHead])
def test_a_heads_loss_is_least_where_it_reports_the_true_iou(head):
    raw = torch.linspace(-3, 3, 601)
    losses = torch.stack([head.iou_loss(value, torch.tensor(0.85)) for value in raw])
    assert head.iou(raw[losses.argmin()]).item() == pytest.approx(0.85, abs=0.005)


@pytest.mark.parametrize("head", ["edges", "bands"])
def test_a_head_learns_to_move_boxes_onto_a_square(head):
    branch, features = make_branch(head, pred_boxes_per_image=0), {"map": picture()}
    optimizer = torch.optim.AdamW(branch.parameters(), 2e-3)
    for _ in range(100):
        optimizer.zero_grad()
        sum(branch.losses(features, [IMAGE]).values()).backward()
        optimizer.step()
    boxes, zeros = jitter_boxes(SQUARE, WH, 200, 0.6)
    fields = branch.describe(features, boxes, zeros, zeros, WH[None])
    before, after = paired_iou(boxes, SQUARE), paired_iou(fields["next_boxes"], SQUARE)
    assert after.mean() > 0.9 > 0.82 > before.mean()
    assert torch.stack([fields["pred_iou"], before]).corrcoef()[0, 1] > 0.8


@pytest.mark.parametrize("pooler_type", ["PrRoI", "ROIAlignV2"])
def test_each_band_runs_inwards_and_the_targets_name_the_line_of_the_true_edge(pooler_type):
    ramps = torch.zeros(1, FINE_CHANNELS, 200, 200)
    ramps[0, 1], ramps[0, 0] = torch.meshgrid(*[torch.arange(200) + 0.5] * 2, indexing="ij")
    box = torch.tensor([[40.0, 60, 160, 120]])
    bands = FineMap({"map": 2}, 1.0, pooler_type).pool_bands({"fine0": ramps}, box, ZERO, ZERO)
    assert bands.shape == (4, 1, LINES, CELLS, FINE_CHANNELS)
    places = torch.stack([bands[edge, 0, :, 0, edge % 2] for edge in range(4)])
    outermost_and_innermost = [[12.5, 67.5], [46.25, 73.75], [187.5, 132.5], [133.75, 106.25]]
    torch.testing.assert_close(places[:, [0, -1]], torch.tensor(outermost_and_innermost), atol=1e-3, rtol=0)
    weights = line_targets(torch.tensor([[1.0, -2, 0.5, -1]]))[0]
    torch.testing.assert_close(
        (weights * places).sum(1), torch.tensor([52.0, 48, 166, 114]), atol=1e-3, rtol=0
    )


def test_only_a_share_of_the_gradient_reaches_the_features_and_all_of_it_the_head():
    gradients = []
    for share in (1.0, 0.25):
        branch, pixels = make_branch(feature_gradient=share), picture().requires_grad_()
        sum(branch.losses({"map": pixels}, [IMAGE]).values()).backward()
        gradients.append((pixels.grad / share, branch.head.fc1.weight.grad))
    assert gradients[0][0].any()
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=1e-4)


def test_a_description_heeds_the_detectors_score_and_refinement_only_the_pixels():
    branch, features = make_branch(), {"map": picture()}
    context = BranchContext(branch, FeatureMaps(features, WH[None], WH[None]))
    twins = Detections(SQUARE.repeat(2, 1), [0.1, 0.9], [0, 0])
    assert context.describe(twins).pred_iou.diff().abs() > 1e-5
    by_pixels = branch.describe(features, SQUARE, ZERO, ZERO, WH[None])["pred_iou"]
    torch.testing.assert_close(context.predict_iou(SQUARE, ZERO, ZERO, SQUARE), by_pixels, atol=1e-6, rtol=0)


def test_the_second_class_score_ignores_a_batchs_padding():
    branch, padded = make_branch(), torch.full((1, 2, 64, 80), 9.0)
    padded[:, :, :50, :50], padded[:, 1, 50:] = picture(), -9
    alone, in_batch = (branch.describe({"map": m}, SQUARE, ZERO, ZERO, WH[None]) for m in (picture(), padded))
    torch.testing.assert_close(alone["next_scores"], in_batch["next_scores"], atol=1e-6, rtol=0)
