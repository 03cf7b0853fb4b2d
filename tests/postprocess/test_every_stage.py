"""What every registered stage owes its users. A new entry in the registry is tested here unasked."""

import tracemalloc
from dataclasses import dataclass

import pytest
import torch
from ops.oracles import scene

from softer_iou import Detections, Pipeline, UserError
from softer_iou.postprocess import STAGES

BUILT_IN = {name: stage for name, stage in STAGES.items() if stage.function.__module__.endswith(".stages")}
every_stage = pytest.mark.parametrize("name", BUILT_IN)
# Set so that each removes a duplicate outright, where it would otherwise only lower its score.
every_suppressor = pytest.mark.parametrize(
    "call",
    [
        f"{name}({'min_score=0.4, ' * ('min_score' in stage.settings.parameters)}{{}})"
        for name, stage in BUILT_IN.items()
        if stage.suppresses
    ],
)
NAN = float("nan")


@dataclass
class Slope:
    """A network whose predicted IoU rises with x2."""

    input_scale: torch.Tensor
    image_sizes: torch.Tensor

    def predict_iou(self, boxes, classes, images, start_boxes):
        return 0.5 + (boxes[:, 2] - start_boxes[:, 2]) / 100


def run(spec, detections):
    ones = torch.ones(3, 2, device=detections.boxes.device)
    return Pipeline(spec)(detections, Slope(ones, ones * 1e5))


def complete(boxes, scores, classes=None, images=None):
    """Detections with every optional field; `features` numbers the rows."""
    d = Detections(boxes, scores, [0] * len(scores) if classes is None else classes, images=images)
    q, std = d.scores.nan_to_num(0.5).sqrt(), 1 + d.boxes.nan_to_num(0, 0, 0).abs() % 3
    second = {"next_boxes": d.boxes + 1, "next_std": std / 2, "next_iou": q * 0.9, "next_scores": q}
    return d.replace(box_std=std, pred_iou=q, features=torch.arange(len(d)), **second)


def batch():
    return complete(*scene(900, num_classes=3), images=torch.arange(900) % 3)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.columns(), expected.columns(), rtol=0, atol=0)


@every_stage
def test_no_boxes_give_no_boxes_with_every_field(name):
    assert_same(run(name, complete([], [])), complete([], []))


@every_stage
def test_the_input_is_unchanged_and_the_output_in_order(name):
    d = batch()
    result = run(name, d)
    assert_same(d, batch())
    order = list(zip(result.images.tolist(), (-result.scores).tolist(), strict=True))
    assert order and order == sorted(order)
    assert torch.equal(result.class_scores, d.scores[result.features])


@every_stage
def test_an_image_gets_the_same_bits_alone_and_among_others(name):
    spec, d = f"calibrate(power=0.7) | rescore(1.3) | {name} | soft_nms | variance_vote", batch()
    assert_same(run(spec, d), Detections.cat([run(spec, d[d.images == image]) for image in range(3)]))


@every_stage
@pytest.mark.parametrize("shape", ["{} | score_vote", "soft_nms | {}", "{}"])
def test_bringing_top_forward_changes_nothing(name, shape):
    spec, d = (
        shape.format(name),
        complete(*scene(900, layout="grid", num_classes=2), images=torch.arange(900) % 3),
    )
    assert_same(run(f"{spec} | top(20)", d), run("top(20)", run(spec, d)))


@every_stage
@pytest.mark.parametrize(
    ("box", "score"), [((NAN, 0, 9, 9), 1), ((0, 0, float("inf"), 9), 1), ((0, 0, 10, 10), NAN)]
)
def test_a_row_that_is_not_finite_is_dropped_and_disturbs_nothing(name, box, score):
    d = complete([(0, 0, 10, 10), box, (1, 1, 10, 10), (50, 50, 60, 60)], [0.9, score, 0.8, 0.7])
    assert_same(run(f"{name} | variance_vote", d), run(f"{name} | variance_vote", d[[0, 2, 3]]))


@every_stage
def test_inverted_boxes_and_points_overlap_nothing(name):
    d = complete(
        [(0, 0, 3, 3), (2, 1, 1, 2), (5, 5, 5, 5), (5, 5, 5, 5), (3, 3, 0, 0)], [0.9, 0.8, 0.7, 0.6, 0.5]
    )
    assert_same(run(name, d), Detections.cat([run(name, d[row]) for row in range(5)]))
    assert len(run(name, d)) == 5


@every_stage
@pytest.mark.parametrize("std", [0, float("inf")])
def test_extreme_std_gives_finite_boxes(name, std):
    d = batch()
    d = d.replace(box_std=torch.full_like(d.box_std, std))
    assert len(run(f"{name} | variance_vote", d)) == len(run(name, d)) > 0  # other rows would be dropped


@pytest.mark.parametrize(
    ("name", "need"), [(name, need) for name in BUILT_IN for need in BUILT_IN[name].needs]
)
def test_a_missing_head_is_named_before_any_work(name, need, monkeypatch):
    monkeypatch.setattr("softer_iou.postprocess.pipeline._run", None)
    d = batch() if need == "context" else batch().replace(**{need: None})
    with pytest.raises(
        UserError, match=f"'{name}' needs .*{'variance' if need == 'box_std' else 'IoU'} head"
    ):
        Pipeline(f"nms | {name}")(d)


@every_stage
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_come_back_on_the_gpu(name):
    result = run(f"nms | {name}", batch().to("cuda"))
    assert all(column.is_cuda for column in result.columns().values())
    torch.testing.assert_close(result.to("cpu").columns(), run(f"nms | {name}", batch()).columns())


@every_suppressor
@pytest.mark.parametrize(
    ("boxes", "scores", "classes", "agnostic", "survivors"),
    [
        (torch.tensor([[0, 0, 256, 256]] * 2, dtype=torch.float16), [0.9, 0.8], [0, 0], False, [0]),
        (torch.tensor([[0, 0, 256, 256]] * 2, dtype=torch.bfloat16), [0.9, 0.8], [0, 0], False, [0]),
        ([(0, 0, 10, 10), (-11, -11, -1, -1)], [0.9, 0.8], [0, 1], False, [0, 1]),
        ([(0, 0, 10, 10)] * 2, [0.9, 0.8], [50_000_000, 50_000_001], False, [0, 1]),
        ([(0, 0, 10, 10)] * 2, [0.8, 0.9], [0, 1], True, [1]),
        ([(0.1, 0, 10, 10), (0, 0, 10, 10), (0, 0.1, 10, 10)], [1, 1, 1], [0, 0, 0], False, [0]),
        ([(7, 0, 12, 63), (7, 0, 12, 65)], [0, 1], [0, 0], False, [1]),
    ],
)
def test_who_survives(call, boxes, scores, classes, agnostic, survivors):
    spec = call.format(f"iou_threshold=0.3, agnostic={agnostic}")
    assert run(spec, complete(boxes, scores, classes)).features.tolist() == survivors


@every_suppressor
def test_200_000_candidates_take_memory_in_proportion(call):
    spec, d = f"{call.format('')} | variance_vote", complete(*scene(200_000, layout="scattered")[:2])
    run(spec, d[:10])  # compiles
    tracemalloc.start()
    first = run(spec, d)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10 * len(d) < peak < 400 * len(d)
    assert len(first) > 100_000
    assert_same(run(f"{spec} | top(100)", d), first[:100])
