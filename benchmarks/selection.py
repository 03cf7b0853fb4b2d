"""How often tuning on a few images leaves a user worse off, and how much of the possible gain it keeps.

    python benchmarks/selection.py CANDIDATES --data PATH [--own PIPELINE] [--correct]

Each draw takes some of the file's images at random, chooses on them as `ablate` does, and scores that choice
against the baseline on all the other images. The possible gain is that of the choice made on all the images,
on those same images, so it is on the high side.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from softer_iou import Detections, Pipeline
from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.ablation.learning.corrector import learn_correctors
from softer_iou.ablation.search.methods import METHODS, capped
from softer_iou.ablation.search.selection import select
from softer_iou.ablation.search.tuning import Tuner
from softer_iou.evaluation import open_results, tie_results
from softer_iou.evaluation.matching import Matches

TOLERATED_LOSS = 0.5


def read_pool(file: Path, data: Path) -> LabelledCandidates:
    """The images that the file covers and that would be tuned or reported on, as one split."""
    tied = tie_results(open_results(file), data)
    parts = [part for part in (tied.plan.tuning, tied.plan.reporting) if part]
    per_image = [each for part in parts for each in tied.detections(part).by_image(len(part.images))]
    dataset = replace(parts[0], images=[image for part in parts for image in part.images])
    return LabelledCandidates(Detections.join_images(per_image), dataset)


def subset(pool: LabelledCandidates, chosen: np.ndarray) -> LabelledCandidates:
    kept = pool.candidates[torch.from_numpy(chosen)[pool.candidates.images]]
    renumbered = kept.replace(images=torch.from_numpy(chosen.cumsum() - 1)[kept.images])
    return LabelledCandidates(renumbered, pool.dataset.subset(np.flatnonzero(chosen)))


def choose(split: LabelledCandidates, args: argparse.Namespace, folder: Path) -> tuple[Pipeline, Pipeline]:
    """The baseline and the tuned pipeline."""
    cap = split.truth.cap
    baselines = {
        spec: Pipeline(spec) for spec in ([args.own] if args.own else ["as_given", f"nms | top({cap})"])
    }
    correctors = [*learn_correctors(split, None, folder).values()] if args.correct else []
    tuner = Tuner(split, "AP", cap, None, correctors, args.cross_validate)
    chosen = select(tuner, split, baselines, None, [capped(spec, cap) for spec in METHODS.values()])
    return baselines[chosen.baseline_name], chosen.tuned.uncalibrated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("candidates", type=Path, help="a results file, or an ablation's candidates.npz")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--own", metavar="PIPELINE", help="a model's own; by default as given, or NMS")
    parser.add_argument("--correct", action="store_true", help="also learn a corrector on each draw")
    parser.add_argument("--cross-validate", action="store_true", help="treat each draw as a lone split")
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 50, 100, 200, 500])
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pool, rng = read_pool(args.candidates, args.data), np.random.default_rng(args.seed)

    @lru_cache(maxsize=32)
    def matches(pipeline: Pipeline) -> Matches:
        return Matches.of(pool.run(pipeline), pool.truth)

    def gain(baseline: Pipeline, tuned: Pipeline, images: np.ndarray) -> float:
        before, after = (matches(each).ap(images.astype(np.uint8)[None])[0] for each in (baseline, tuned))
        return after - before

    with tempfile.TemporaryDirectory() as folder:
        possible = gain(*choose(pool, args, Path(folder)), np.ones(len(pool), bool))
        print(f"{len(pool):,} images; the possible gain is {possible:.2f} AP.\n")
        print(f"| Images | Draws that lose over {TOLERATED_LOSS} | Worst | Mean gain | Share kept |")
        print("|--:|--:|--:|--:|--:|")
        for size in args.sizes:
            draws = [rng.permutation(len(pool)) < size for _ in range(args.draws)]
            gains = np.array([gain(*choose(subset(pool, each), args, Path(folder)), ~each) for each in draws])
            share = f"{gains.mean() / possible:.0%}" if possible > 0 else "-"
            losses = f"{(gains < -TOLERATED_LOSS).sum()} of {args.draws}"
            print(f"| {size} | {losses} | {gains.min():+.2f} | {gains.mean():+.2f} | {share} |", flush=True)


if __name__ == "__main__":
    main()
