"""`softer-iou ablate`: compare and tune post-processors from one pass of the network."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from softer_iou.errors import UserError

if TYPE_CHECKING:
    from softer_iou.ablation.inputs import Inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "source (one of RUN, --config with --weights, or --detections)"
    ).add_argument
    add("run", type=Path, nargs="?", metavar="RUN", help="a folder with config.yaml and model_final.pth")
    add(
        "--config", "--config-file", type=Path, metavar="FILE", help="a config of ours or of stock Detectron2"
    )
    add("--weights", type=Path, metavar="FILE", help="the checkpoint (default: the run's or the config's)")
    add("--detections", type=Path, metavar="FILE", help="boxes before NMS: COCO results, or candidates.npz")
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="the labelled dataset (default: the one that RUN trained on)",
    )
    add("--tune-split", metavar="NAME", help="the split to tune on (default: val)")
    add("--split", metavar="NAME", help="the split to report on (default: test); a lone split is halved")
    add("--pipeline", nargs="+", action="extend", default=[], metavar="SPEC", help="further rows")
    add(
        "--plugin",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file of your stages",
    )
    add(
        "--metric",
        default="AP",
        metavar="NAME",
        help="tune for AP (default), AP50, AP75, AP90, APs, APm or APl",
    )
    add("--budget-ms", type=float, metavar="MS", help="the most that the tuned pipeline may add per image")
    add(
        "--no-refine",
        action="store_true",
        help="skip the default rows that need a second pass of the network",
    )
    add("--output", type=Path, metavar="DIR", help="default: RUN/ablation, or runs/ablation")


def run(args: argparse.Namespace) -> None:
    if sum(given is not None for given in (args.run, args.config, args.detections)) != 1:
        raise UserError("Give one source: a RUN folder, --config with --weights, or --detections.")
    if args.run and not args.run.is_dir():
        raise UserError(f"{args.run} is not a run's folder. Give a file with --config or --detections.")
    if args.detections and (args.weights or not args.data):
        raise UserError("--detections needs the labels, given with --data, and takes no --weights.")
    if args.budget_ms is not None and not args.budget_ms > 0:
        raise UserError("--budget-ms must be a positive number of milliseconds.")

    from softer_iou.ablation.inputs import Inputs
    from softer_iou.ablation.report import write_report
    from softer_iou.ablation.study import Options, run_study
    from softer_iou.ablation.tables import print_table
    from softer_iou.postprocess import load_plugin

    for file in args.plugin:
        load_plugin(file)
    options = Options(args.pipeline, args.metric, args.budget_ms, refine=not args.no_refine)
    output = args.output or (args.run or Path("runs")) / "ablation"
    if args.detections:
        inputs = Inputs.from_file(args.detections, args.data, args.tune_split, args.split)
    else:
        inputs = _run_detector(args, output)
    study = run_study(inputs, options)
    title = (args.run or args.weights or args.config or args.detections).resolve().name
    print_table(write_report(study, inputs, output, title))
    print(f"Report: {output / 'report.html'}\nConfig: {output / 'best.yaml'}")


def _run_detector(args: argparse.Namespace, output: Path) -> "Inputs":
    if find_spec("detectron2") is None:
        raise UserError("Running a detector needs Detectron2 (see the README); --detections does not.")

    from softer_iou.ablation.inputs import Inputs
    from softer_iou.ablation.splits import splits_for_detector
    from softer_iou.engine.config import find_config, load_config
    from softer_iou.engine.source import DetectorSource
    from softer_iou.evaluation import max_detections
    from softer_iou.postprocess import Pipeline

    config = find_config(args.config or args.run)
    trained_on = load_config(config).MODEL.SOFTER_IOU.DATA
    if not (data := args.data or trained_on):
        raise UserError(f"{config} does not record a dataset. Give the labelled one with --data.")
    trained_here = bool(trained_on) and Path(trained_on).resolve() == Path(data).expanduser().resolve()
    datasets = splits_for_detector(Path(data), args.tune_split, args.split, trained_here)
    source = DetectorSource(config, args.weights, datasets[0].class_names, max(map(max_detections, datasets)))
    for spec in (source.pipeline, *args.pipeline):
        Pipeline(spec).check(source.available)
    output.mkdir(parents=True, exist_ok=True)  # an unwritable folder fails before the pass, not after it
    return Inputs.from_source(source, datasets, output)
