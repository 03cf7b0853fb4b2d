"""The graph forms against the kernels, through ONNX Runtime, at other sizes than they were traced at."""

import io

import onnxruntime
import pytest
import torch
from ops.oracles import scene

from softer_iou import Detections, Pipeline

NAMES = ["boxes", "scores", "classes", "box_std", "pred_iou"]


def inputs(count, seed):
    torch.manual_seed(seed)
    boxes, scores, classes = (column[:count] for column in scene(max(count, 1), num_classes=2))
    scores = (scores * 50).ceil() / 50  # with ties
    boxes[5:6, 0], boxes[6:7, 2] = torch.nan, -5.0
    return boxes, scores, classes, 0.5 + 3 * torch.rand(count, 4), torch.rand(count)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "spec",
    [
        "as_given",
        "threshold(0.5) | top(7)",
        "nms(0.6) | score_vote | top(20)",
        "nms(0.4, agnostic=True, overlap='diou') | variance_vote(score_power=1)",
        "iou_guided_nms | top(15)",
        "rescore(1.5) | soft_nms | variance_vote | top(30) | calibrate(2, 0.8)",
        "soft_nms(method='linear', min_score=0.05)",
        "soft_nms(method='gompertz')",
        "matrix_nms(min_score=0.05) | top(25)",
        "matrix_nms(method='linear')",
        "softer_nms",
    ],
)
def test_an_exported_pipeline_gives_the_kernels_result(spec):
    class Graph(torch.nn.Module):
        def forward(self, *columns):
            final = Pipeline(spec)(Detections(*columns))
            return tuple(getattr(final, name) for name in NAMES)

    file, axes = io.BytesIO(), {name: {0: "n"} for name in NAMES}
    torch.onnx.export(
        Graph(), inputs(20, 0), file, input_names=NAMES, dynamic_axes=axes, dynamo=False, opset_version=18
    )
    runtime = onnxruntime.InferenceSession(file.getvalue())
    for count in (0, 1, 150):
        given = inputs(count, count)
        feed = {each.name: column.numpy() for each, column in zip(runtime.get_inputs(), given, strict=True)}
        found = [torch.from_numpy(column) for column in runtime.run(None, feed)]
        torch.testing.assert_close(found, list(Graph()(*given)), atol=2e-3, rtol=1e-4)
