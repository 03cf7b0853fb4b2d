import pickle
from pathlib import Path

import pytest
import torch

from softer_iou import Detections, Pipeline, UserError, register_stage
from softer_iou.postprocess import STAGES, load_plugin

ROOT = Path(__file__).parents[2]
PAIR = Detections([(0, 0, 100, 100), (0, 0, 100, 80)], [0.9, 0.8], [0, 0])


@pytest.fixture(autouse=True)
def _restore_registry():
    before = dict(STAGES)
    yield
    STAGES.clear()
    STAGES.update(before)


def test_the_string_round_trips():
    pipeline = Pipeline(" rescore() |soft_nms(agnostic=true, method=linear)\n | variance_vote(1e-2)|top(k=5)")
    assert str(pipeline) == (
        "rescore | soft_nms(method='linear', agnostic=True) | variance_vote(sigma_t=0.01) | top(5)"
    )
    assert Pipeline(str(pipeline)) == pipeline == pickle.loads(pickle.dumps(pipeline))
    assert pipeline.needs == {"pred_iou", "box_std"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "cannot read"),
        ("nms |", "cannot read"),
        ("nms, top", "cannot read"),
        ("os.system('true')", "cannot read"),
        ("nms | " * 400 + "nms", "at most 2000 characters"),
        ("nms(" + "-" * 1900 + "1)", "nms"),
        ("softnms", "Did you mean 'soft_nms'.*matrix_nms"),
        ("nms(iou=0.5)", r"'iou'.*nms\(iou_threshold=0.5"),
        ("nms(50)", "iou_threshold must be from 0 to 1"),
        ("nms(1 / 2)", "not an expression"),
        ("nms(open('file'))", "not an expression"),
        ("nms(agnostic=no)", "agnostic must be True or False"),
        ("nms(iou_threshold=0.5, iou_threshold=0.6)", "given twice"),
        ("nms(None)", "iou_threshold must be a number"),
        ("top(1.5)", "k must be a whole number"),
        ("top(1, 2)", "too many"),
        ("soft_nms(method=cubic)", "one of linear, gaussian, gompertz"),
        ("variance_vote(0)", "sigma_t must be above 0"),
        ("refine(context=1)", "unexpected keyword"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_string_is_refused_when_it_is_read(spec, message):
    with pytest.raises(UserError, match=message):
        Pipeline(spec)


def test_the_limit_on_candidates_is_for_each_image(monkeypatch):
    monkeypatch.setattr("softer_iou.ops.arguments.MAX_CANDIDATES", 1)
    assert len(Pipeline("nms")(PAIR.replace(images=[0, 1]))) == 2
    with pytest.raises(UserError, match="one image has 2 candidates"):
        Pipeline("nms")(PAIR)


def test_a_users_stages_provide_fields_and_feed_the_voters():
    @register_stage(provides=["box_std"])
    def guess_std(detections, pixels: float = 1):
        return detections.replace(box_std=torch.full_like(detections.boxes, pixels))

    @register_stage("first", suppresses=True)
    def first_row(detections):
        return Detections(detections.boxes[:1], detections.scores[:1], [0], detections.box_std[:1])

    pipeline = Pipeline("guess_std(2) | first | variance_vote | top(5)")
    assert not pipeline.needs and pipeline(PAIR).boxes[:, 3].tolist() == pytest.approx([97.62], abs=0.01)
    with pytest.raises(UserError, match="before the first suppressor"):
        Pipeline("nms | guess_std | variance_vote")(PAIR)


def test_mistakes_in_a_users_stage_are_named():
    with pytest.raises(UserError, match="already is a stage 'nms'"):
        register_stage("nms")(lambda detections: detections)
    with pytest.raises(UserError, match="choose from box_std"):
        register_stage("mine", needs=["sigma"])(lambda detections: detections)
    register_stage("mine")(lambda detections: detections.boxes)
    with pytest.raises(UserError, match="'mine' must return Detections"):
        Pipeline("mine")(PAIR)


def test_the_example_plug_in():
    for _ in range(2):
        load_plugin(ROOT / "projects" / "CustomStage" / "drop_uncertain.py")
    d = PAIR.replace(box_std=[[1, 1, 1, 30], [2] * 4])
    assert Pipeline("drop_uncertain(max_relative_std=0.2) | nms")(d).boxes.tolist() == [[0, 0, 100, 80]]
    with pytest.raises(UserError, match=r"'drop_uncertain' needs .* variance head"):
        Pipeline("drop_uncertain")(PAIR)


@pytest.mark.parametrize(("text", "message"), [(None, "not a Python file"), ("def (", "cannot be imported")])
def test_a_bad_plug_in_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "stage.py").write_text(text)
    with pytest.raises(UserError, match=message):
        load_plugin(tmp_path / "stage.py")


def test_the_manual_lists_every_stage():
    manual = (ROOT / "docs" / "stages.md").read_text(encoding="utf-8")
    built_in = [name for name, stage in STAGES.items() if stage.function.__module__.startswith("softer_iou.")]
    assert built_in and not [name for name in built_in if f"`{name}" not in manual]


def test_pipelines_are_built_from_steps_and_joined():
    suppress, vote = Pipeline("nms(0.6)"), Pipeline("score_vote")
    whole = Pipeline("nms(iou_threshold=0.6) | score_vote")
    assert suppress | vote == suppress | "score_vote" == "nms(0.6)" | vote == Pipeline(whole.steps) == whole
    changed = suppress.steps[0].with_settings(overlap="diou", agnostic=True)
    assert Pipeline([changed]) == Pipeline("nms(0.6, agnostic=True, overlap=diou)")
    with pytest.raises(UserError, match="from 0 to 1"):
        changed.with_settings(iou_threshold=2)
    with pytest.raises(UserError, match="one string"):
        Pipeline(["nms"])


def test_a_pipeline_without_steps_only_sorts():
    empty = Pipeline([])
    assert Pipeline(str(empty)).steps == () and Pipeline(f"{empty} | nms") == empty | "nms" == Pipeline("nms")
    assert torch.equal(pickle.loads(pickle.dumps(empty))(PAIR[[1, 0]]).boxes, PAIR.boxes)


def test_a_comment_ends_with_its_line_and_never_hides_a_stage():
    spec = "# tuned\nnms  # greedy\n  # | score_vote\n| top(5)  # the cap"
    assert Pipeline(spec) == Pipeline("nms | top(5)")
    with pytest.raises(UserError, match="would hide the stages"):
        Pipeline("nms  # greedy | top(5)")
    register_stage("named")(lambda detections, name: detections)
    assert Pipeline("named('a#b') | top").steps[0].settings == {"name": "a#b"}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("regress | iou_guided_nms | nms | variance_vote | top", False),
        *((name, True) for name in ("soft_nms", "matrix_nms", "softer_nms", "rescore", "reclassify")),
        *((spec, True) for spec in ("consensus", "nms | score_vote", "variance_vote(score_power=1)")),
    ],
)
def test_which_pipelines_need_probabilities(spec, expected):
    assert Pipeline(spec).needs_probabilities is expected
