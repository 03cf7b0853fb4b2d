import io

import pytest
import torch
from ops.oracles import scene

from softer_iou import Detections, Pipeline, ops
from softer_iou.ops.host import transfer


def test_one_block_of_bytes_carries_any_tensors():
    tensors = [
        torch.tensor([True, False, True]),
        torch.arange(12.0).reshape(3, 4).T,
        torch.arange(3, dtype=torch.bfloat16),
        torch.empty(0, 4),
        torch.arange(8).reshape(1, 8)[:, 2],
        torch.ones(1, requires_grad=True).expand(5),
    ]
    arrived = transfer(tensors, torch.device("cpu"))
    torch.testing.assert_close(arrived, tensors, rtol=0, atol=0)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in arrived)
    torch.save(arrived, io.BytesIO())


@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [
        lambda boxes, scores, classes: [ops.nms(boxes, scores, 0.5, classes)],
        lambda boxes, scores, classes: ops.soft_nms(boxes, scores, classes=classes),
        lambda boxes, scores, classes: ops.matrix_nms(boxes, scores, classes=classes),
        lambda boxes, scores, classes: ops.iou_guided_nms(boxes, scores, scores.flip(0), 0.5, classes),
        lambda boxes, scores, classes: [ops.vote(boxes, boxes, scores)],
        lambda *inputs: [Pipeline("soft_nms | score_vote | top(100)")(Detections(*inputs)).boxes],
    ],
)
def test_cuda_tensors_travel_once_each_way(call, monkeypatch):
    inputs, trips = scene(500, num_classes=3), []
    monkeypatch.setattr(
        "softer_iou.ops.host.transfer", lambda ts, to: trips.append(to.type) or transfer(ts, to)
    )
    results = call(*(tensor.cuda() for tensor in inputs))
    assert trips == ["cpu", "cuda"] and all(result.is_cuda for result in results)
    torch.testing.assert_close([result.cpu() for result in results], list(call(*inputs)), rtol=0, atol=0)
