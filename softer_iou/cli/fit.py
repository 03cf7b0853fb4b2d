"""`softer-iou fit`: learn what can be learned about any detector, tune, and report."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from softer_iou.cli import train
from softer_iou.cli.ablate import show
from softer_iou.cli.sources import add_shared_arguments, read_source
from softer_iou.errors import UserError

_LONG_EDGE = 1333 / 800  # the most, in short edges, as in Detectron2's defaults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--detections",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="any detector's results; several are merged",
    )
    add("--model", metavar="SPEC", help="hf:NAME_OR_FOLDER, torchvision:NAME, or an Ultralytics .pt file")
    add("--config", "--config-file", type=Path, metavar="FILE", help="a Detectron2 config")
    add = parser.add_argument
    add("--weights", metavar="FILE", help="the checkpoint of a Detectron2 or torchvision model")
    add("--data", type=Path, required=True, metavar="PATH", help="a COCO, VOC or YOLO dataset")
    add("--output", type=Path, default=Path("runs/fit"), metavar="RUN", help="default: runs/fit")
    add("--resume", action="store_true", help="not needed: the same command always continues its fit")
    add("--train-split", metavar="NAME", help="the split to learn on (default: train)")
    add_shared_arguments(parser)
    add = parser.add_argument_group("with --model or --config").add_argument
    add("--input-size", type=int, metavar="PIXELS", help="the images' short edge (default: the model's own)")
    add("--steps", type=int, metavar="N", help="how long the heads train")
    add("--max-images", type=int, metavar="N", help="with --model, the most images to learn on")
    add(
        "--disk-gb", type=float, metavar="GB", help="with --model, the room for its cached maps (default: 20)"
    )
    parser.set_defaults(run=None)


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.config:
        return _fit_detectron2(args)

    from softer_iou.ablation.fitting import fit_detections, fit_model
    from softer_iou.detectors.frozen import HeadSettings
    from softer_iou.training.hardware import prepare_process

    source = read_source(args, args.train_split)
    if args.detections:
        findings = fit_detections([replace(source, detections=file) for file in args.detections], args.output)
    else:
        prepare_process()
        settings = HeadSettings(max_images=args.max_images)
        settings = replace(settings, disk_gb=args.disk_gb or settings.disk_gb)
        if args.steps:
            settings = replace(
                settings, schedule=replace(settings.schedule, steps=args.steps), max_epochs=None
            )
        findings = fit_model(
            args.model,
            args.data,
            args.output,
            weights=args.weights,
            input_size=args.input_size,
            class_map=source.class_map,
            train_split=args.train_split,
            tune_split=args.tune_split,
            report_split=args.split,
            settings=settings,
        )
    show(findings, args.output / "ablation")
    return 0


def _check(args: argparse.Namespace) -> None:
    """Refuse an option that this kind of detector would ignore, and a number that is not positive."""
    numbers = ["input_size", "steps", "max_images", "disk_gb"]
    unused = ["weights", *numbers] if args.detections else numbers[2:] if args.config else []
    for name in ["weights", *numbers]:
        value, flag = getattr(args, name), f"--{name.replace('_', '-')}"
        if value is not None and name in unused:
            raise UserError(f"{flag} does not apply to {'--detections' if args.detections else '--config'}.")
        if value is not None and name in numbers and not 0 < value < math.inf:
            raise UserError(f"{flag} must be a positive number.")


def _fit_detectron2(args: argparse.Namespace) -> int:
    """Run `train --freeze-detector`, and continue a run only if it was started with the same options."""
    from softer_iou.data.class_map import read_class_map
    from softer_iou.detectors.detectron2.config import find_config, load_config
    from softer_iou.detectors.detectron2.run_folder import trained_weights
    from softer_iou.detectors.fit_record import DETECTRON2_RECORD, FitRecord
    from softer_iou.files import claim_folder

    config = find_config(args.config)
    cfg = load_config(config)
    if cfg.MODEL.SOFTER_IOU.IOU.ENABLED:
        raise UserError(
            f"{config} has an IoU branch already: tune it with `softer-iou ablate`, or train its heads on "
            "other data with `softer-iou train --freeze-detector`."
        )
    weights = args.weights or trained_weights(config, cfg)
    weights = weights if "://" in weights else str(Path(weights).resolve())
    record = FitRecord(
        data=str(args.data.expanduser().resolve()),
        class_names=[],
        class_map=read_class_map(args.class_map),
        model=str(config.resolve()),
        weights=weights,
        input_size=args.input_size,
        train_split=args.train_split,
        tune_split=args.tune_split,
        report_split=args.split,
    )
    settings = {
        "MODEL.SOFTER_IOU.IOU.ENABLED": True,
        "MODEL.SOFTER_IOU.SPLITS.TRAIN": args.train_split,
        "MODEL.SOFTER_IOU.SPLITS.TUNE": args.tune_split,
        "MODEL.SOFTER_IOU.SPLITS.REPORT": args.split,
        "SOLVER.MAX_ITER": args.steps,
    }
    if size := args.input_size:
        settings |= {"INPUT.MIN_SIZE_TEST": size, "INPUT.MIN_SIZE_TRAIN": [size, size]}
        settings |= dict.fromkeys(["INPUT.MAX_SIZE_TEST", "INPUT.MAX_SIZE_TRAIN"], round(size * _LONG_EDGE))
    train.add_arguments(parser := argparse.ArgumentParser())
    training = parser.parse_args(
        [f"--config={config}", f"--weights={weights}", "--freeze-detector", "--resume"]
    )
    vars(training).update(
        {name: getattr(args, name) for name in ("data", "class_map", "plugin")},
        output=str(args.output),
        overrides=[word for key, value in settings.items() if value for word in (key, str(value))],
        score=False,
    )
    with claim_folder(args.output):
        record.start(args.output, DETECTRON2_RECORD)
        return train.run(training)
