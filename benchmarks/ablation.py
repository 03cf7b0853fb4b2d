"""The time and peak memory of `softer-iou ablate --detections`, on generated candidates.

    python benchmarks/ablation.py coco coco-x10

`coco-json` reads the candidates of `coco` as COCO results. Imports are inside the functions, so that children
start from a small parent.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

GENERATED = {"coco": (5_000, "npz"), "coco-json": (5_000, "json"), "coco-x10": (50_000, "npz")}
CLASSES, OBJECTS, CANDIDATES, SIDE = 80, 8, 1000, 640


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


def run(names: Sequence[str] = ("coco", "coco-x10")) -> str:
    """A Markdown table, with a row for each of the `GENERATED` inputs that are named."""
    header = "| Images | Candidates | File | Seconds | CPU seconds | Peak GB |\n|--:|--:|---|--:|--:|--:|"
    return "\n".join([header, *map(generated_row, names)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=GENERATED)
    print(run(parser.parse_args().names))
