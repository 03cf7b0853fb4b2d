import json
import shutil

import numpy as np
import pytest
import torch
from running import evaluate, metrics
from torchvision.ops import box_iou

from softer_iou import Detections, Pipeline, Predictor, UserError
from softer_iou.ablation.learning.remover import label
from softer_iou.ablation.learning.seen import learned_images
from softer_iou.cli import main
from softer_iou.data import Dataset, ImageRecord, generate_scenes, load_dataset
from softer_iou.evaluation import evaluate as ap
from softer_iou.evaluation import open_results, tie_results
from softer_iou.evaluation.truth import Truth
from softer_iou.nn.removers.scene import MAX_CANDIDATES, NEIGHBOURS
from softer_iou.postprocess.candidates_file import Candidates
from softer_iou.postprocess.learned.remover import NETWORKS, Remover, load_remover

every_method = pytest.mark.parametrize("method", NETWORKS)
EXTRAS = ("box_std", "pred_iou")


def cli(*arguments):
    return main(list(map(str, arguments)))


def crowd(count, seed=0):
    torch.manual_seed(seed)
    corner = torch.rand(count, 2) * 60
    boxes = torch.cat([corner, corner + 20 + torch.rand(count, 2) * 20], 1)
    return Detections(
        boxes, torch.rand(count), torch.randint(3, (count,)), 1 + torch.rand(count, 4), torch.rand(count)
    )


def untrained(method, folder, inputs=EXTRAS, options=""):
    torch.manual_seed(0)
    Remover(method, inputs).save(folder / "remover.pth")
    return Pipeline(f"{method}(weights={str(folder / 'remover.pth')!r}{options})")


@pytest.fixture(scope="module")
def piles(tmp_path_factory):
    """Scenes, and a file with eight noisy candidates on each object, whose predicted IoU is nearly true."""
    folder = tmp_path_factory.mktemp("piles")
    generate_scenes(folder, {"val": 40, "test": 20})
    datasets = [load_dataset(folder, split) for split in ("val", "test")]
    records, parts = [(d.split, image) for d in datasets for image in d.images], []
    torch.manual_seed(0)
    for index, (_, image) in enumerate(records):
        truth = torch.from_numpy(image.boxes).float().repeat(8, 1)
        boxes = truth + 0.07 * torch.randn(truth.shape) * (truth[:, 2:] - truth[:, :2]).repeat(1, 2)
        quality = box_iou(boxes, truth).diagonal() + 0.02 * torch.randn(len(boxes))
        scores, classes = 0.5 + torch.rand(len(boxes)) / 2, np.tile(image.classes, 8)
        parts.append(Detections(boxes, scores, classes, pred_iou=quality, images=[index] * len(boxes)))
    ids, splits = [str(image.id) for _, image in records], [split for split, _ in records]
    Candidates(Detections.cat(parts), ids, list(datasets[0].class_names), image_splits=splits).save(
        folder / "c.npz"
    )
    return ["--detections", folder / "c.npz", "--data", folder]


def test_neighbours_are_the_most_telling_boxes_of_the_same_class():
    found = Remover("yesnet").scene(crowd(150))
    overlap, classes = box_iou(found.boxes, found.boxes), crowd(150).classes[found.rows]
    for i in range(150):
        near = [j for j in range(150) if j != i and classes[j] == classes[i] and overlap[i, j] > 0.2]
        near.sort(key=lambda j: -overlap[i, j] * found.prior[j] ** 0.5)
        assert found.neighbours[i][found.present[i]].tolist() == [i, *near][:NEIGHBOURS]


def test_each_object_has_one_hit_per_threshold_and_tighter_boxes_take_the_higher_ones():
    flags = np.zeros(1, bool)
    image = ImageRecord(
        0, None, 99, 99, np.array([[0.0, 0, 10, 10]]), np.array([0]), flags, flags, np.array([100.0])
    )
    boxes = [[0, 0, 10, 9.2], [0, 0, 10, 6.2], [0, 0, 10, 8]]
    hits, counted = label(
        Detections(boxes, [0.5, 0.9, 0.1], [0] * 3), Truth(Dataset([image], ("a",), (0,), "coco", "val"))
    )
    assert hits.tolist() == [[0] * 3 + [1] * 6 + [0], [1] * 3 + [0] * 7, [0] * 10] and counted.all()


@every_method
def test_a_remover_learns_to_beat_nms_and_never_sees_the_test_split(method, piles, tmp_path):
    assert cli("learn-nms", method, *piles, "--steps", 150, "--output", tmp_path) == 0
    tied = tie_results(open_results(piles[1]), piles[3])
    test, remover = tied.plan.reporting, Pipeline(f"{method}(weights='{tmp_path}/remover.pth')")
    assert [learned_images(remover, part).sum() for part in (tied.plan.tuning, test)] == [30, 0]
    learned, plain = (ap(each(tied.detections(test)), test)["AP"] for each in (remover, Pipeline("nms")))
    assert learned > plain + 5


@every_method
def test_an_images_result_does_not_depend_on_the_others(method, tmp_path):
    pipeline, first, second = untrained(method, tmp_path), crowd(40), crowd(70, 1)
    both = pipeline(Detections.cat([second.replace(images=[1] * 70), first]))
    assert torch.equal(both[both.images == 0].scores, pipeline(first).scores)


@every_method
def test_odd_input(method, tmp_path):
    pipeline = untrained(method, tmp_path)
    assert pipeline(crowd(0)).fields == set(EXTRAS) and len(pipeline(crowd(1))) == 1
    boxes = [[5, 5, 5, 5], [5, 5, 5, 5], [2, 1, 1, 2], [0, 0, torch.nan, 1], [0, 0, 9, 9], [0, 0, 9, 9]]
    std = torch.tensor([0, 1, 1, 1, torch.inf, 1])[:, None].repeat(1, 4)
    final = pipeline(
        Detections(
            boxes, [1, 0, 0.5, 0.5, 0.5, torch.nan], [10**7] * 6, std, [0.5] * 6, features=torch.arange(6)
        )
    )
    assert sorted(final.features.tolist()) == [0, 1, 2, 4] and final.scores.isfinite().all()
    assert len(pipeline(crowd(20_000))) == MAX_CANDIDATES


@every_method
def test_classes_interact_only_in_agnostic_mode(method, tmp_path):
    one, two = (Detections([[0, 0, 9, 9]] * n, [0.9, 0.8][:n], [0, 1][:n]) for n in (1, 2))
    apart, together = (untrained(method, tmp_path, (), options) for options in ("", ", agnostic=True"))
    assert apart(two).scores[0].item() == pytest.approx(apart(one).scores.item(), rel=1e-4)
    assert together(two).scores.tolist() == together(two.replace(classes=[0, 0])).scores.tolist()
    assert together(two).classes.tolist() == [0, 1]


def test_files_and_inputs_that_do_not_fit_are_named(tmp_path):
    pipeline, path = untrained("yesnet", tmp_path), tmp_path / "remover.pth"
    with pytest.raises(UserError, match=r"'yesnet' needs .* variance head"):
        pipeline(crowd(3).replace(box_std=None))
    with pytest.raises(UserError, match="holds a yesnet network"):
        Pipeline(f"convnms(weights='{path}')")
    with pytest.raises(UserError, match="no file of weights at"):
        Pipeline("convnms(weights='missing.pth')")
    torch.save({"version": 2}, tmp_path / "new.pth")
    (tmp_path / "cut.pth").write_bytes(path.read_bytes()[:999])
    for name, message in (("new", "newer softer-iou"), ("cut", "damaged")):
        with pytest.raises(UserError, match=message):
            Pipeline(f"yesnet(weights='{tmp_path / name}.pth')")


def test_a_remover_is_not_judged_on_images_that_it_learned_on(piles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("learn-nms", "convnms", *piles, "--steps", 2) == 0
    assert cli("learn-nms", "convnms", *piles, "--steps", 2) == 2
    assert cli("ablate", *piles, "--split", "val", "--tune-split", "test") == 0
    report = json.loads((tmp_path / "runs" / "ablation" / "report.json").read_text())
    assert "Learned: convnms" in {row["name"] for row in report["unavailable"]}


def test_on_a_lone_split_a_remover_is_compared_on_the_images_that_it_left(piles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("learn-nms", "convnms", *piles, "--split", "val", "--steps", 2) == 0
    assert cli("ablate", *piles, "--split", "val") == 0
    report = json.loads((tmp_path / "runs" / "ablation" / "report.json").read_text())
    row = next(row for row in report["rows"] if row["name"] == "Learned: convnms")
    val = load_dataset(piles[3], "val")
    seen = {
        image.id
        for image, is_seen in zip(val.images, learned_images(Pipeline(row["pipeline"]), val), strict=True)
        if is_seen
    }
    assert seen and seen ^ set(report["reporting"]["ids"]) == set(range(1, 41))


def test_relation_reads_a_runs_box_features_through_every_interface(trained_run, scenes, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    assert cli("learn-nms", "relation", run, "--steps", 5) == 0
    assert load_remover(run / "learned" / "relation" / "remover.pth").inputs == (
        "box_std",
        "features",
        "pred_iou",
    )
    assert cli("ablate", run, "--no-refine") == 0
    rows = json.loads((run / "ablation" / "report.json").read_text())["rows"]
    row = next(row for row in rows if row["name"] == "Learned: relation")
    assert evaluate(run, tmp_path, "--split", "test", "--pipeline", row["pipeline"]) == 0
    assert metrics(tmp_path)["AP"] == pytest.approx(row["metrics"]["AP"])
    assert len(Predictor(run, row["pipeline"], 0)(load_dataset(scenes).images[0].path))
