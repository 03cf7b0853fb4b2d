"""A Detectron2 run as ONNX: up to its candidates, or from pixels to final boxes."""

import copy
import io
import json
import logging
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from softer_iou.data import list_splits, load_dataset
from softer_iou.detectors.detectron2.detector import Detectron2Detector
from softer_iou.detectors.detectron2.transforms import inference_input
from softer_iou.detectors.protocol import Output
from softer_iou.detectors.with_branch import judge
from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.inference.export_check import compare, sample_images
from softer_iou.inference.predictor import Predictor
from softer_iou.modeling.config import class_head
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.postprocess import Detections, Pipeline, stages
from softer_iou.postprocess.learned.correction import correct, load_corrector

logger = logging.getLogger(__name__)

CANDIDATES_VERSION, WHOLE_VERSION = 1, 2
# Detectron2's size for an image, and Pillow's bilinear filter, in ONNX's own syntax.
_RESIZING = """resizing (uint8[height, width, 3] image) => (uint8[h, w, 3] resized, int64[2] original_size) {{
    original_size = Shape <end = 2> (image)
    r_sides = Cast <to = 11> (original_size)
    r_short = Constant <value = double {{{short_edge}}}> ()
    r_most = Constant <value = double {{{max_size}}}> ()
    r_half = Constant <value = double {{0.5}}> ()
    r_one = Constant <value = double {{1}}> ()
    r_axis = Constant <value = int64[1] {{0}}> ()
    r_shortest = ReduceMin (r_sides)
    r_scale = Div (r_short, r_shortest)
    r_scaled = Mul (r_sides, r_scale)
    r_longest = ReduceMax (r_scaled)
    r_excess = Div (r_most, r_longest)
    r_shrink = Min (r_excess, r_one)
    r_exact = Mul (r_scaled, r_shrink)
    r_raised = Add (r_exact, r_half)
    r_positive = Max (r_raised, r_one)
    r_size = Cast <to = 7> (r_positive)
    r_batch = Unsqueeze (image, r_axis)
    r_resized = Resize <mode = "linear", antialias = 1, exclude_outside = 1, axes = [1, 2]>
        (r_batch, , , r_size)
    resized = Squeeze (r_resized, r_axis)
}}"""
_NOT_RESIZING = """size (uint8[height, width, 3] image) => (uint8[h, w, 3] resized, int64[2] original_size) {
    original_size = Shape <end = 2> (image)
    resized = Identity (image)
}"""


class _Graph(nn.Module):
    """(resized RGB image, original height and width) -> the `fields` of the detections.

    Args:
        pipeline: the run's, which decides whether the IoU branch runs.
        inside: as much of it as goes into the graph.
        threshold: the lowest score, if all of it does.
    """

    def __init__(
        self, detector: Detectron2Detector, pipeline: Pipeline, inside: Pipeline, threshold: float | None
    ) -> None:
        super().__init__()
        self.model, self.detector, self.inside, self.threshold = detector.model, detector, inside, threshold
        self.branch = detector.heads.iou_branch if pipeline.needs_branch else None
        files = [step.setting("weights") for step in inside.steps if step.stage.name == "correct"]
        self.correctors = nn.ModuleList(map(load_corrector, files))
        optional = (detector.with_branch() if self.branch else detector).fields - {"context", "features"}
        if inside.steps or threshold is not None:
            optional = optional.union(*(step.stage.provides for step in inside.steps)) & {
                "box_std",
                "pred_iou",
            }
            optional |= {"class_scores"}
        self.fields = ["boxes", "scores", "classes", *sorted(optional)]

    def forward(self, image: Tensor, original_size: Tensor) -> tuple[Tensor, ...]:
        channels = image.permute(2, 0, 1).float()
        channels = channels.flip(0) if self.detector.cfg.INPUT.FORMAT == "BGR" else channels
        [output] = self.detector.forward(
            [{"image": channels, "height": original_size[0], "width": original_size[1]}]
        )
        found = self._judged(output) if self.branch else output.candidates
        found = found.replace(image_wh=torch.zeros_like(found.boxes[:, :2]) + original_size.flip(0))
        if self.threshold is not None:
            found = stages.threshold(self.inside(found), self.threshold)
        elif self.inside.steps:
            found = correct(found, **self.inside.steps[0].settings)
        return tuple(getattr(found, name) for name in self.fields)

    def _judged(self, output: Output) -> Detections:
        """The candidates with the branch's fields. ONNX cannot reshape no rows, so a spare one goes along."""
        given = output.candidates.columns()
        padded = {name: torch.cat([c, c.new_zeros(1, *c.shape[1:])]) for name, c in given.items()}
        output = replace(output, candidates=Detections(**padded))
        return judge(cast(IoUBranch, self.branch), output).candidates[:-1]

    def inputs(self, rgb: np.ndarray) -> dict[str, np.ndarray]:
        channels = inference_input(self.detector.cfg, rgb)["image"]
        channels = channels.flip(0) if self.detector.cfg.INPUT.FORMAT == "BGR" else channels
        return {
            "image": channels.permute(1, 2, 0).contiguous().numpy(),
            "original_size": np.array(rgb.shape[:2]),
        }


def export_onnx(predictor: Predictor, path: Path, samples: list[Path], with_pipeline: bool = False) -> None:
    """Write the model to `path`, unless ONNX Runtime and PyTorch disagree on a test image.

    Args:
        with_pipeline: the graph also resizes, and runs the pipeline and the threshold.
    """
    _check_exportable(predictor, with_pipeline)
    import onnx

    cfg, pipeline = cast(Detectron2Detector, predictor.run.detectron2).cfg.clone(), predictor.pipeline
    cfg.MODEL.DEVICE, cfg.MODEL.PROPOSAL_GENERATOR.NAME = "cpu", "RPN"  # the stock one has ONNX's own NMS
    cfg.MODEL.SOFTER_IOU.FAST_CONV, cfg.MODEL.SOFTER_IOU.PRECISION = False, "float32"
    cfg.MODEL.SOFTER_IOU.PIPELINE = "nms"  # the model's own is not run
    detector = Detectron2Detector.load(cfg, cfg.MODEL.WEIGHTS, predictor.class_names)
    corrects = [step.stage.name == "correct" for step in pipeline.steps]
    held = len(corrects) if with_pipeline else sum(corrects[:1])
    if any(corrects[held:]):
        raise UserError("`correct` goes into the exported network: put it first, or give --with-pipeline")
    threshold = predictor.score_threshold if with_pipeline else None
    graph = _Graph(detector, pipeline, Pipeline(pipeline.steps[:held]), threshold).eval()
    if not samples and (data := cfg.MODEL.SOFTER_IOU.DATA) and Path(data).exists():
        samples = [image.path for image in load_dataset(data, list_splits(data)[-1]).images[:2]]
    images = sample_images(samples)
    model = _traced(graph, next(iter(images.values())), with_pipeline)
    sizes = {"short_edge": cfg.INPUT.MIN_SIZE_TEST, "max_size": cfg.INPUT.MAX_SIZE_TEST}
    about = {
        "version": WHOLE_VERSION if with_pipeline else CANDIDATES_VERSION,
        "class_names": predictor.class_names,
        "pipeline": str(pipeline if with_pipeline else Pipeline(pipeline.steps[held:])),
        "score_threshold": predictor.score_threshold,
    }
    onnx.helper.set_model_props(model, {"softer_iou": json.dumps(about | sizes)})
    if with_pipeline:
        _prepend(model, _RESIZING.format(**sizes) if sizes["short_edge"] else _NOT_RESIZING)
        exact = copy.copy(predictor)  # in float32, as the graph is
        exact.run = replace(predictor.run, detector=detector.with_branch())
        exact.suggests_tiles = False

        def expected(rgb: np.ndarray) -> Any:
            return list(map(exact(rgb).columns().get, graph.fields))

        compare(
            model.SerializeToString(),
            images,
            lambda rgb: {"image": rgb},
            expected,
            exact.score_threshold,
            resizes=True,
        )
    else:

        def expected(rgb: np.ndarray) -> Any:
            return graph(*map(torch.from_numpy, graph.inputs(rgb).values()))

        compare(model.SerializeToString(), images, graph.inputs, expected, class_head(cfg).SCORE_THRESH_TEST)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    if cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON:
        logger.warning("The file holds boxes only: the mask and keypoint heads come after the pipeline.")


def _check_exportable(predictor: Predictor, with_pipeline: bool) -> None:
    if "context" in predictor.pipeline.needs:
        raise UserError(
            f"the pipeline '{predictor.pipeline}' cannot run on an exported model: `refine` follows the "
            "network's gradient, which ONNX does not hold. Give a --pipeline without it"
        )
    for step in predictor.pipeline.steps if with_pipeline else ():
        if step.stage.function.__module__ not in (stages.__name__, correct.__module__):
            raise UserError(
                f"ONNX cannot hold the stage {step.stage.name!r}: give a --pipeline without it, or leave out "
                "--with-pipeline and run the pipeline in Python"
            )
    if "features" in predictor.pipeline.needs:
        raise UserError("an exported model does not return the box head's features: give another --pipeline")
    if predictor.run.views:
        raise UserError(
            "this run is tuned for tiles or flips, which ONNX does not hold: give its config.yaml"
        )
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("export needs two more packages: pip install onnx onnxruntime")


def _traced(graph: _Graph, rgb: np.ndarray, with_pipeline: bool) -> Any:
    import onnx

    image, buffer = "resized" if with_pipeline else "image", io.BytesIO()
    axes = {image: {0: "height", 1: "width"}} | {name: {0: "candidates"} for name in graph.fields}
    with warnings.catch_warnings(action="ignore"):  # tracing warns of every check that it leaves out
        torch.onnx.export(
            graph, tuple(map(torch.from_numpy, graph.inputs(rgb).values())), buffer,  # type: ignore[arg-type]
            dynamo=False, opset_version=18 if with_pipeline else 17, input_names=[image, "original_size"],
            output_names=graph.fields, dynamic_axes=axes,
        )  # fmt: skip
    return onnx.load_from_string(buffer.getvalue())


def _prepend(model: Any, text: str) -> None:
    """Put the graph in `text`, whose outputs are the model's inputs, before the model."""
    import onnx

    first, graph = onnx.parser.parse_graph(text), model.graph
    for node in reversed(first.node):
        graph.node.insert(0, node)
    del graph.input[:]
    graph.input.extend(first.input)
