"""What every registered stage owes its users. A new entry in the registry is tested here unasked."""

import tracemalloc
from dataclasses import dataclass

import pytest
import torch
from correctors import write_corrector
from ops.oracles import scene

from softer_iou import Detections, Pipeline, UserError
from softer_iou.postprocess import STAGES
from softer_iou.postprocess.learned.remover import NETWORKS, Remover

# The stages for several sources drop fields, and have test_merging.py.
BUILT_IN = {
    name: stage
    for name, stage in STAGES.items()
    if stage.function.__module__.startswith("softer_iou.") and "sources" not in stage.needs
}
# For each stage with a `weights` setting: a function that writes a small random file for it to a path.
# The detections here have the classes 0 to 2 and every optional field.
WRITE_WEIGHTS = {
    "correct": write_corrector,
    **{name: lambda path, name=name: Remover(name, ("box_std", "pred_iou")).save(path) for name in NETWORKS},
}
every_stage = pytest.mark.parametrize("stage", BUILT_IN, indirect=True)
# Set so that each removes a duplicate outright. A learned one only ever lowers scores.
every_suppressor = pytest.mark.parametrize(
    "call",
    [
        f"{name}({'min_score=0.4, ' * ('min_score' in stage.settings.parameters)}{{}})"
        for name, stage in BUILT_IN.items()
        if stage.suppresses and name not in WRITE_WEIGHTS
    ],
)
NAN = float("nan")


@pytest.fixture(scope="module")
def stage(request, tmp_path_factory):
    """A stage as a pipeline names it: with its defaults, and with random weights if it needs any."""
    name = request.param
    if "weights" not in STAGES[name].settings.parameters:
        return name
    assert name in WRITE_WEIGHTS, f"add {name!r} to WRITE_WEIGHTS"
    torch.manual_seed(0)
    WRITE_WEIGHTS[name](path := tmp_path_factory.mktemp(name) / "weights.pth")
    return f"{name}(weights={str(path)!r})"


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
    sizes = torch.full((len(d), 2), 2000.0)
    return d.replace(image_wh=sizes, box_std=std, pred_iou=q, features=torch.arange(len(d)), **second)


def batch():
    return complete(*scene(900, num_classes=3), images=torch.arange(900) % 3)


def assert_same(actual, expected, tolerance=0):
    torch.testing.assert_close(actual.columns(), expected.columns(), rtol=tolerance, atol=0)


@every_stage
def test_no_boxes_give_no_boxes_with_every_field(stage):
    assert_same(run(stage, complete([], [])), complete([], []))


@every_stage
def test_the_input_is_unchanged_and_the_output_in_order(stage):
    d = batch()
    result = run(stage, d)
    assert_same(d, batch())
    order = list(zip(result.images.tolist(), (-result.scores).tolist(), strict=True))
    assert order and order == sorted(order)
    assert torch.equal(result.class_scores, d.scores[result.features])


@every_stage
def test_an_image_gets_the_same_bits_alone_and_among_others(stage):
    spec, d = f"calibrate(power=0.7) | rescore(1.3) | {stage} | soft_nms | variance_vote", batch()
    alone = Detections.cat([run(spec, d[d.images == image]) for image in range(3)])
    assert_same(run(spec, d), alone, 1e-4 * stage.startswith("correct"))  # its matrix products round by size


@every_stage
@pytest.mark.parametrize("shape", ["{} | score_vote", "soft_nms | {}", "{}"])
def test_bringing_top_forward_changes_nothing(stage, shape):
    spec, d = (
        shape.format(stage),
        complete(*scene(900, layout="grid", num_classes=2), images=torch.arange(900) % 3),
    )
    assert_same(run(f"{spec} | top(20)", d), run("top(20)", run(spec, d)))


@every_stage
@pytest.mark.parametrize(
    ("box", "score"), [((NAN, 0, 9, 9), 1), ((0, 0, float("inf"), 9), 1), ((0, 0, 10, 10), NAN)]
)
def test_a_row_that_is_not_finite_is_dropped_and_disturbs_nothing(stage, box, score):
    d = complete([(0, 0, 10, 10), box, (1, 1, 10, 10), (50, 50, 60, 60)], [0.9, score, 0.8, 0.7])
    assert_same(run(f"{stage} | variance_vote", d), run(f"{stage} | variance_vote", d[[0, 2, 3]]))


@every_stage
def test_inverted_boxes_and_points_overlap_nothing(stage):
    d = complete(
        [(0, 0, 3, 3), (2, 1, 1, 2), (5, 5, 5, 5), (5, 5, 5, 5), (3, 3, 0, 0)], [0.9, 0.8, 0.7, 0.6, 0.5]
    )
    assert len(run(stage, d)) == 5
    if "weights" not in stage:  # a network also sees each box's rank among the others
        assert_same(run(stage, d), Detections.cat([run(stage, d[row]) for row in range(5)]))


@every_stage
@pytest.mark.parametrize("std", [0, float("inf")])
def test_extreme_std_gives_finite_boxes(stage, std):
    d = batch()
    d = d.replace(box_std=torch.full_like(d.box_std, std))
    assert len(run(f"{stage} | variance_vote", d)) == len(run(stage, d)) > 0  # other rows would be dropped


@every_stage
def test_a_missing_field_is_named_before_any_work(stage, monkeypatch):
    monkeypatch.setattr("softer_iou.postprocess.pipeline._run", None)
    pipeline = Pipeline(f"nms | {stage}")
    for need in pipeline.needs:
        d, context = (batch(), None) if need == "context" else (batch().replace(**{need: None}), object())
        with pytest.raises(UserError, match=rf"'{pipeline.steps[1].stage.name}' needs .*\({need}\)"):
            pipeline(d, context)


@every_stage
@pytest.mark.parametrize(
    ("origin", "unit"), [((500_000, 5_400_000), 1 / 64), ((11.5, 48.25), 2**-26)], ids=["UTM", "degrees"]
)
def test_map_coordinates_give_the_boxes_that_pixels_give(stage, origin, unit):
    step, near = Pipeline(stage).steps[0], batch()
    if step.needs & {"context", "image_wh"}:
        pytest.skip("it looks at the image")
    unit = 1 if "weights" in step.settings else unit  # a network knows the sizes that it learned on
    far = (
        near.replace(boxes=near.boxes.double(), next_boxes=near.next_boxes.double())
        .scale(unit)
        .shift(*origin)
    )
    far = Detections(**{name: column.tolist() for name, column in far.columns().items()})
    expected, result = (run(f"{stage} | variance_vote", d) for d in (near, far))
    assert result.features.sort().values.tolist() == expected.features.sort().values.tolist()
    expected, result = (d[d.features.argsort()] for d in (expected, result))
    back = result.shift(-origin[0], -origin[1]).scale(1 / unit)
    torch.testing.assert_close(back.columns(), expected.columns(), atol=1e-3, rtol=1e-4, check_dtype=False)


@every_stage
@pytest.mark.cuda
def test_cuda_tensors_come_back_on_the_gpu(stage):
    result = run(f"nms | {stage}", batch().to("cuda"))
    assert all(column.is_cuda for column in result.columns().values())
    torch.testing.assert_close(result.to("cpu").columns(), run(f"nms | {stage}", batch()).columns())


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
