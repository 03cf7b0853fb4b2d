"""`softer-iou ablate`: compare and tune post-processors from one pass of the network."""

import argparse
from pathlib import Path

from softer_iou.cli import run_or_exit
from softer_iou.cli.sources import add_source_arguments, check_source, has_model, home, open_detector
from softer_iou.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument
    add("--pipeline", nargs="+", action="extend", default=[], metavar="SPEC", help="further rows")
    add("--metric", default="AP", metavar="NAME", help="tune for AP, AP50, AP75, AP90, APs, APm or APl")
    add("--budget-ms", type=float, metavar="MS", help="the most that the tuned pipeline may add per image")
    add("--no-refine", action="store_true", help="skip the default rows with refine, which are slow")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes that collect the candidates")
    add("--output", type=Path, metavar="DIR", help="default: RUN/ablation, or runs/ablation")


def run(args: argparse.Namespace) -> int:
    check_source(args)
    if args.budget_ms is not None and not args.budget_ms > 0:
        raise UserError("--budget-ms must be a positive number of milliseconds.")

    from softer_iou.ablation.inputs import Inputs
    from softer_iou.ablation.report import write_report
    from softer_iou.ablation.study import Options, run_study
    from softer_iou.ablation.tables import print_table
    from softer_iou.postprocess import Pipeline, load_plugin

    for file in args.plugin:
        load_plugin(file)
    removers = sorted(home(args).glob("learned/*/remover.pth"))
    options = Options(args.pipeline, args.metric, args.budget_ms, not args.no_refine, removers)
    output = args.output or home(args) / "ablation"
    if not has_model(args):
        inputs = Inputs.from_file(args.detections, args.data, args.tune_split, args.split)
    else:
        from softer_iou.detectors.detectron2.config import load_config
        from softer_iou.training import launch

        def collect() -> Inputs:
            source, datasets = open_detector(args)
            for spec in args.pipeline:
                Pipeline(spec).check(source.available)
            output.mkdir(parents=True, exist_ok=True)  # if it cannot be made, fail before the pass
            return Inputs.from_source(source, datasets, output)

        cfg = load_config(args.config or args.run)
        if args.num_gpus > 1 and not launch.is_launched():
            return launch.spawn(run_or_exit, ("ablate", run, args), cfg.MODEL.DEVICE, args.num_gpus)
        if (collected := launch.run_in_group(cfg.MODEL.DEVICE, collect)) is None:
            return 0  # the first process does the rest
        inputs = collected
    study = run_study(inputs, options)
    title = (args.detections or args.run or args.weights or args.config).resolve().name
    print_table(write_report(study, inputs, output, title))
    print(f"Report: {output / 'report.html'}\nConfig: {output / 'best.yaml'}")
    return 0
