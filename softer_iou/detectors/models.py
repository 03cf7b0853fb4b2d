"""One way to build a detector of any library from its name."""

from pathlib import Path

from softer_iou.detectors.module import ModuleDetector
from softer_iou.detectors.torchvision import load_torchvision
from softer_iou.detectors.transformers import load_transformers
from softer_iou.detectors.ultralytics import load_ultralytics
from softer_iou.errors import UserError
from softer_iou.training.hardware import choose_device

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 32, 4096
_LIBRARIES = ("hf", "torchvision", "ultralytics")


def create_detector(
    spec: str, weights: str | Path | None = None, input_size: int | None = None, device: str = "auto"
) -> ModuleDetector:
    """A frozen detector with feature maps. Its library is imported only now.

    Args:
        spec: `hf:NAME_OR_FOLDER`, `torchvision:NAME`, `ultralytics:NAME`, or the path of an Ultralytics .pt
            or .yaml file. The detector's own `spec` is the same, with any local path made absolute.
        weights: the state dict of a torchvision model. The other models bring their own.
        input_size: the short edge that images are resized to; by default the model's own resizing.
        device: "auto", "cpu" or "cuda".

    Raises:
        UserError: the model is unknown or cannot be loaded, or its library is not installed.
    """
    library, name = _parse(str(spec))
    if input_size is not None and not MIN_INPUT_SIZE <= input_size <= MAX_INPUT_SIZE:
        raise UserError(f"The input size must be {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}, not {input_size}.")
    if library == "torchvision":
        return load_torchvision(name, weights, input_size, choose_device(device))
    if weights is not None:
        raise UserError(f"{spec} brings its own weights; --weights is for torchvision's models.")
    if (path := Path(name).expanduser()).exists():
        name = str(path.resolve())
    load = load_transformers if library == "hf" else load_ultralytics
    return load(name, input_size, choose_device(device))


def _parse(spec: str) -> tuple[str, str]:
    """The library, and the model's name in it."""
    library, _, name = spec.partition(":")
    if library in _LIBRARIES and name:
        return library, name
    if Path(spec).suffix not in (".pt", ".yaml", ".yml"):
        raise UserError(
            f"{spec!r} names no model. Give hf:NAME_OR_FOLDER, torchvision:NAME with --weights,"
            " ultralytics:NAME, or an Ultralytics .pt file."
        )
    if not Path(spec).expanduser().is_file():
        raise UserError(f"There is no model file {spec}.")
    return "ultralytics", spec
