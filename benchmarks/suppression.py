"""NMS, Soft-NMS and the Soft-NMS + voting pipeline beside their peers, as a Markdown table.

    python benchmarks/suppression.py [--quick] [--candidates FILE]

mmcv, powerboxes and lsnms run from ./.conda-mmcv (see environment-mmcv.yml). The run fails if a peer's
output disagrees with ours.
"""

import argparse
import pickle
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import suppression_peers as peers
import torch
from matplotlib.figure import Figure
from suppression_peers import IOU_THRESHOLD, MIN_SCORE, SIGMA, Call, Cases, Image, Result
from timing import best_time, markdown_table, milliseconds

from softer_iou import Detections, Pipeline, ops
from softer_iou.postprocess.candidates_file import Candidates

PEER_PYTHON = Path(__file__).parents[1] / ".conda-mmcv" / "bin" / "python"
PIPELINE = Pipeline("soft_nms | variance_vote | top(100)")
MIN_AGREEMENT = 0.98  # peers round differently, and one flipped decision changes its neighbours'
REAL_IMAGES = 100


def generate(count: int, clustered: bool, num_classes: int) -> Image:
    """Clustered: up to 100 objects in 1,000 pixels, each found many times. Scattered: even density."""
    random = np.random.default_rng(count)
    objects = min(max(count // 50, 5), 100) if clustered else count
    centres = random.uniform(200, 200 + (1000 if clustered else 60 * count**0.5), (objects, 2))
    sizes = random.uniform(*((40, 200) if clustered else (16, 96)), (objects, 2))
    boxes, classes = (
        np.hstack([centres - sizes / 2, centres + sizes / 2]),
        random.integers(num_classes, size=objects),
    )
    if clustered:
        owner = random.integers(objects, size=count)
        boxes = boxes[owner] + random.normal(0, 0.08, (count, 4)) * np.tile(sizes, 2)[owner]
        # A detector gives an object's boxes its class most of the time, and some other class otherwise.
        classes = np.where(
            random.random(count) < 0.7, classes[owner], random.integers(num_classes, size=count)
        )
    return (
        boxes.astype(np.float32),
        random.permutation(np.linspace(0.06, 1, count, dtype=np.float32)),
        classes,
    )


def make_cases(sizes: list[int], candidates: Path | None) -> Cases:
    """The generated cases, and the first images of a candidates file."""
    cases = {
        (f"generated, {layout}, {classes}", size): [
            generate(size, layout == "clustered", int(classes.split()[0]))
        ]
        for layout in ("clustered", "scattered")
        for classes in ("1 class", "80 classes")
        for size in sizes
    }
    if candidates is not None:
        real = Candidates.load(candidates).detections
        real = real[(real.boxes[:, 2:] - real.boxes[:, :2] > 1).all(dim=1)]  # lsnms refuses empty boxes
        parts = [real[real.images == image] for image in real.images.unique()[:REAL_IMAGES]]
        images = [(d.boxes.float().numpy(), d.scores.float().numpy(), d.classes.numpy()) for d in parts]
        cases[f"real, mean of {len(parts)} images", sum(map(len, parts)) // len(parts)] = images
    return cases


def _our_nms(boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> Call:
    return partial(ops.nms, boxes, scores, IOU_THRESHOLD, classes if classes.any() else None)


def _our_soft_nms(boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> Call:
    return partial(
        ops.soft_nms,
        boxes,
        scores,
        sigma=SIGMA,
        min_score=MIN_SCORE,
        classes=classes if classes.any() else None,
    )


def _our_pipeline(boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> Call:
    std = 0.05 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return lambda: PIPELINE(Detections(boxes, scores, classes, box_std=std))


def _stock(boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor) -> Call:
    """Detectron2's inference on the smallest (RoIs, classes) table that holds the candidates."""
    from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference

    counts = classes.bincount()
    table = scores.new_zeros(int(counts.max()), len(counts) + 1)
    box_table = boxes.new_zeros(len(table), len(counts), 4)
    for label, count in enumerate(counts.tolist()):
        table[:count, label], box_table[:count, label] = scores[classes == label], boxes[classes == label]
    side = int(boxes.max()) + 1
    return partial(
        fast_rcnn_inference, [box_table.flatten(1)], [table], [(side, side)], 0.05, IOU_THRESHOLD, 100
    )


def _measure(
    prepare: Callable[..., Call], read: Callable[..., np.ndarray], budget: float, images: list[Image]
) -> Result:
    seconds, outputs = peers.time_calls([prepare(*map(torch.from_numpy, image)) for image in images], budget)
    return seconds / len(images), np.concatenate(
        [read(out, image[1]) for out, image in zip(outputs, images, strict=True)]
    )


def _stock_scores(output: tuple, _: np.ndarray) -> np.ndarray:
    return np.resize(output[0][0].scores.numpy(), 100)


def _plain_scores(images: list[Image]) -> np.ndarray:
    plain = Pipeline(f"nms({IOU_THRESHOLD}) | top(100)")
    return np.concatenate([np.resize(plain(Detections(*image)).scores.numpy(), 100) for image in images])


def _speed_ups(ours: dict, others: dict[str, dict]) -> dict[tuple[str, int], float]:
    """For each case that a peer ran, the fastest peer's time over ours. Every peer must agree with us."""
    ratios = {}
    for case, (seconds, scores) in ours.items():
        ran = {name: results[case] for name, results in others.items() if case in results}
        for name, (_, theirs) in ran.items():
            share = np.isclose(scores, theirs, rtol=1e-3, atol=0)[(scores > 0) | (theirs > 0)].mean()
            if share < MIN_AGREEMENT:
                raise SystemExit(f"{name} agrees with only {share:.1%} of our output on {case}")
        if ran:
            ratios[case] = min(their_seconds for their_seconds, _ in ran.values()) / seconds
    return ratios


def _summary(results: dict[str, tuple[dict, dict]], sizes: list[int], chart: Path | None) -> str:
    """The range of the speed-ups at each size, as a table and as a chart."""
    figure, rows = Figure(figsize=(6.4, 3.2), layout="constrained"), []
    axes = figure.subplots()
    for title, (ours, others) in results.items():
        ratios = _speed_ups(ours, others)
        real = [ratios.pop(case) for case in list(ratios) if case[0].startswith("real")]
        by_size = [[ratio for (_, size), ratio in ratios.items() if size == own] for own in sizes]
        cells = [f"{min(each):.1f} to {max(each):.1f}×" for each in by_size]
        rows.append([f"`{title}`", ", ".join(others), f"{real[0]:.1f}×" if real else "-", *cells])
        axes.plot(sizes, list(map(np.median, by_size)), "o-", label=title)
        axes.fill_between(sizes, list(map(min, by_size)), list(map(max, by_size)), alpha=0.15)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="generated boxes in an image",
        ylabel="times the fastest peer's speed",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False)
    if chart:
        figure.savefig(chart, dpi=130)
    return markdown_table(["Ours", "Peers", "Real boxes", *(f"{size:,} boxes" for size in sizes)], rows)


def on_cuda() -> str:
    """A Markdown table of milliseconds, for tensors that lie on the GPU."""
    from torchvision.ops import batched_nms

    rows = []
    for size in (100, 1000, 20_000):
        tensors = [torch.from_numpy(column).cuda() for column in generate(size, True, 80)]
        calls = [_our_nms(*tensors), _our_pipeline(*tensors), partial(batched_nms, *tensors, IOU_THRESHOLD)]
        times = [best_time(lambda call=call: (call(), torch.cuda.synchronize())) for call in calls]
        rows.append([f"{size:,}", *map(milliseconds, times)])
    return markdown_table(["Boxes", "`ops.nms`, ms", f"`{PIPELINE}`", "torchvision's NMS"], rows)


def _peers_elsewhere(*job: object) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "job"), Path(folder, "results")
        question.write_bytes(pickle.dumps(job))
        subprocess.run([PEER_PYTHON, "-W", "ignore", peers.__file__, question, answer], check=True)
        return pickle.loads(answer.read_bytes())


def run(quick: bool = False, candidates: Path | None = None, chart: Path | None = None) -> str:
    """A Markdown table of our speed over the fastest peer's, which is also drawn into `chart`."""
    sizes, budget, patience = (
        ([100, 1000], 0.02, 1) if quick else ([100, 1000, 5000, 20_000, 100_000], 0.1, 2)
    )
    exact = make_cases(sizes, candidates)
    # OpenCV's Soft-NMS takes whole pixels only.
    rounded = {case: [(b.round(), s, c) for b, s, c in images] for case, images in exact.items()}
    job = ({"nms": exact, "soft": rounded}, budget, patience)
    for prepare in (_our_nms, _our_soft_nms, _our_pipeline):  # compile or load the kernels
        prepare(*map(torch.from_numpy, generate(100, True, 1)))()

    def sweep(prepare: Callable[..., Call], read: Callable[..., np.ndarray], cases: Cases) -> dict:
        return peers.sweep(partial(_measure, prepare, read, budget), cases, patience)

    others = peers.measure_peers(peers.HERE, *job)
    if PEER_PYTHON.exists():
        others = {kind: others[kind] | more for kind, more in _peers_elsewhere(*job).items()}
    pipeline = sweep(_our_pipeline, lambda output, _: output.scores.numpy(), exact)
    # Stock inference is compared with what it should equal, our plain NMS.
    pipeline = {case: (seconds, _plain_scores(exact[case])) for case, (seconds, _) in pipeline.items()}
    results = {
        "ops.nms": (sweep(_our_nms, peers.final_scores, exact), others["nms"]),
        "ops.soft_nms": (sweep(_our_soft_nms, peers.final_scores, rounded), others["soft"]),
        str(PIPELINE): (pipeline, {"Detectron2's plain NMS": sweep(_stock, _stock_scores, exact)}),
    }
    return _summary(results, sizes, chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time suppression beside its peers.")
    parser.add_argument("--quick", action="store_true", help="100 and 1,000 boxes only, with few repeats")
    parser.add_argument(
        "--candidates", type=Path, metavar="FILE", help="a candidates file of a real detector"
    )
    print(run(**vars(parser.parse_args())))
