"""A model that speaks of the dataset's classes."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from softer_iou.data import ImageRecord
from softer_iou.data.class_map import listed, match_classes
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.protocol import InputImage, Output
from softer_iou.errors import UserError
from softer_iou.ops.geometry import paired_iou
from softer_iou.postprocess import Detections

_NUMBER = re.compile(r"(LABEL_)?\d+")  # what a model without names calls its classes
_CONFIDENT, _ON_OBJECT = 0.5, 0.5  # the score and the IoU from which a box is evidence of the classes' order
_ENOUGH_BOXES = 8


class Renamed:
    """A `FrozenModel` whose candidates have the given classes; those of other classes are dropped.

    Classes match by `class_map` and then by name. A model whose classes are only numbered, and that has as
    many as the dataset, is taken to have them in the dataset's order; if it has one more, its label 0 is
    taken for the background.

    Attributes:
        class_map: the map that was used. Store it, to build the same detector again.

    Raises:
        UserError: the classes cannot be matched.
    """

    def __init__(
        self, detector: FrozenModel, class_names: Sequence[str], class_map: Mapping[str, str] | None = None
    ) -> None:
        self.detector, self.class_names = detector, tuple(class_names)
        self.spec, self.own_pipeline, self.device = detector.spec, detector.own_pipeline, detector.device
        self.fields, self.map_shapes = detector.fields, detector.map_shapes
        self.class_map = dict(class_map or _by_order(detector.class_names, self.class_names))
        self._is_by_order = bool(self.class_map) and not class_map
        indices = match_classes(detector.class_names, self.class_names, self.class_map)
        self._indices = torch.tensor(indices, device=self.device)

    @cached_property
    def fingerprint(self) -> str:
        parts = self.detector.fingerprint, self.class_names, self._indices.tolist()
        return hashlib.sha256(str(parts).encode()).hexdigest()

    def __call__(self, images: Sequence[InputImage]) -> list[Output]:
        outputs = []
        for output in self.detector(images):
            classes = self._indices[output.candidates.classes]
            outputs.append(
                replace(output, candidates=output.candidates.replace(classes=classes)[classes >= 0])
            )
        return outputs

    def check_order(self, candidates: Sequence[Detections], records: Sequence[ImageRecord]) -> None:
        """Raise UserError if the classes were matched by their order, and these images contradict it.

        They do if the model's confident boxes mostly lie on objects, and either most of them or all of one
        class lie on objects of another class.
        """
        if not self._is_by_order:
            return
        given, true, confident = [], [], 0
        for found, record in zip(candidates, records, strict=True):
            found = found[found.scores > _CONFIDENT].to("cpu")
            confident += len(found)
            if len(record.boxes):
                overlaps, nearest = paired_iou(found.boxes[:, None], torch.tensor(record.boxes)).max(1)
                given += found.classes[overlaps > _ON_OBJECT].tolist()
                true += torch.tensor(record.classes)[nearest[overlaps > _ON_OBJECT]].tolist()
        if len(given) < max(_ENOUGH_BOXES, confident / 2):
            return
        pairs = Counter(zip(given, true, strict=True))
        mostly_wrong = sum(pairs[index, index] for index in set(given)) < len(given) / 2
        for (ours, theirs), count in pairs.most_common():
            if ours != theirs and (mostly_wrong or (count >= _ENOUGH_BOXES and not pairs[ours, ours])):
                own = self.detector.class_names[self._indices.tolist().index(ours)]
                raise UserError(
                    f"The model's classes have no names, and they are not in the dataset's order: its class"
                    f" {own} would be {self.class_names[ours]!r}, but {count} of its boxes lie on"
                    f" {self.class_names[theirs]!r}. Name them with --class-map"
                    f" {own}={self.class_names[theirs]},..."
                )


def _by_order(own: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """The class map of a model whose classes are only numbered; empty for any other."""
    if not all(_NUMBER.fullmatch(name) for name in own) or set(wanted) <= set(own):
        return {}
    if len(own) == len(wanted) + 1 and own[0] in ("0", "LABEL_0"):
        wanted = ["", *wanted]
    if len(own) != len(wanted):
        raise UserError(
            f"The model's {len(own)} classes have no names, only {listed(own)}, and the dataset has"
            f" {len(wanted)}: {listed(wanted)}. Match them with --class-map {own[-1]}={wanted[-1]},..."
        )
    return dict(zip(own, wanted, strict=True))
