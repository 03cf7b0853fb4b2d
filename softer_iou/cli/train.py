"""`softer-iou train`: train a detector, or score a trained one."""

import argparse
from functools import partial
from pathlib import Path

from softer_iou.cli import run_or_exit
from softer_iou.cli.ablate import show
from softer_iou.cli.sources import add_view_arguments
from softer_iou.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        "--config-file",
        required=True,
        metavar="FILE",
        help="a YAML file, or a shipped one's name",
    )
    add("--data", type=Path, metavar="PATH", help="a COCO, VOC or YOLO dataset, in place of DATASETS")
    add("--output", metavar="DIR", help="the run's folder (default: OUTPUT_DIR)")
    add("--weights", metavar="FILE", help="weights to start from, or to score")
    add("--freeze-detector", action="store_true", help="train only the added heads, on a short schedule")
    add("--resume", action="store_true", help="continue from the folder's last checkpoint")
    add("--eval-only", action="store_true", help="score without training")
    add("--split", metavar="NAME", help="the split to score (default: val, or the only one)")
    add("--class-map", metavar="MAP", help="the dataset's names for the weights' classes: couch=sofa,...")
    add("--pipeline", metavar="SPEC", help='post-processing, such as "soft_nms | variance_vote | top(100)"')
    add_view_arguments(parser)
    add("--plugin", action="append", default=[], metavar="FILE", help="import your stages or datasets")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes on this machine")
    add("overrides", nargs="*", metavar="KEY VALUE", help="config settings")
    parser.set_defaults(score=True)  # `fit` leaves the scoring to its ablation


def run(args: argparse.Namespace) -> int:
    from softer_iou.data.class_map import read_class_map
    from softer_iou.detectors.detectron2 import jobs, run_folder
    from softer_iou.detectors.detectron2.config import find_config, load_config
    from softer_iou.postprocess import load_plugin
    from softer_iou.training import launch
    from softer_iou.training.hardware import prepare_process

    if args.eval_only and args.freeze_detector:
        raise UserError("--freeze-detector trains, and --eval-only does not: give one of them")
    for plugin in args.plugin:
        load_plugin(plugin)
    config, class_map = find_config(args.config), read_class_map(args.class_map)
    # A run is resumed and scored where it lies now, which its config cannot know.
    in_place = (
        (args.resume or args.eval_only)
        and "OUTPUT_DIR" not in args.overrides
        and run_folder.is_run_config(config)
    )
    flags = {
        "MODEL.SOFTER_IOU.DATA": args.data and str(args.data.expanduser().resolve()),
        "MODEL.SOFTER_IOU.PIPELINE": args.pipeline,
        "MODEL.SOFTER_IOU.TILE": None if args.tile is None else str(args.tile),
        "MODEL.SOFTER_IOU.FLIP": None if args.flip is None else str(args.flip),
        "MODEL.WEIGHTS": args.weights,
        "OUTPUT_DIR": args.output or (in_place and str(config.parent)),
    }
    overrides = args.overrides + [word for pair in flags.items() if pair[1] for word in pair]
    cfg = load_config(config, overrides, training=not args.eval_only, freeze_detector=args.freeze_detector)
    if args.num_gpus > 1 and not launch.is_launched():
        return launch.spawn(run_or_exit, ("train", run, args), cfg.MODEL.DEVICE, args.num_gpus)

    if args.eval_only:
        named = "MODEL.WEIGHTS" in overrides and not args.resume
        weights = cfg.MODEL.WEIGHTS if named else run_folder.trained_weights(config, cfg, args.resume)
        is_tuned = cfg.MODEL.SOFTER_IOU.TUNED_ON and not args.pipeline
        job = partial(
            jobs.evaluate_only, cfg, weights, args.split, class_map, config.parent if is_tuned else None
        )
    else:
        job = partial(jobs.train, cfg, args.resume, args.split, class_map, args.score)
    prepare_process()
    is_first = launch.run_in_group(cfg.MODEL.DEVICE, job) is not None
    if is_first and cfg.MODEL.SOFTER_IOU.FREEZE_DETECTOR and not args.eval_only:
        _tune(Path(cfg.OUTPUT_DIR), bool(cfg.MODEL.SOFTER_IOU.DATA))
    return 0


def _tune(folder: Path, has_data: bool) -> None:
    """End a frozen run by tuning, so that it keeps the detector's own NMS unless the heads beat that."""
    from softer_iou.ablation.job import ablate
    from softer_iou.ablation.study import Options
    from softer_iou.ablation.subject import Source

    if has_data:
        show(ablate(Source(folder), Options(refine=False), folder / "ablation"), folder / "ablation")
    else:
        print(printable(f"Tuning needs a dataset's path: softer-iou ablate {folder} --data PATH"))
