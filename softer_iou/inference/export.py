"""The network up to its candidates as ONNX, checked against PyTorch before it is written."""

import io
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from softer_iou.data import list_splits, load_dataset, read_image
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.transforms import inference_input
from softer_iou.detectors.with_branch import judge
from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.inference.predictor import Predictor
from softer_iou.modeling.config import class_head
from softer_iou.postprocess import Pipeline, Step
from softer_iou.postprocess.learned.correction import correct, load_corrector

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SIZES = ((480, 640), (375, 251), (123, 517))
# In each field's own unit: pixels, or a share of 1.
_TOLERANCES = {"boxes": 0.05, "box_std": 0.05, "next_boxes": 0.05, "next_std": 0.05}


class _Graph(nn.Module):
    """(resized RGB image, original height and width) -> the candidates' fields.

    A `correction` step runs inside, so that the file needs no other beside it.
    """

    def __init__(self, detector: Detectron2Detector, correction: Step | None) -> None:
        super().__init__()
        self.model, self.detector, self.correction = detector.model, detector, correction
        optional = detector.with_branch().fields - {"context", "features"}
        if correction:
            self.corrector, optional = (
                load_corrector(correction.setting("weights")),
                correction.stage.provides,
            )
        self.fields = ["boxes", "scores", "classes", *sorted(optional), *["class_scores"] * bool(correction)]

    def forward(self, image: Tensor, original_size: Tensor) -> tuple[Tensor, ...]:
        channels = image.permute(2, 0, 1).float()
        channels = channels.flip(0) if self.detector.cfg.INPUT.FORMAT == "BGR" else channels
        [output] = self.detector.forward(
            [{"image": channels, "height": original_size[0], "width": original_size[1]}]
        )
        if (branch := self.detector.heads.iou_branch) is not None:
            output = judge(branch, output)
        candidates = output.candidates
        if self.correction:
            sizes = torch.zeros_like(candidates.boxes[:, :2]) + original_size.flip(0)
            candidates = correct(candidates.replace(image_wh=sizes), **self.correction.settings)
        return tuple(getattr(candidates, name) for name in self.fields)


def export_onnx(predictor: Predictor, path: Path, samples: list[Path]) -> None:
    """Write the model to `path`, unless ONNX Runtime and PyTorch disagree on a test image."""
    if "context" in predictor.pipeline.needs:
        raise UserError(
            f"the pipeline '{predictor.pipeline}' cannot run on an exported model: `refine` follows the "
            "network's gradient, which ONNX does not hold. Give a --pipeline without it"
        )
    if "features" in predictor.pipeline.needs:
        raise UserError("an exported model does not return the box head's features: give another --pipeline")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("export needs two more packages: pip install onnx onnxruntime")
    import onnx

    cfg = cast(Detectron2Detector, predictor.run.detectron2).cfg.clone()
    cfg.MODEL.DEVICE, cfg.MODEL.PROPOSAL_GENERATOR.NAME = "cpu", "RPN"  # the stock one has ONNX's own NMS
    cfg.MODEL.SOFTER_IOU.FAST_CONV, cfg.MODEL.SOFTER_IOU.PRECISION = False, "float32"
    cfg.MODEL.SOFTER_IOU.PIPELINE = "nms"  # the graph ends before it
    steps = list(predictor.pipeline.steps)
    correction = steps.pop(0) if steps and steps[0].stage.name == "correct" else None
    if any(step.stage.name == "correct" for step in steps):
        raise UserError("`correct` goes into the exported network, so it must be the pipeline's first stage")
    graph = _Graph(Detectron2Detector.load(cfg, cfg.MODEL.WEIGHTS, predictor.class_names), correction).eval()
    if not samples and (data := cfg.MODEL.SOFTER_IOU.DATA) and Path(data).exists():
        samples = [image.path for image in load_dataset(data, list_splits(data)[-1]).images[:2]]
    images = _test_images(samples)
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "candidates"} for name in graph.fields}
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # tracing warns of every check that it leaves out
        torch.onnx.export(
            graph, _inputs(graph, images["scene 640×480"]), buffer,  # type: ignore[arg-type]
            dynamo=False, opset_version=17, input_names=["image", "original_size"], output_names=graph.fields,
            dynamic_axes=axes,
        )  # fmt: skip
    model = onnx.load_from_string(buffer.getvalue())
    about = {
        "version": FORMAT_VERSION,
        "class_names": predictor.class_names,
        "pipeline": str(Pipeline(steps)),
        "score_threshold": predictor.score_threshold,
        "short_edge": cfg.INPUT.MIN_SIZE_TEST,
        "max_size": cfg.INPUT.MAX_SIZE_TEST,
    }
    onnx.helper.set_model_props(model, {"softer_iou": json.dumps(about)})
    content = model.SerializeToString()
    _compare(graph, content, images)
    with atomic_write(path) as file:
        file.write(content)
    if cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON:
        logger.warning("The file holds boxes only: the mask and keypoint heads come after the pipeline.")


def _test_images(samples: list[Path]) -> dict[str, np.ndarray]:
    """Each sample, or else coloured blocks, at several sizes; and an empty scene."""
    blocks = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    sources = [read_image(sample) for sample in samples] or [blocks]
    images = {
        f"scene {width}×{height}": np.array(
            Image.fromarray(sources[i % len(sources)]).resize((width, height))
        )
        for i, (height, width) in enumerate(_SIZES)
    }
    images |= {str(sample): rgb for sample, rgb in zip(samples, sources, strict=False)}
    return images | {"empty scene": np.full((300, 400, 3), 128, np.uint8)}


def _inputs(graph: _Graph, rgb: np.ndarray) -> tuple[Tensor, Tensor]:
    cfg = graph.detector.cfg
    channels = inference_input(cfg, rgb)["image"]
    channels = channels.flip(0) if cfg.INPUT.FORMAT == "BGR" else channels
    return channels.permute(1, 2, 0).contiguous(), torch.tensor(rgb.shape[:2])


def _compare(graph: _Graph, content: bytes, images: dict[str, np.ndarray]) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    runtime = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    floor, compared = class_head(graph.detector.cfg).SCORE_THRESH_TEST, 0
    tolerance = [_TOLERANCES.get(name, 2e-3) for name in graph.fields]
    for name, rgb in images.items():
        inputs = _inputs(graph, rgb)
        found = runtime.run(None, {"image": inputs[0].numpy(), "original_size": inputs[1].numpy()})
        theirs, ours = (
            torch.column_stack(
                [torch.as_tensor(c) / t for c, t in zip(columns, tolerance, strict=True)]
            ).double()
            for columns in (found, graph(*inputs))
        )
        # Rounding may move a candidate across the score floor or a proposal across the RPN's cut. In an
        # empty scene all proposals tie, so the survivors are arbitrary, and only the best score counts.
        if name == "empty scene":
            best = [float(max([floor / tolerance[1], *rows[:, 4]])) * tolerance[1] for rows in (theirs, ours)]
            agreed = abs(best[0] - best[1]) < 0.05
        else:
            same = int((torch.cdist(ours, theirs, torch.inf) <= 1).any(1).sum())
            agreed, compared = same >= 0.95 * max(len(ours), len(theirs)) - 1, compared + same
        if not agreed:
            raise UserError(f"ONNX Runtime and PyTorch disagree on {name}, so nothing was written")
        logger.info(
            "%s: %d candidates in PyTorch, %d in ONNX Runtime; they agree.", name, len(ours), len(theirs)
        )
    if not compared:
        raise UserError(
            "the model finds nothing in the test images, so nothing was checked: give --sample IMAGE"
        )
