"""`softer-iou demo`: the whole job on generated scenes, with no download."""

import argparse
from pathlib import Path

from softer_iou.cli import main
from softer_iou.errors import UserError

SCENES = {"train": 1200, "val": 150, "test": 200}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="settings for the training")


def run(args: argparse.Namespace) -> int:
    from softer_iou.data.scenes import generate_scenes, write_mosaic
    from softer_iou.detectors.detectron2.config import SHIPPED
    from softer_iou.files import claim_folder

    scenes = args.output / "scenes"
    if (args.output / "config.yaml").exists() and not scenes.is_dir():
        raise UserError(f"{args.output} holds a run that is not the demo's: choose another --output")
    train = ["train", "--config", str(SHIPPED / "demo.yaml"), "--data", str(scenes), "--resume"]
    with claim_folder(args.output):
        print(f"Generating {sum(SCENES.values())} scenes in {scenes}", flush=True)
        generate_scenes(scenes, SCENES)
        write_mosaic(scenes / "test", args.output / "mosaic.jpg")
        output = str(args.output)
        return main([*train, "--output", output, *args.overrides]) or main(["ablate", output])
