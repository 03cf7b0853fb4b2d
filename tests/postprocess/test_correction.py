import pytest
import torch
from correctors import write_corrector
from hypothesis import given
from hypothesis import strategies as st

from softer_iou import Detections, Pipeline, UserError
from softer_iou.ops.neighbours import summarize_all_pairs, summarize_neighbours


def crowd(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corner, size = torch.rand(2, count, 2, generator=generator) * 40
    scores = torch.rand(count, generator=generator) * 0.9 + 0.05
    classes = torch.randint(2, (count,), generator=generator)
    return Detections(
        torch.cat([corner, corner + 15 + size], 1), scores, classes, image_wh=[[100, 100]] * count
    )


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 999))
def test_the_sweep_finds_the_neighbours_that_comparing_all_pairs_does(first, second, seed):
    parts = [crowd(first, seed), crowd(second, seed + 1)]
    for part in parts:
        part.boxes[:1, 2] = 0  # an inverted box
    both = Detections.join_images(parts)
    expected = torch.cat([summarize_all_pairs(part.boxes, part.scores, part.classes) for part in parts])
    found = summarize_neighbours(both.boxes, both.scores, both.classes, both.images)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_untrained_corrector_changes_no_box_and_no_score(tmp_path):
    given = Pipeline([])(crowd(30))
    final = Pipeline(f"correct('{write_corrector(tmp_path / 'c.pth', (), spread=0)}')")(given)
    torch.testing.assert_close((final.boxes, final.scores), (given.boxes, given.scores))


def test_strength_and_resizing_act_in_proportion(tmp_path):
    torch.manual_seed(0)
    file, given = write_corrector(tmp_path / "c.pth", ()), Pipeline([])(crowd(30))
    whole, half = (Pipeline(f"correct('{file}', strength={s}, score_weight=0)") for s in (1, 0.5))
    moves = whole(given).boxes - given.boxes
    assert moves.abs().mean() > 0.03 and 0 <= whole(given).boxes.min() <= whole(given).boxes.max() <= 100
    torch.testing.assert_close(half(given).boxes - given.boxes, moves / 2, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        whole(given.scale(3)).columns(), whole(given).scale(3).columns(), atol=1e-3, rtol=0
    )
    with pytest.raises(UserError, match="image_wh"):
        whole(given.replace(image_wh=None))
