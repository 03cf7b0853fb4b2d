"""A run's IoU branch on another detector's boxes."""

import json
import shutil

import pytest
import torch
import yaml
from stock_models import save_stock_run

from softer_iou import Detections, IoUNet, Pipeline, Predictor, UserError
from softer_iou.cli import main
from softer_iou.data import load_dataset, read_image
from softer_iou.detectors import InputImage
from softer_iou.evaluation import evaluate, write_results


@pytest.fixture(scope="module")
def test_split(scenes):
    return load_dataset(scenes, "test")


def loose_boxes(record, image=0):
    boxes = torch.tensor(record.boxes, dtype=torch.float32)
    boxes[:, 2:] += 0.15 * (boxes[:, 2:] - boxes[:, :2])
    return Detections(boxes, [0.9] * len(boxes), record.classes, images=[image] * len(boxes))


def test_the_runs_own_candidates_give_the_runs_own_detections(trained_run, test_split):
    path, predictor = test_split.images[0].path, Predictor(trained_run, score_threshold=0)
    own = predictor.run.detectron2([InputImage(read_image(path))])[0].candidates
    expected, found = (
        predictor(path),
        IoUNet(trained_run, str(predictor.pipeline))(path, Detections(own.boxes, own.scores, own.classes)),
    )
    assert len(found) > 0
    torch.testing.assert_close(found.columns(), expected.columns())


def test_classes_match_by_name_and_keep_their_ids_and_image(trained_run, test_split):
    record, plain = test_split.images[0], IoUNet(trained_run)
    names = ["unicorn", *reversed(plain.class_names)]
    given = loose_boxes(record, image=7)
    renamed = IoUNet(trained_run, class_names=names)
    expected = plain(record.path, given)
    found = renamed(record.path, given.replace(classes=len(names) - 1 - given.classes))
    assert torch.equal(found.boxes, expected.boxes) and set(found.images.tolist()) == {7}
    assert torch.equal(found.classes, len(names) - 1 - expected.classes)
    for classes, message in [(0, "cannot judge a 'unicorn'"), (-1, "not among"), (99, "not among")]:
        with pytest.raises(UserError, match=message):
            renamed(record.path, given.replace(classes=[classes] * len(given)))


def test_odd_boxes_harm_no_other(trained_run, test_split):
    record, net = (
        test_split.images[0],
        IoUNet(trained_run, "regress | rescore | nms | variance_vote | refine"),
    )
    given = loose_boxes(record)
    odd = [[0, 0, torch.nan, 9], [5, 5, 5, 5], [9, 9, 2, 2], [900, 900, 990, 990]]
    found = net(record.path, Detections.cat([given, Detections(odd, [1e-9] * 4, [0] * 4)]))
    expected = net(record.path, given)
    torch.testing.assert_close(found[: len(expected)].boxes, expected.boxes, atol=0.01, rtol=0)
    assert len(found) == len(expected) + 3 and found.boxes.isfinite().all() and (found.box_std >= 0).all()
    assert len(net(record.path, Detections.cat([]))) == 0
    with pytest.raises(UserError, match="several images"):
        net(record.path, Detections.cat([given, loose_boxes(record, image=1)]))


def test_many_boxes_are_judged_as_few_are(trained_run, test_split):
    record, net = test_split.images[0], IoUNet(trained_run, "regress")
    one = loose_boxes(record)[0]
    many = net(record.path, Detections.cat([one] * 2100))
    torch.testing.assert_close(many.boxes, net(record.path, one).boxes.expand(2100, 4))


def test_untuned_it_keeps_every_box_and_moves_each_only_part_of_the_way(trained_run, test_split):
    corners = torch.cartesian_prod(torch.arange(15.0), torch.arange(15.0)) * 8
    given = Detections(
        torch.cat([corners, corners + 6], 1),
        torch.linspace(1e-4, 1, 225),
        [0] * 225,
        features=torch.arange(225),
    )
    cautious, whole = (
        IoUNet(trained_run, spec)(test_split.images[0].path, given) for spec in (None, "regress")
    )
    moves = [(each.boxes - given.boxes[each.features]).abs().sum() for each in (cautious, whole)]
    assert len(cautious) == 225 and 0 < moves[0] < 0.4 * moves[1]
    with pytest.raises(UserError, match="sigmoid"):
        IoUNet(trained_run)(test_split.images[0].path, given.replace(scores=given.scores - 1))


def test_a_model_without_the_branch_is_refused(tmp_path):
    save_stock_run("faster", tmp_path)
    with pytest.raises(UserError, match="no IoU branch"):
        IoUNet(tmp_path)


def test_the_ablation_of_a_file_agrees_with_python_and_leaves_the_runs_own_alone(
    trained_run, test_split, tmp_path
):
    run, file = shutil.copytree(trained_run, tmp_path / "run"), tmp_path / "theirs.json"

    def ablate(given):
        write_results(file, Detections.cat(given), test_split)
        assert main(["ablate", str(run), "--detections", str(file), "--split", "test", "--no-refine"]) == 0
        report = json.loads((run / "standalone/theirs/ablation/report.json").read_text())
        return report, {row["name"]: row["metrics"]["AP"] for row in report["rows"]}

    given = [loose_boxes(record, index) for index, record in enumerate(test_split.images)]
    ap = ablate(given)[1]
    assert not (run / "ablation").exists()
    part = test_split
    loose, net = [loose_boxes(record, index) for index, record in enumerate(part.images)], IoUNet(run)
    improved = [net(record.path, boxes) for record, boxes in zip(part.images, loose, strict=True)]
    assert ap["NMS"] == pytest.approx(evaluate(Pipeline("nms")(Detections.cat(loose)), part)["AP"])
    assert ap["As configured"] == pytest.approx(evaluate(Detections.cat(improved), part)["AP"])
    assert ap["As configured"] != ap["NMS"]
    assert ablate([boxes.replace(boxes=boxes.boxes + 2) for boxes in given])[1]["NMS"] < ap["NMS"]
    best = run / "standalone/theirs/ablation/best.yaml"
    assert str(IoUNet(best).pipeline) == yaml.safe_load(best.read_text())["MODEL"]["SOFTER_IOU"]["PIPELINE"]
