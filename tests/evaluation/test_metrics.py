import tracemalloc
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from evaluation.cases import dataset, random_case, record
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from softer_iou.evaluation import evaluate, max_detections, print_metrics
from softer_iou.evaluation.bootstrap import resample
from softer_iou.evaluation.coco import METRICS
from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections

seeds = st.integers(0, 10_000)


def rows(detections):
    columns = (detections.images, detections.classes, detections.boxes, detections.scores)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def pycocotools_metrics(detections, data):
    objects = [
        {
            "image_id": image.id,
            "category_id": int(label),
            "bbox": xywh(box),
            "area": area,
            "iscrowd": int(ignore),
        }
        for image in data.images
        for box, label, area, ignore in zip(
            image.boxes, image.classes, image.areas, image.crowd | image.difficult, strict=True
        )
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image.id} for image in data.images],
        "categories": [{"id": i} for i in data.category_ids],
        "annotations": [{"id": n, **entry} for n, entry in enumerate(objects, 1)],
    }
    truth.createIndex()
    results = [
        {"image_id": data.images[image].id, "category_id": label, "bbox": xywh(box), "score": score}
        for image, label, box, score in rows(detections)
    ]
    run = COCOeval(truth, truth.loadRes(results), "bbox")
    run.evaluate()
    run.accumulate()
    run.summarize()
    at_90 = run.eval["precision"][8, :, :, 0, -1]
    values = [*run.stats[:3], at_90[at_90 >= 0].mean() if (at_90 >= 0).any() else -1, *run.stats[3:6]]
    return {name: None if value < 0 else 100 * value for name, value in zip(METRICS, values, strict=True)}


def devkit_ap(detections, data, label):
    """The devkit's loop, on its own 1-based inclusive pixels."""
    positives = sum(((image.classes == label) & ~image.difficult).sum() for image in data.images)
    if not positives:
        return None, None
    found, curve, hits, false = set(), [], 0, 0
    mine = [row for row in rows(detections) if row[1] == label]
    for index, _, box, _ in sorted(mine, key=lambda row: (-row[3], data.images[row[0]].id)):
        image, best, best_iou = data.images[index], None, -1
        a = np.add(box, (1, 1, 0, 0))
        for j in np.flatnonzero(image.classes == label):
            b = np.add(image.boxes[j], (1, 1, 0, 0))
            shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + 1, 0).prod()
            iou = shared / ((a[2:] - a[:2] + 1).prod() + (b[2:] - b[:2] + 1).prod() - shared)
            if iou > best_iou:
                best, best_iou = j, iou
        if best_iou >= 0.5 and image.difficult[best]:
            continue
        if best_iou >= 0.5 and (index, best) not in found:
            found.add((index, best))
            hits += 1
        else:
            false += 1
        curve.append((Fraction(hits, int(positives)), hits / (hits + false)))

    def mean_precision(recalls):
        return 100 * np.mean([max((p for r, p in curve if r >= recall), default=0) for recall in recalls])

    return (
        mean_precision(Fraction(k, 10) for k in range(11)),
        mean_precision(Fraction(k + 1, int(positives)) for k in range(positives)),
    )


@given(seeds)
def test_coco_metrics_are_those_of_pycocotools(seed):
    detections, data = random_case(seed)
    metrics = evaluate(detections, data)
    assert {name: metrics[name] for name in METRICS} == pytest.approx(pycocotools_metrics(detections, data))
    assert metrics["per_class"]["d"]["AP"] is None


@given(seeds)
def test_voc_metrics_are_those_of_the_devkit(seed):
    detections, data = random_case(seed, "voc")
    metrics = evaluate(detections, data)
    expected = [devkit_ap(detections, data, label) for label in range(4)]
    for name, values in zip(("VOC_AP_11point", "VOC_AP_area"), zip(*expected, strict=True), strict=True):
        assert [row[name] for row in metrics["per_class"].values()] == pytest.approx(list(values))
        scored = [value for value in values if value is not None]
        assert metrics[name] == pytest.approx(np.mean(scored) if scored else None)


@given(seeds, st.sampled_from([4, 70]))
def test_reweighted_matches_score_as_the_resampled_dataset_would(seed, copies):
    detections, data = random_case(seed, copies=copies)
    # Without ties, the order of an image's copies cannot matter.
    detections = detections.replace(scores=np.random.default_rng(seed).random(len(detections)))
    for weight in resample(len(data.images), 1, seed):
        drawn = np.arange(len(weight)).repeat(weight)
        sample = dataset([replace(data.images[i], id=n) for n, i in enumerate(drawn)], data.class_names)
        parts = [detections[detections.images == int(i)] for i in drawn]
        copied = Detections.cat([part.replace(images=[n] * len(part)) for n, part in enumerate(parts)])
        expected = evaluate(copied, sample)
        for name in METRICS:
            value = Matches.of(detections, Truth(data), name).ap(weight[None])[0]
            assert (None if np.isnan(value) else value) == pytest.approx(expected[name])


@given(seeds)
def test_matches_break_ties_as_the_evaluator_does(seed):
    detections, data = random_case(seed)
    value = Matches.of(detections, Truth(data)).ap(resample(6, 0))[0]
    assert (None if np.isnan(value) else value) == pytest.approx(evaluate(detections, data)["AP"])


@given(seeds)
def test_no_threshold_has_a_better_f1(seed):
    detections, data = random_case(seed)
    matches = Matches.of(detections, Truth(data))
    best = max(matches.at_threshold(score - 0.01)["f1"] for score in detections.scores.tolist())
    assert matches.at_threshold(matches.best_threshold())["f1"] == pytest.approx(best)


def test_precision_recall_and_f1():
    data = dataset([record(1, [(0, 0, 10, 10), (20, 20, 30, 30), (40, 40, 50, 50)])])
    detections = Detections([(0, 0, 10, 10), (0, 0, 10, 10), (20, 20, 30, 30)], [0.9, 0.8, 0.1], [0, 0, 0])
    scores = Matches.of(detections, Truth(data)).at_threshold(0.5)
    assert scores == pytest.approx({"precision": 50, "recall": 100 / 3, "f1": 40})


def test_voc_counts_inclusive_pixels_and_skips_difficult_objects():
    data = dataset([record("x", [(0, 0, 11, 11), (50, 50, 70, 70)], difficult=[0, 1])], format="voc")
    detections = Detections([(50, 50, 70, 70), (50, 50, 70, 70), (0, 0, 11, 5.8)], [0.9, 0.8, 0.7], [0, 0, 0])
    metrics = evaluate(detections, data)
    assert metrics["VOC_AP_11point"] == metrics["VOC_AP_area"] == pytest.approx(100)


@pytest.mark.parametrize(("scores", "expected"), [((0.9001, 0.9002), 100), ((0.9002, 0.9001), 50)])
def test_voc_scores_are_not_rounded(scores, expected):
    data = dataset([record("x", [(0, 0, 10, 10)])], format="voc")
    detections = Detections([(50, 50, 60, 60), (0, 0, 10, 10)], scores, [0, 0])
    assert evaluate(detections, data)["VOC_AP_area"] == expected


def test_no_predictions_score_zero():
    metrics = evaluate(Detections([], [], []), dataset([record("x", [(0, 0, 10, 10)])], format="voc"))
    assert (metrics["AP"], metrics["VOC_AP_area"], metrics["APl"]) == (0, 0, None)


def test_the_cap_rises_for_crowded_images():
    boxes = [(x * 20, y * 20, x * 20 + 10, y * 20 + 10) for x in range(18) for y in range(18)]
    data = dataset([record(0, boxes), record(1, [])])
    assert (max_detections(data), max_detections(dataset([record(0, boxes[:100])]))) == (700, 100)
    assert evaluate(Detections(boxes, [0.5] * 324, [0] * 324), data)["AP"] == pytest.approx(100)


def test_the_figures_name_their_split_images_and_cap(capsys):
    print_metrics(evaluate(Detections([], [], []), dataset([record(0, [(0, 0, 9, 9)] * 120), record(1, [])])))
    assert "2 images of the split 'val', counting at most 300 detections" in capsys.readouterr().out


@pytest.mark.parametrize(("objects", "classes"), [(2000, 1), (1, 100_000)])
def test_memory_follows_the_boxes(objects, classes):
    boxes = [(x * 8, y * 8, x * 8 + 6, y * 8 + 6) for x in range(50) for y in range(40)][:objects]
    labels = [classes - 1] * objects
    data = dataset([record(image, boxes, labels) for image in range(4)], list(map(str, range(classes))))
    detections = Detections(boxes * 4, [0.5] * 4 * objects, labels * 4, images=np.arange(4).repeat(objects))
    evaluate(*random_case(0))  # compiling the kernels takes memory of its own
    tracemalloc.start()
    metrics = evaluate(detections, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics["AP"] == pytest.approx(100)
    assert peak < 1000 * (4 * objects + classes)
