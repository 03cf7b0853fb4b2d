import pytest
import torch
from ops.oracles import scene

from softer_iou import Detections, Pipeline, UserError
from softer_iou.postprocess.candidates_file import Candidates

LEFT = Detections([[0, 0, 100, 100]], [0.8], [0], box_std=[[1, 9, 9, 9]])
RIGHT = Detections([[10, 0, 110, 100]], [0.8], [0], box_std=[[9, 9, 1, 9]])


def test_each_edge_follows_the_source_that_is_surer_of_it():
    fused = Pipeline("fuse")(Detections.join_sources([LEFT, RIGHT]))
    assert fused.boxes.tolist() == [pytest.approx([10 / 82, 0, 110 - 10 / 82, 100])]
    assert fused.scores.tolist() == pytest.approx([0.8]) and fused.fields == {"box_std"}


@pytest.mark.parametrize("stage", ["fuse", "wbf"])
def test_a_source_of_weight_zero_has_no_say_and_an_empty_one_moves_nothing(stage):
    alone = Pipeline(f"{stage}(source_weights=(1, 0))")(Detections.join_sources([LEFT, RIGHT]))
    torch.testing.assert_close(alone.columns(), LEFT.columns())
    halved = Pipeline(stage)(Detections.join_sources([Detections([], [], []), LEFT]))
    assert halved.boxes.tolist() == LEFT.boxes.tolist() and halved.scores.tolist() == pytest.approx([0.4])
    assert not len(Pipeline(f"nms | {stage}")(Detections.join_sources([LEFT[:0], LEFT[:0]])))


def test_stages_before_the_merge_keep_sources_and_images_apart():
    sources = [Detections(*scene(300, seed=seed), images=torch.arange(300) % 2 * 7) for seed in (0, 1)]
    together = Pipeline("soft_nms | score_vote | top(40) | fuse")(Detections.join_sources(sources))
    apart = [Pipeline("soft_nms | score_vote | top(40)")(each).replace(voters=None) for each in sources]
    joined = Detections.join_sources(apart)
    expected = Detections.cat([Pipeline("fuse")(joined[joined.images == image]) for image in (0, 7)])
    torch.testing.assert_close(together.columns(), expected.columns())


def test_tiles_are_merged_after_any_pipeline_and_the_cap_grows_with_them():
    tile = Detections([[10, 10, 20, 20], [30, 30, 40, 40], [50, 50, 60, 60]], [0.9, 0.8, 0.7], [0, 0, 0])
    tiled = Detections.from_tiles(
        [tile, tile[:0], tile], [[0, 0, 100, 100], [80, 0, 180, 100], [160, 0, 260, 100]]
    )
    assert Pipeline("nms | top(2)")(tiled).boxes[:, 0].tolist() == [10, 170, 30, 190]


def test_sources_are_stored_as_version_2(tmp_path):
    tiled = Detections.from_tiles([LEFT, RIGHT], [[0, 0, 200, 200], [150, 0, 350, 200]])
    Candidates(tiled, ["a"], ["cat"]).save(tmp_path / "tiles.npz")
    torch.testing.assert_close(Candidates.load(tmp_path / "tiles.npz").detections.columns(), tiled.columns())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fuse(source_weights=(1,))", "1 source_weights"),
        ("fuse(source_weights=3)", "a list"),
        ("refine | fuse", "refine"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(UserError, match=message):
        Pipeline(spec)(Detections.join_sources([LEFT, RIGHT]))
