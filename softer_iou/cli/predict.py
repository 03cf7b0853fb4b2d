"""`softer-iou predict`: detect objects in images, folders and video."""

import argparse
from pathlib import Path

from softer_iou.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, or a config such as best.yaml")
    add("images", type=Path, nargs="+", metavar="IMAGES", help="images, videos and folders of them")
    add("--output", type=Path, metavar="DIR", help="an empty folder (default: a new one, runs/predictions)")
    add("--pipeline", metavar="SPEC", help="in place of the run's post-processing")
    add("--threshold", type=float, metavar="SCORE", help="in place of the run's lowest score")
    add("--no-pictures", action="store_true", help="write only the JSON")
    add("--plugin", action="append", default=[], metavar="FILE", help="a Python file of your stages")


def run(args: argparse.Namespace) -> None:
    from softer_iou.inference.media import RESULTS, find_files, fresh_folder, predict_files
    from softer_iou.inference.predictor import Predictor
    from softer_iou.postprocess import load_plugin
    from softer_iou.training.hardware import prepare_process

    for plugin in args.plugin:
        load_plugin(plugin)
    prepare_process()
    with fresh_folder(args.output, Path("runs/predictions")) as output:
        files = find_files(args.images)
        predictor = Predictor(args.run, args.pipeline, args.threshold)
        failed = predict_files(predictor, files, output, pictures=not args.no_pictures)
    print(f"Scores from {predictor.score_threshold:.3g}, after: {predictor.pipeline}")
    print(printable(f"{len(files) - len(failed)} of {len(files)} files: {output / RESULTS}"))
    if failed:
        raise UserError(f"{len(failed)} of the files were not processed in full, such as {failed[0]}")
