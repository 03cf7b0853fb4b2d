"""`softer-iou learn-nms`: train a duplicate remover on a detector's candidates."""

import argparse
from pathlib import Path

from softer_iou.cli.sources import add_source_arguments, check_source, home, read_source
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

    from softer_iou.ablation.learning.remover import check_remover, learn_remover
    from softer_iou.ablation.subject import open_subject
    from softer_iou.data.policy import remover_images
    from softer_iou.files import claim_folder

    # The detector is over-confident on its training images, but their number outweighs that.
    subject = open_subject(read_source(args, args.learn_split), learn=not args.detections)
    datasets = remover_images(subject.plan, args.max_images)
    wanted = {"box_std", "pred_iou", *["features"] * (args.method == "relation")} - set(args.without)
    with claim_folder(path.parent):
        learning, checking = subject.label(datasets, home(args) / "learned", "features" in wanted)
        inputs = tuple(sorted(wanted & learning.candidates.fields))
        learn_remover(args.method, learning, inputs, args.steps).save(path)
    print(check_remover(path, checking))
