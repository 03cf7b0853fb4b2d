"""`softer-iou ablate`: compare and tune post-processors from one pass of the network."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from softer_iou.cli import run_or_exit
from softer_iou.cli.sources import add_source_arguments, add_view_arguments, check_source, home, read_source
from softer_iou.errors import UserError, printable

if TYPE_CHECKING:
    from softer_iou.ablation.report.findings import Findings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_view_arguments(parser)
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

    from softer_iou.ablation.job import ablate
    from softer_iou.ablation.study import Options
    from softer_iou.training import launch

    source, output = read_source(args), args.output or home(args) / "ablation"
    source = replace(source, tile=args.tile, flip=args.flip)
    if args.num_gpus > 1 and source.run and not launch.is_launched():
        return launch.spawn(run_or_exit, ("ablate", run, args), "auto", args.num_gpus)
    removers = sorted(home(args).glob("learned/*/remover.pth"))
    options = Options(args.pipeline, args.metric, args.budget_ms, not args.no_refine, removers)
    show(launch.run_in_group("auto", lambda: ablate(source, options, output)), output)
    return 0


def show(findings: "Findings | None", output: Path) -> None:
    """Print the table and where the report is. Of several processes, only the first has findings."""
    from softer_iou.ablation.report.tables import print_table

    if findings:
        print_table(findings)
        print(
            printable(f"Report: {output / 'report.html'}"),
            printable(f"Config: {output / 'best.yaml'}"),
            sep="\n",
        )
