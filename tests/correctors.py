"""A corrector with random weights."""

import torch

from softer_iou import Detections
from softer_iou.nn.corrector import INPUTS, gather_evidence
from softer_iou.postprocess import FIELDS
from softer_iou.postprocess.learned.correction import LearnedCorrector
from softer_iou.postprocess.learned.weights_file import to_bytes


def write_corrector(path, inputs=INPUTS[:-1], spread=0.1):
    fields = {name: torch.ones(1, *FIELDS[name].row_shape) for name in (*inputs, "image_wh")}
    evidence = gather_evidence(Detections([[0, 0, 1, 1]], [1], [0], **fields).columns(), inputs)
    sizes = {"num_features": evidence.features.shape[1], "num_moves": evidence.moves.shape[2]}
    corrector = LearnedCorrector(inputs, (), num_classes=3, members=2, width=8, **sizes)
    for parameter in corrector.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    path.write_bytes(to_bytes(corrector, corrector.settings))
    return path
