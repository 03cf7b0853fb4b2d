"""The source of candidates, as `ablate` and `learn-nms` both take it."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from softer_iou.errors import UserError

if TYPE_CHECKING:
    from softer_iou.data import Dataset
    from softer_iou.detectors.detectron2.source import DetectorSource


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "source",
        "RUN, --config with --weights, or --detections. With a model and --detections, the model's IoU "
        "branch judges the file's boxes.",
    ).add_argument
    add("run", type=Path, nargs="?", metavar="RUN", help="a folder with config.yaml and model_final.pth")
    add("--config", "--config-file", type=Path, metavar="FILE", help="a config of ours or Detectron2's")
    add("--weights", type=Path, metavar="FILE", help="the checkpoint (default: the run's or the config's)")
    add("--detections", type=Path, metavar="FILE", help="any detector's boxes: COCO results, or .npz")
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="the labelled dataset (default: the run's)")
    add("--tune-split", metavar="NAME", help="the split to fit on (default: val)")
    add("--split", metavar="NAME", help="the split to report on (default: test); a lone split is halved")
    add("--plugin", type=Path, action="append", default=[], metavar="FILE", help="a file of your stages")


def check_source(args: argparse.Namespace) -> None:
    """Refuse flags that name no source or two models, before anything slow is imported."""
    if (args.run and args.config) or not (has_model(args) or args.detections):
        raise UserError("Give one source: a RUN folder, --config with --weights, or --detections.")
    if args.run and not args.run.is_dir():
        raise UserError(f"{args.run} is not a run's folder. Give a file with --config or --detections.")
    if not has_model(args) and (args.weights or not args.data):
        raise UserError("--detections alone needs the labels, given with --data, and takes no --weights.")


def has_model(args: argparse.Namespace) -> bool:
    return bool(args.run or args.config)


def home(args: argparse.Namespace) -> Path:
    """The folder under which results for this source go by default."""
    folder = args.run or Path("runs")
    return folder / "standalone" / args.detections.stem if args.detections and has_model(args) else folder


def open_detector(args: argparse.Namespace) -> tuple["DetectorSource", list["Dataset"]]:
    """The detector, and the one or two splits to run it on. Sets `args.data` if the run supplies it."""
    from softer_iou.ablation.splits import splits_for_detector, splits_for_file
    from softer_iou.detectors.detectron2.config import find_config, load_config
    from softer_iou.detectors.detectron2.source import DetectorSource
    from softer_iou.evaluation import max_detections
    from softer_iou.evaluation.results import read_candidates
    from softer_iou.inference.iou_net import StandaloneSource
    from softer_iou.training.hardware import prepare_process

    prepare_process()
    config = find_config(args.config or args.run)
    trained_on = load_config(config).MODEL.SOFTER_IOU.DATA
    if not (args.data or trained_on):
        raise UserError(f"{config} does not record a dataset. Give the labelled one with --data.")
    args.data = args.data or Path(trained_on)
    if args.detections:
        given = read_candidates(args.detections)
        datasets = splits_for_file(args.data, args.tune_split, args.split, given, need_images=True)
        return StandaloneSource(config, args.weights, datasets, given), datasets
    trained_here = bool(trained_on) and Path(trained_on).resolve() == args.data.expanduser().resolve()
    datasets = splits_for_detector(args.data, args.tune_split, args.split, trained_here)
    cap = max(map(max_detections, datasets))
    return DetectorSource(config, args.weights, datasets[0].class_names, cap), datasets
