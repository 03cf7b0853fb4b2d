"""Asking a run what it makes of a dataset's labels, and turning the surest findings into moves."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from softer_iou.data import Dataset
from softer_iou.data.class_map import listed, pair_names
from softer_iou.data.labels import Box, Move
from softer_iou.detectors import detect
from softer_iou.errors import UserError
from softer_iou.evaluation.label_checks import Finding
from softer_iou.evaluation.results import as_text
from softer_iou.inference.predictor import Predictor
from softer_iou.postprocess import Detections
from softer_iou.postprocess.branch_context import BranchContext

VERSION = 1  # of the JSON
MENDED_FROM = 0.65  # the doubt from which a loose box is moved


def opinions(predictor: Predictor, dataset: Dataset) -> tuple[Detections, Detections]:
    """The `labels` and `found` of `check_labels`. Labels of classes that the run lacks get no σ."""
    run = predictor.run
    if (
        run.detector is None
        or "next_boxes" not in run.detector.fields
        or "context" not in run.detector.fields
    ):
        raise UserError(
            "Labels are judged by an IoU branch that regresses boxes, and this run has none. Add one with "
            "`softer-iou fit --model` or `softer-iou fit --config`."
        )
    unlearned = run.detectron2.left_out if run.detectron2 else ()
    own = [
        -1 if index in unlearned else index for index in pair_names(dataset.class_names, run.class_names, {})
    ]
    if max(own, default=-1) < 0:
        raise UserError(f"The dataset has none of the run's classes, {listed(run.class_names)}.")
    to_run = torch.tensor(own)
    to_dataset = torch.tensor(
        [own.index(index) if index in own else -1 for index in range(len(run.class_names))]
    )
    labels, found = [], []
    outputs = detect(
        run.detector, dataset.images, run.white_level if run.has_white_level else dataset.white_level
    )
    for record, output in zip(dataset.images, outputs, strict=True):
        final = predictor.finish(output.candidates, (record.width, record.height), output.context)
        classes = to_dataset[final.classes]
        found.append(
            Detections(final.boxes, final.scores, classes, class_scores=final.class_scores)[classes >= 0]
        )
        given = Detections(torch.tensor(record.boxes).float(), torch.ones(len(record.boxes)), record.classes)
        classes, context = to_run[given.classes], cast(BranchContext, output.context)
        with torch.no_grad():
            asked = given.replace(classes=classes.clamp(min=0)).to(context.input_scale.device)
            judged = context.describe(asked, are_labels=True).to("cpu")
        std = cast(torch.Tensor, judged.next_std).masked_fill(classes[:, None] < 0, torch.inf)
        labels.append(given.replace(next_boxes=judged.next_boxes, next_std=std))
    return Detections.join_images(labels), Detections.join_images(found)


def sure_moves(findings: Sequence[Finding]) -> dict[Path, list[Move]]:
    """By label file, the loose boxes that are sure enough to be mended."""
    moves = defaultdict(list)
    for each in findings:
        if each.kind == "loose" and each.doubt >= MENDED_FROM:
            record, boxes = each.record, (cast(Box, each.box), cast(Box, each.suggested))
            where = record.places[cast(int, each.label)]
            moves[cast(Path, record.label_file)].append(Move(where, *boxes, (record.width, record.height)))
    return dict(moves)


def as_entry(finding: Finding, class_names: Sequence[str]) -> dict[str, Any]:
    """A finding as the JSON has it."""
    record, label = finding.record, finding.label
    return {
        "file_name": as_text(record.path),
        "image_id": record.id,
        "kind": finding.kind,
        "class": None if label is None else class_names[record.classes[label]],
        "box": finding.box,
        "suggested": finding.suggested,
        "suggested_class": None if finding.suggested_class is None else class_names[finding.suggested_class],
        "doubt": finding.doubt,
    }
