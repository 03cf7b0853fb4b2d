"""`softer-iou predict`: detect objects in images, folders and video."""

import argparse
from dataclasses import replace
from pathlib import Path

from softer_iou.cli.sources import add_view_arguments
from softer_iou.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, or a config such as best.yaml")
    add("images", type=Path, nargs="+", metavar="IMAGES", help="images, videos and folders of them")
    add("--output", type=Path, metavar="DIR", help="an empty folder (default: a new one, runs/predictions)")
    add("--detections", type=Path, nargs="+", metavar="FILE", help="other detectors' boxes in these images")
    add(
        "--class-map",
        metavar="MAP",
        help="with --detections, its names to the run's: couch=sofa,... or a file",
    )
    add("--pipeline", metavar="SPEC", help="in place of the run's post-processing")
    add("--threshold", type=float, metavar="SCORE", help="in place of the run's lowest score")
    add_view_arguments(parser)
    add("--format", choices=("coco", "yolo", "voc"), help="also write a labelled dataset, into DIR/dataset")
    add("--no-pictures", action="store_true", help="draw no pictures or videos")
    add("--plugin", action="append", default=[], metavar="FILE", help="a Python file of your stages")


def run(args: argparse.Namespace) -> None:
    from softer_iou.data.class_map import read_class_map
    from softer_iou.data.images import find_white_level
    from softer_iou.inference.media import DATASET, RESULTS, find_files, fresh_folder, predict_files
    from softer_iou.inference.predictor import Predictor
    from softer_iou.inference.stored_boxes import improve_stored
    from softer_iou.postprocess import Pipeline, load_plugin
    from softer_iou.training.hardware import prepare_process

    if args.detections and (args.tile or args.flip):
        raise UserError(
            "--tile and --flip run the detector, and with --detections the boxes come from a file."
        )
    for plugin in args.plugin:
        load_plugin(plugin)
    prepare_process()
    with fresh_folder(args.output, Path("runs/predictions")) as output:
        files = find_files(args.images)
        predictor = Predictor(args.run, args.pipeline, args.threshold, tile=args.tile, flip=args.flip)
        improve = None
        if not predictor.run.has_white_level:
            predictor.run = replace(predictor.run, white_level=find_white_level(files))
        if args.detections:
            if (opened := predictor.run).detector and not args.pipeline:
                predictor.pipeline = Pipeline(opened.for_other_boxes or opened.untuned_for_other_boxes())
                predictor.score_threshold = (
                    opened.score_threshold if args.threshold is None else args.threshold
                )
            improve = improve_stored(predictor, args.detections, files, read_class_map(args.class_map))
        elif args.class_map:
            raise UserError("--class-map needs --detections FILE.")
        else:
            predictor.run.check_detects()
        failed = predict_files(predictor, files, output, not args.no_pictures, improve, args.format)
    print(printable(f"Scores from {predictor.score_threshold:.3g}, after: {predictor.pipeline}"))
    print(printable(f"{len(files) - len(failed)} of {len(files)} files: {output / RESULTS}"))
    if args.format:
        print(printable(f"{args.format.upper()} dataset: {output / DATASET}"))
    if failed:
        raise UserError(f"{len(failed)} of the files were not processed in full, such as {failed[0]}")
