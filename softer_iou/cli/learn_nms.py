"""`softer-iou learn-nms`: train a duplicate remover on a detector's candidates."""

import argparse
from pathlib import Path

from softer_iou.cli.sources import add_source_arguments, check_source, has_model, home, open_detector
from softer_iou.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", choices=["relation", "gossipnet", "convnms", "yesnet"])
    add_source_arguments(parser)
    add = parser.add_argument
    add("--learn-split", metavar="NAME", help="default: train, or with --detections part of val")
    add("--max-images", type=int, default=1000, metavar="N", help="to learn on (default: 1000)")
    add(
        "--without", action="append", default=[], choices=["box_std", "pred_iou", "features"], help="an input"
    )
    add("--steps", type=int, metavar="N", help="default: six passes over the images, in 200 to 3000 steps")
    add("--output", type=Path, metavar="DIR", help="default: RUN/learned/METHOD, or runs/learned/METHOD")


def run(args: argparse.Namespace) -> None:
    check_source(args)
    path = (args.output or home(args) / "learned" / args.method) / "remover.pth"
    if path.exists():
        raise UserError(f"{path} exists, and is not overwritten: remove it, or choose another --output.")
    if args.max_images < 1 or (args.steps is not None and args.steps < 1):
        raise UserError("--steps and --max-images must be at least 1.")

    from softer_iou.ablation.bench import Bench
    from softer_iou.ablation.learning import check_remover, learn, learning_images
    from softer_iou.ablation.network_pass import collect
    from softer_iou.ablation.splits import splits_for_file
    from softer_iou.data import list_splits, load_dataset
    from softer_iou.evaluation.results import read_candidates
    from softer_iou.postprocess import load_plugin

    for file in args.plugin:
        load_plugin(file)
    if not has_model(args):
        source, candidates = None, read_candidates(args.detections)
        datasets = splits_for_file(args.data, args.tune_split, args.split, candidates)
    else:
        source, datasets = open_detector(args)
    # The detector is over-confident on its training images, but their number outweighs that.
    name = args.learn_split or (
        "train" if not args.detections and "train" in list_splits(args.data) else None
    )
    pool = load_dataset(args.data, name, need_images=bool(source)) if name else None
    parts = learning_images(datasets, pool, args.max_images)
    wanted = {"box_std", "pred_iou", *["features"] * (args.method == "relation")} - set(args.without)
    inputs = tuple(sorted(wanted & (source.available if source else candidates.detections.fields)))
    if source:
        parts = [part.with_classes(source.class_names) for part in parts]
        candidates = collect(source, parts, home(args) / "learned" / "candidates.npz", "features" in inputs)

    learning, checking = (Bench(candidates, part) for part in parts)
    learn(args.method, learning, inputs, args.steps).save(path)
    print(check_remover(path, checking))
