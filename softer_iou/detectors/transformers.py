"""The object detectors of transformers: DETR, RT-DETR and their kin."""

import re
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from softer_iou.detectors.alignment import Placement
from softer_iou.detectors.layers import maps_in, with_finer_maps
from softer_iou.detectors.module import MIN_SCORE, ModuleDetector, import_library
from softer_iou.errors import UserError
from softer_iou.postprocess import Detections

MODEL_TYPES = (
    "conditional_detr",
    "d_fine",
    "dab-detr",
    "deformable_detr",
    "deimv2",
    "detr",
    "lw_detr",
    "rf_detr",
    "rt_detr",
    "rt_detr_v2",
    "table-transformer",
    "yolos",
)
_EXTRA = "transformers timm torchvision"
_ENCODER = "model.encoder"
_STAGE = re.compile(r".*\.(layer\d|stages[._]\d)")  # a convolutional backbone's, in timm and transformers
_YOLOS_PATCHES, _YOLOS_ENCODER = "vit.embeddings.patch_embeddings.projection", "vit.layernorm"
_PROCESSOR_SETTINGS = ("do_resize", "do_rescale", "do_normalize", "image_mean", "image_std")


def load_transformers(name: str, input_size: int | None, device: torch.device) -> ModuleDetector:
    """The model of this name on the Hugging Face Hub, or in this folder. No code of its own is run."""
    library = import_library("transformers", _EXTRA)
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _check_type(config)
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading = library.AutoModelForObjectDetection.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"hf:{name} needs another library: pip install {_EXTRA}. {error}") from error
    except Exception as error:  # the Hub, the config and each format of weights have their own errors
        raise UserError(f"transformers cannot load hf:{name}: {' '.join(str(error).split())}") from error
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"hf:{name} is not a trained detector: it has no weights for {missing[0]}.")
    if input_size is not None:
        _resize_to(processor, input_size)
    try:
        return wrap_transformers(model.to(device, memory_format=torch.channels_last), processor, f"hf:{name}")
    except (RuntimeError, ValueError) as error:
        if input_size is None or isinstance(error, UserError):
            raise
        raise UserError(
            f"hf:{name} cannot run at an input size of {input_size}. Some models need a multiple of 32,"
            f" and some only their own size. It said: {error}"
        ) from error


def wrap_transformers(model: Any, processor: Any, spec: str = "") -> ModuleDetector:
    """A `...ForObjectDetection` model and its image processor, whose results are the candidates."""
    _check_type(model.config)
    if model.config.model_type == "yolos":
        layers, read_maps = [_YOLOS_PATCHES, _YOLOS_ENCODER], _yolos_maps
    else:
        modules = dict(model.named_modules())
        backbone = next(name for name, each in modules.items() if type(each).__name__.endswith("ConvEncoder"))
        stages = [name for name in modules if name.startswith(backbone) and _STAGE.fullmatch(name)]
        layers = [*stages, backbone, *([_ENCODER] if _ENCODER in modules else [])]
        read_maps = partial(_detr_maps, backbone)
    labels = model.config.id2label
    settings = [np.array(getattr(processor, name, None)).tolist() for name in _PROCESSOR_SETTINGS]
    return ModuleDetector(
        model,
        layers,
        [labels.get(index, str(index)) for index in range(max(labels) + 1)],
        partial(_run, model, processor),
        spec=spec,
        settings=str([*settings, sorted(_lengths(processor.size).items())]),
        read_maps=read_maps,
    )


def _check_type(config: Any) -> None:
    if config.model_type not in MODEL_TYPES:
        raise UserError(
            f"A transformers model of type {config.model_type!r} gives no feature maps that softer-iou can"
            f" read. These do: {', '.join(MODEL_TYPES)}. For any other, use fit --detections."
        )


def _lengths(size: Any) -> dict[str, int]:
    return {name: length for name, length in dict(size or {}).items() if length}


def _resize_to(processor: Any, short_edge: int) -> None:
    """Scale all of the processor's sizes alike, so that the shortest is `short_edge`."""
    factor = short_edge / min(_lengths(processor.size).values())
    processor.do_resize = True
    for name in ("size", "pad_size"):
        if size := getattr(processor, name, None):
            scaled = {key: round(length * factor) for key, length in _lengths(size).items()}
            setattr(processor, name, type(size)(**scaled))


def _run(model: Any, processor: Any, rgb: np.ndarray) -> tuple[Detections, Placement]:
    image = Image.fromarray(rgb)
    try:
        inputs = processor(images=image, return_tensors="pt").to(model.device)
    except ValueError as error:  # as where a thin image would be resized to nothing
        raise UserError(f"The model cannot take an image of {image.width}×{image.height}: {error}") from error
    unpadded = inputs
    if getattr(processor, "pad_size", None):
        unpadded = processor(images=image, return_tensors="pt", do_pad=False)
    (height, width), (padded_height, padded_width) = (x["pixel_values"].shape[2:] for x in (unpadded, inputs))
    result = processor.post_process_object_detection(model(**inputs), MIN_SCORE, [rgb.shape[:2]])[0]
    detections = Detections(result["boxes"], result["scores"], result["labels"])
    return detections, Placement((width, height), (padded_width, padded_height))


def _detr_maps(backbone: str, outputs: dict[str, Any], placement: Placement) -> dict[str, Tensor]:
    """The encoder's maps, and the backbone's at each stride that is finer than those."""
    encoded = outputs.pop(_ENCODER, None)
    maps = maps_in(encoded, "encoder")
    if encoded is not None and not maps:  # it gives tokens: of the backbone's last map, or of each in turn
        tokens, grids = encoded[0], list(maps_in(outputs[backbone]).values())
        if tokens.shape[1] == grids[-1].shape[2:].numel():
            grids = grids[-1:]
        for level, grid in enumerate(grids):
            maps[f"encoder/{level}"] = _on_grid(tokens, grid)
            tokens = tokens[:, grid.shape[2:].numel() :]
    return with_finer_maps(maps, outputs)


def _yolos_maps(outputs: dict[str, Any], placement: Placement) -> dict[str, Tensor]:
    patches = outputs[_YOLOS_PATCHES]
    return {"patches": patches, "encoder": _on_grid(outputs[_YOLOS_ENCODER][:, 1:], patches)}  # after [CLS]


def _on_grid(tokens: Tensor, grid: Tensor) -> Tensor:
    """The first of (1, n, C) tokens as a map with the rows and columns of `grid`."""
    return tokens[:, : grid.shape[2:].numel()].unflatten(1, grid.shape[2:]).permute(0, 3, 1, 2)
