"""What an ablation costs. Prints Markdown.

    python benchmarks/ablation.py coco coco-x10
    python benchmarks/ablation.py real --run RUN --stock-config FILE --stock-weights FILE --data PATH

`real` sets it beside an evaluation by unmodified Detectron2 and one of ours. `coco` and `coco-x10` give the
time and peak memory of `softer-iou ablate --detections` on generated candidates; `coco-json` reads the same
candidates as COCO results. Imports are inside the functions, so that children start from a small parent.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from softer_iou.data import Dataset

GENERATED = {"coco": (5_000, "npz"), "coco-json": (5_000, "json"), "coco-x10": (50_000, "npz")}
CLASSES, OBJECTS, CANDIDATES, SIDE = 80, 8, 1000, 640


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        work()
    return time.perf_counter() - start


def generate(folder: Path, images: int, kind: str) -> None:
    """Labels, and candidates with every field: clusters around each object, and as many around nothing."""
    import numpy as np
    import torch

    from softer_iou.data import load_dataset
    from softer_iou.evaluation import write_results
    from softer_iou.postprocess import Detections
    from softer_iou.postprocess.candidates_file import Candidates

    torch.manual_seed(0)
    sizes = 16 * 20 ** torch.rand(images, 2 * OBJECTS, 1) * (0.6 + 0.4 * torch.rand(images, 2 * OBJECTS, 2))
    corners = (SIDE - sizes) * torch.rand(sizes.shape)
    labels = torch.randint(CLASSES, sizes.shape[:2])
    annotations = [
        {
            "image_id": i,
            "category_id": int(labels[i, j]),
            "bbox": [*corners[i, j].tolist(), *sizes[i, j].tolist()],
        }
        for i, j in np.ndindex(images, OBJECTS)
    ]
    coco = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": SIDE, "height": SIDE} for i in range(images)],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(CLASSES)],
        "annotations": annotations,
    }
    (folder / "labels.json").write_text(json.dumps(coco))

    image = torch.arange(images).repeat_interleave(CANDIDATES)
    cluster = torch.randint(2 * OBJECTS, image.shape)
    centre = torch.cat([corners, corners + sizes], dim=2)[image, cluster]
    scale = sizes.repeat(1, 1, 2)[image, cluster]
    std = scale * (0.03 + 0.12 * torch.rand(scale.shape))
    error = std * (torch.randn(std.shape) + 0.5 * torch.randn(images, 2 * OBJECTS, 4)[image, cluster])
    quality = (1 - (error / scale).abs().sum(1) / 1.5 + 0.08 * torch.randn(image.shape)).clamp(0, 1)
    confused = torch.rand(image.shape) < 0.2
    belief = (torch.rand(labels.shape) + 0.5 * (torch.arange(2 * OBJECTS) < OBJECTS))[image, cluster] / 1.5
    found = Detections(
        centre + error,
        0.05 + 0.95 * belief * torch.rand(image.shape) ** 2 * torch.where(confused, 0.2, 1),
        torch.where(confused, torch.randint(CLASSES, image.shape), labels[image, cluster]),
        images=image,
        box_std=0.7 * std,
        pred_iou=quality,
        next_boxes=centre + 0.9 * error,
        next_std=0.63 * std,
        next_iou=quality**0.9,
    )
    dataset = load_dataset(folder / "labels.json", need_images=False)
    if kind == "json":
        write_results(folder / "candidates.json", found, dataset)
    else:
        ids = [str(record.id) for record in dataset.images]
        Candidates(found, ids, list(dataset.class_names)).save(folder / "candidates.npz")


def generated_row(name: str) -> str:
    images, kind = GENERATED[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        maker = multiprocessing.get_context("spawn").Process(target=generate, args=(folder, images, kind))
        maker.start()
        maker.join()
        command = [sys.executable, Path(__file__).parents[1] / "tools" / "ablate.py", "--output", folder]
        command += ["--detections", folder / f"candidates.{kind}", "--data", folder / "labels.json"]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        elapsed = time.perf_counter() - started
    if status:
        sys.exit(f"{name}: the ablation failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu = usage.ru_utime + usage.ru_stime
    return f"| {images:,} | {images * CANDIDATES:,} | {kind} | {elapsed:.0f} | {cpu:.0f} | {peak / 1e9:.2f} |"


def stock_evaluation(config: Path, weights: Path, dataset: "Dataset", folder: Path) -> None:
    """What Detectron2's own `--eval-only` does, with nothing of ours but the labels."""
    import torch
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import get_cfg
    from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
    from detectron2.evaluation import COCOEvaluator, inference_on_dataset
    from detectron2.modeling import build_model
    from detectron2.structures import BoxMode

    records = [
        {
            "file_name": str(image.path),
            "image_id": number,
            "width": image.width,
            "height": image.height,
            "annotations": [
                {
                    "bbox": box.tolist(),
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "category_id": int(label),
                    "iscrowd": int(skip),
                }
                for box, label, skip in zip(
                    image.boxes, image.classes, image.crowd | image.difficult, strict=True
                )
            ],
        }
        for number, image in enumerate(dataset.images, 1)
    ]
    DatasetCatalog.register("benchmark", lambda: records)
    MetadataCatalog.get("benchmark").set(thing_classes=list(dataset.class_names))
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    model = build_model(cfg)
    DetectionCheckpointer(model).load(str(weights))
    evaluator = COCOEvaluator("benchmark", output_dir=str(folder))
    inference_on_dataset(model, build_detection_test_loader(cfg, "benchmark"), evaluator)


def real_table(args: argparse.Namespace, folder: Path) -> str:
    from softer_iou.ablation.collecting import run_live
    from softer_iou.ablation.report.files import write_report
    from softer_iou.ablation.search.methods import METHODS, capped
    from softer_iou.ablation.study import Options, run_study
    from softer_iou.ablation.subject import Source, open_subject
    from softer_iou.data import load_dataset
    from softer_iou.evaluation import evaluate
    from softer_iou.evaluation.coco import CocoEvaluator
    from softer_iou.postprocess import Pipeline
    from softer_iou.training.hardware import prepare_process

    prepare_process()
    whole = [load_dataset(args.data, split) for split in ("val", "test")]
    splits = [dataset.subset(range(len(dataset.images))[: args.limit]) for dataset in whole]
    stock = seconds(lambda: stock_evaluation(args.stock_config, args.stock_weights, splits[1], folder))

    subject = open_subject(Source(args.run, data=args.data))
    source = subject.run.detector
    splits = [dataset.with_classes(source.class_names) for dataset in splits]
    configured = Pipeline(subject.run.configured)
    run_live(source, splits[0].subset([0]), [configured])  # so that neither side pays for warming up
    ours = sum(
        seconds(lambda d=d: evaluate(run_live(source, d, [configured])[configured][0], d)) for d in splits
    )

    def ablate() -> None:
        study = run_study(subject, subject.label(splits, folder), Options(refine=False), folder)
        write_report(study, subject.run, folder, Source(args.run))

    ablation = seconds(ablate)
    reporting = subject.label(splits, folder)[1]
    evaluator = CocoEvaluator(reporting.truth)
    pipelines = filter(reporting.supports, (capped(spec, reporting.truth.cap) for spec in METHODS.values()))
    rows = [
        seconds(lambda p=p: (evaluator.precision(reporting.run(p)), reporting.latency_ms(p)))
        for p in pipelines
    ]
    test, both = len(splits[1].images), sum(len(dataset.images) for dataset in splits)
    table = [
        ("Evaluation by stock Detectron2", test, stock, ""),
        *(
            (f"One more pipeline, {name} of {len(rows)}", test, cost, f"1/{stock / cost:.0f} of stock")
            for name, cost in [("median", statistics.median(rows)), ("slowest", max(rows))]
        ),
        ("Our evaluation", both, ours, ""),
        ("Ablation with tuning and report, `--no-refine`", both, ablation, f"{ablation / ours:.2f} × ours"),
    ]
    lines = [f"| {name} | {count:,} | {cost:.3f} | {ratio} |" for name, count, cost, ratio in table]
    return "\n".join(["| Work | Images | Seconds | Ratio |", "|---|--:|--:|--:|", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=["real", *GENERATED])
    for flag in ("--run", "--stock-config", "--stock-weights", "--data"):
        parser.add_argument(flag, type=Path, metavar="PATH", help="for `real`")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="for `real`: the first N images of val and of test"
    )
    args = parser.parse_args()
    if "real" in args.parts and not all((args.run, args.stock_config, args.stock_weights, args.data)):
        parser.error("`real` needs --run, --stock-config, --stock-weights and --data")
    if generated := [part for part in args.parts if part in GENERATED]:
        print("| Images | Candidates | File | Seconds | CPU seconds | Peak GB |\n|--:|--:|---|--:|--:|--:|")
        for part in generated:
            print(generated_row(part), flush=True)
        print()
    if "real" in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(real_table(args, Path(scratch)))


if __name__ == "__main__":
    main()
