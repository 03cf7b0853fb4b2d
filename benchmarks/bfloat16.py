"""How far a trained run's AP moves when it infers, or is trained again, in bfloat16."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from softer_iou.data import Dataset, load_dataset
from softer_iou.detectors.detectron2 import jobs
from softer_iou.detectors.detectron2.config import load_config
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.running import join_images, map_images
from softer_iou.evaluation import compare, evaluate
from softer_iou.postprocess import Detections
from softer_iou.training.hardware import choose_device, choose_dtype, prepare_process
from softer_iou.training.run_folder import FINAL

PRECISION = "MODEL.SOFTER_IOU.PRECISION"


class Emulation(TorchDispatchMode):
    """Products of bfloat16 values, summed in float32 and rounded once, as processors with bfloat16 do."""

    PRODUCTS = ("convolution", "convolution_backward", "addmm", "mm", "bmm")

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ not in self.PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        wide = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, function(*wide, **kwargs or {}))


def detect(run: Path, precision: str, dataset: Dataset) -> Detections:
    detector = Detectron2Detector.load(load_config(run, [PRECISION, precision]), str(run / FINAL))
    pipeline = detector.heads.pipeline
    parts = map_images(detector, dataset, lambda seen: pipeline(seen.candidates, seen.context))
    return join_images(parts).to("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="trained in float32")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--retrain", action="store_true", help="with the same seed, into RUN/bfloat16")
    args = parser.parse_args()
    prepare_process()
    cfg = load_config(args.run, [PRECISION, "auto"])
    emulated = choose_dtype("auto", choose_device(cfg.MODEL.DEVICE)) != torch.bfloat16
    names = Detectron2Detector.load(cfg, str(args.run / FINAL)).class_names
    dataset = load_dataset(args.data, args.split).with_classes(names)

    exact, run = detect(args.run, "float32", dataset), args.run
    with Emulation() if emulated else nullcontext():
        if args.retrain:
            run = args.run / "bfloat16"
            settings = [PRECISION, "bfloat16", "OUTPUT_DIR", str(run)]
            jobs.train(load_config(args.run, settings, training=True), resume=True)
        half = detect(run, "bfloat16", dataset)
    print(f"float32: AP {evaluate(exact, dataset)['AP']:.2f}")
    print(f"bfloat16{', emulated' * emulated}: AP {evaluate(half, dataset)['AP']:.2f}")
    print(compare(exact, half, dataset))


if __name__ == "__main__":
    main()
