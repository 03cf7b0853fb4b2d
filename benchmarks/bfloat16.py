"""How far a trained run's AP moves when it infers in bfloat16."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from softer_iou.data import load_dataset
from softer_iou.engine.config import load_config
from softer_iou.engine.detector import Detector
from softer_iou.engine.hardware import choose_dtype, prepare_process
from softer_iou.engine.scoring import join_images, map_images
from softer_iou.evaluation import compare, evaluate


class Emulation(TorchDispatchMode):
    """Products of bfloat16 values, summed in float32 and rounded once, as processors with bfloat16 do."""

    PRODUCTS = ("convolution", "addmm", "mm", "bmm")

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ not in self.PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        wide = [each.float() if isinstance(each, torch.Tensor) else each for each in args]
        return function(*wide, **kwargs or {}).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    prepare_process()
    finals = []
    for precision in ("float32", "bfloat16"):
        cfg = load_config(args.run, ["MODEL.SOFTER_IOU.PRECISION", precision])
        detector = Detector.load(cfg, str(args.run / "model_final.pth"))
        dataset = load_dataset(args.data, args.split).with_classes(detector.class_names)
        native = choose_dtype(load_config("r18_cpu"), detector.device) == torch.bfloat16
        emulated, pipeline = precision == "bfloat16" and not native, detector.heads.pipeline
        with Emulation() if emulated else nullcontext():
            parts = map_images(detector, dataset, lambda seen, p=pipeline: p(seen.candidates, seen.context))
        finals.append(join_images(parts).to("cpu"))
        print(f"{precision}{', emulated' * emulated}: AP {evaluate(finals[-1], dataset)['AP']:.2f}")
    print(compare(*finals, dataset))


if __name__ == "__main__":
    main()
