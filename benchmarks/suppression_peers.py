"""Other libraries' NMS and Soft-NMS behind one interface, and the loop that times them.

`suppression.py` imports this for torchvision and OpenCV, and runs it as a script in the environment of
environment-mmcv.yml for the rest: `python suppression_peers.py JOB.pickle RESULTS.pickle`.

Peers get every advantage: their inputs are converted, and split or shifted by class, before the clock starts.
"""

import math
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import best_time

IOU_THRESHOLD, SIGMA, MIN_SCORE = 0.5, 0.5, 0.001
_MOST_SHIFTED = 2000  # above this many boxes, one call for each class is the faster way

Image = tuple[np.ndarray, np.ndarray, np.ndarray]  # boxes, scores, classes
Cases = dict[tuple[str, int], list[Image]]  # by (series, boxes an image), rising in size within a series
Result = tuple[float, np.ndarray]  # seconds an image, and each candidate's final score or 0
Call = Callable[[], object]  # gives the rows kept, or those and their new scores


def _torchvision(boxes: np.ndarray, scores: np.ndarray) -> Call:
    from torchvision.ops import nms

    return partial(nms, torch.from_numpy(boxes), torch.from_numpy(scores), IOU_THRESHOLD)


def _corner_and_size(boxes: np.ndarray, dtype: type) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(dtype)


def _opencv(boxes: np.ndarray, scores: np.ndarray) -> Call:
    import cv2

    return partial(cv2.dnn.NMSBoxes, _corner_and_size(boxes, np.float64), scores, 0.0, IOU_THRESHOLD)


def _opencv_soft(boxes: np.ndarray, scores: np.ndarray) -> Call:
    import cv2

    rectangles, method = _corner_and_size(boxes, np.int32), cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
    return lambda: cv2.dnn.softNMSBoxes(rectangles, scores, MIN_SCORE, 0.3, 0, SIGMA, method)[::-1]


def _powerboxes(name: str, boxes: np.ndarray, scores: np.ndarray) -> Call:
    import powerboxes

    return partial(getattr(powerboxes, name), boxes, scores.astype(np.float64), IOU_THRESHOLD, 0.0)


def _lsnms(boxes: np.ndarray, scores: np.ndarray) -> Call:
    import lsnms

    return partial(lsnms.nms, boxes.astype(np.float64), scores.astype(np.float64), IOU_THRESHOLD)


def _mmcv(boxes: np.ndarray, scores: np.ndarray) -> Call:
    from mmcv.ops import nms

    tensors = torch.from_numpy(boxes), torch.from_numpy(scores)
    return lambda: nms(*tensors, IOU_THRESHOLD)[1]


def _mmcv_soft(boxes: np.ndarray, scores: np.ndarray) -> Call:
    from mmcv.ops import soft_nms

    tensors = torch.from_numpy(boxes), torch.from_numpy(scores)

    def call() -> object:
        detections, keep = soft_nms(*tensors, sigma=SIGMA, min_score=MIN_SCORE, method="gaussian")
        return keep, detections[:, 4]

    return call


HERE = {"nms": {"torchvision": _torchvision, "OpenCV": _opencv}, "soft": {"OpenCV": _opencv_soft}}
ELSEWHERE = {
    "nms": {
        "powerboxes": partial(_powerboxes, "nms"),
        "powerboxes R-tree": partial(_powerboxes, "rtree_nms"),
        "lsnms": _lsnms,
        "mmcv": _mmcv,
    },
    "soft": {"mmcv": _mmcv_soft},
}


def final_scores(output: object, scores: np.ndarray) -> np.ndarray:
    """Every candidate's score after a call, 0 if it was removed."""
    keep, lowered = output if isinstance(output, tuple) and output else (output, None)
    keep, result = np.asarray(keep, dtype=np.int64).reshape(-1), np.zeros_like(scores)
    result[keep] = scores[keep] if lowered is None else np.asarray(lowered).reshape(-1)
    return result


def time_calls(calls: list[Call], budget: float) -> tuple[float, list[object]]:
    """Seconds for all of `calls`, and their outputs."""
    outputs: list[object] = []

    def run_all() -> None:
        outputs[:] = [call() for call in calls]

    first = best_time(run_all, 0, min_runs=1)
    return (first if first > 1 else min(first, best_time(run_all, budget, min_runs=2))), outputs


def sweep(
    measure: Callable[[list[Image]], Result], cases: Cases, patience: float
) -> dict[tuple[str, int], Result]:
    """Measure every case but those that, going by the smaller ones, would take over `patience` seconds."""
    results: dict[tuple[str, int], Result] = {}
    for (series, size), images in cases.items():
        earlier = [(n, seconds) for (name, n), (seconds, _) in results.items() if name == series]
        if len(earlier) > 1:
            (n0, t0), (n1, t1) = earlier[-2:]
            if t1 * (size / n1) ** min(max(math.log(t1 / t0, n1 / n0), 1), 2) > patience:
                continue
        results[series, size] = measure(images)
    return results


def _measure(prepare: Callable[[np.ndarray, np.ndarray], Call], budget: float, images: list[Image]) -> Result:
    """A peer's time with one call for each class, or with the classes shifted apart if that is faster."""
    boxes, scores, classes = (np.concatenate(column) for column in zip(*images, strict=True))
    image_of = np.repeat(np.arange(len(images)), [len(image[1]) for image in images])

    def run(boxes: np.ndarray, groups: np.ndarray) -> Result:
        parts = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        seconds, outputs = time_calls([prepare(boxes[rows], scores[rows]) for rows in parts], budget)
        result = np.zeros_like(scores)
        for rows, output in zip(parts, outputs, strict=True):
            result[rows] = final_scores(output, scores[rows])
        return seconds / len(images), result

    results = [run(boxes, image_of * (classes.max() + 1) + classes)]
    if classes.any() and len(boxes) <= _MOST_SHIFTED * len(images):
        results.append(run(boxes + (classes[:, None] * (boxes.max() + 1)).astype(np.float32), image_of))
    return min(results, key=lambda result: result[0])


def measure_peers(peers: dict, cases: dict[str, Cases], budget: float, patience: float) -> dict:
    """Results by kind of work, then peer, then case."""
    return {
        kind: {
            name: sweep(partial(_measure, peer, budget), cases[kind], patience)
            for name, peer in named.items()
        }
        for kind, named in peers.items()
    }


if __name__ == "__main__":
    job, answer = map(Path, sys.argv[1:])
    answer.write_bytes(pickle.dumps(measure_peers(ELSEWHERE, *pickle.loads(job.read_bytes()))))
