"""The options that name a source of candidates and its images, which several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from softer_iou.errors import UserError

if TYPE_CHECKING:
    from softer_iou.ablation.subject import Source


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "source",
        "RUN, --config with --weights, or --detections. With a model and --detections, the model's IoU "
        "branch judges the file's boxes.",
    ).add_argument
    add("run", type=Path, nargs="?", metavar="RUN", help="the folder that `train` or `fit` wrote")
    add("--config", "--config-file", type=Path, metavar="FILE", help="a config of ours or Detectron2's")
    add("--weights", metavar="FILE", help="the checkpoint or its URL (default: the run's or the config's)")
    add("--detections", type=Path, metavar="FILE", help="any detector's boxes, in a results file or folder")
    parser.add_argument("--data", type=Path, metavar="PATH", help="the labelled dataset (default: the run's)")
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--class-map", metavar="MAP", help="the detector's names to the dataset's: couch=sofa,... or a file")
    add("--tune-split", metavar="NAME", help="the split to make choices on (default: val)")
    add(
        "--split",
        metavar="NAME",
        help="the split to report on (default: test); a lone one is cross-validated",
    )
    add("--plugin", type=Path, action="append", default=[], metavar="FILE", help="a file of your stages")


def add_view_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tile", type=int, metavar="SIZE", help="detect in tiles of this many pixels a side; 0 for none")
    add("--flip", action=argparse.BooleanOptionalAction, help="also detect in the mirror image, and merge")


def check_source(args: argparse.Namespace) -> None:
    """Refuse flags that name no source or two models, before anything slow is imported."""
    if (args.run and args.config) or not (args.run or args.config or args.detections):
        raise UserError("Give one source: a RUN folder, --config with --weights, or --detections.")
    if args.run and not args.run.is_dir():
        raise UserError(f"{args.run} is not a run's folder. Give a file with --config or --detections.")
    if not (args.run or args.config) and (args.weights or not args.data):
        raise UserError("--detections alone needs the labels, given with --data, and takes no --weights.")


def home(args: argparse.Namespace) -> Path:
    """The folder under which results for this source go by default."""
    folder = args.run or Path("runs")
    standalone = args.detections and (args.run or args.config)
    return folder / "standalone" / args.detections.stem if standalone else folder


def read_source(args: argparse.Namespace, train_split: str | None = None) -> "Source":
    """The source that `args` names. This also loads the plug-ins and prepares the process for a network."""
    from softer_iou.ablation.subject import Source
    from softer_iou.data.class_map import read_class_map
    from softer_iou.postprocess import load_plugin
    from softer_iou.training.hardware import prepare_process

    for file in args.plugin:
        load_plugin(file)
    if run := args.run or args.config:
        prepare_process()
    class_map, splits = read_class_map(args.class_map), (train_split, args.tune_split, args.split)
    return Source(run, args.weights, args.detections, args.data, class_map, *splits)
