"""`softer-iou export`: write the network as ONNX."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, or a config such as best.yaml")
    add("--output", type=Path, metavar="FILE", help="default: model.onnx in the run's folder")
    add("--pipeline", metavar="SPEC", help="the post-processing, in place of the run's")
    add("--with-pipeline", action="store_true", help="one graph from pixels to final boxes")
    add("--sample", type=Path, action="append", default=[], metavar="IMAGE", help="an image to compare on")
    add("--plugin", action="append", default=[], metavar="FILE", help="a Python file of your stages")


def run(args: argparse.Namespace) -> None:
    from softer_iou.detectors.fit_record import fit_folder
    from softer_iou.errors import UserError

    if fit_folder(args.run):
        raise UserError(f"{args.run} is not a run of a Detectron2 model, and only those can be exported.")

    from softer_iou.inference.export import export_onnx
    from softer_iou.inference.predictor import Predictor
    from softer_iou.postprocess import load_plugin
    from softer_iou.training.hardware import prepare_process

    for plugin in args.plugin:
        load_plugin(plugin)
    prepare_process()
    path = args.output or (args.run if args.run.is_dir() else args.run.parent) / "model.onnx"
    predictor = Predictor(args.run, args.pipeline, device="cpu")
    predictor.run.check_detects()
    export_onnx(predictor, path, args.sample, args.with_pipeline)
    print(f"Wrote {path}")
