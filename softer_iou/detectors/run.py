"""A run: a detector with the post-processing that it came with, whichever library it is from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from softer_iou.data.images import FULL_RANGE
from softer_iou.data.policy import FittedImages
from softer_iou.detectors.frozen.heads import WithNeck
from softer_iou.detectors.protocol import Detector, InputImage, Output
from softer_iou.detectors.views import Views
from softer_iou.detectors.with_branch import WithBranch, judge, with_maps
from softer_iou.errors import UserError
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.postprocess import Detections, Pipeline
from softer_iou.postprocess.parser import NO_STEPS, parse

if TYPE_CHECKING:
    from softer_iou.detectors.detectron2.detector import Detectron2Detector

DEFAULT_THRESHOLD = 0.3
# Added to `TUNED_ON` where the tuning is for another detector's boxes, and not for the run's own.
FOR_OTHER_BOXES = " on other boxes"


@dataclass(frozen=True)
class Run:
    """What `ablate`, `Predictor` and `IoUNet` need of a run's folder or of a config.

    Attributes:
        class_names: what its detections index.
        detector: with its IoU branch; None where the boxes come from a results file.
        given: the detector's own post-processing, where our heads or stages were added to it later.
        configured: the post-processing that its config names; None where it has no config.
        own_threshold: the score threshold that a stock detector's config sets, if it sets one.
        identity: a hash of its weights, which a tuning stores as `TUNED_ON`.
        settings: the config that `best.yaml` repeats.
        tuned_on: the `TUNED_ON` of that config.
        for_other_boxes: the pipeline that it names for another detector's boxes, if any.
        class_map: how the labels in a results file become `class_names`.
        sources: for an ensemble, the name of each results file, with its own class map.
        data: the path of the dataset that it was made on, if it records one.
        fitted: the images that its weights learned on, if they are known.
        white_level: the value in a 16-bit image that is white.
        has_white_level: False if it has only seen 8-bit images, so that new data may set the level.
        views: the tiles and flips that it is used with.
        image_side: the usual long side of the images that it learned or was tuned on; 0 if unknown.
        detectron2: the model, if it is Detectron2's.
    """

    class_names: tuple[str, ...]
    detector: Detector | None = None
    given: str | None = None
    configured: str | None = None
    score_threshold: float = DEFAULT_THRESHOLD
    own_threshold: float | None = None
    identity: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    tuned_on: str = ""
    for_other_boxes: str = ""
    class_map: Mapping[str, str] = field(default_factory=dict)
    sources: Sequence[tuple[str, Mapping[str, str]]] = ()
    data: str = ""
    fitted: FittedImages | None = None
    white_level: int = FULL_RANGE
    has_white_level: bool = True
    views: Views = field(default_factory=Views)
    image_side: int = 0
    detectron2: "Detectron2Detector | None" = None

    def best_yaml(self, pipeline: str, score_threshold: float) -> str:
        """The text of a config that runs this detector with that pipeline and score threshold."""
        tuned = {"PIPELINE": pipeline, "SCORE_THRESHOLD": float(score_threshold)}
        tuned |= {"TUNED_ON": self.identity} if self.identity else {}
        if self.detector is not None:
            tuned |= {"TILE": self.views.tile, "FLIP": self.views.flip, "IMAGE_SIDE": self.image_side}
        model = self.settings.get("MODEL", {})
        model = model | {"SOFTER_IOU": model.get("SOFTER_IOU", {}) | tuned}
        return yaml.safe_dump({**self.settings, "MODEL": model}, width=10_000, allow_unicode=True)

    def detector_for(self, pipeline: Pipeline) -> Detector:
        """The detector with the run's views, and without its IoU branch if `pipeline` has no use for that."""
        detector = self.detector
        assert detector is not None
        if isinstance(detector, WithBranch) and not pipeline.needs_branch:
            detector = (
                detector.detector.detector if isinstance(detector.detector, WithNeck) else detector.detector
            )
        return self.views.around(detector)

    @property
    def class_maps(self) -> list[Mapping[str, str]]:
        """The class map of each detector whose boxes the run takes."""
        return [class_map for _, class_map in self.sources] or [self.class_map]

    def check_sources(self, count: int) -> None:
        """Raise UserError unless the run takes the boxes of so many detectors."""
        if count != len(self.class_maps):
            names = ", ".join(name for name, _ in self.sources) or "one detector"
            raise UserError(f"this run takes the boxes of {names}, in that order, and was given {count}")

    def check_detects(self) -> None:
        """Raise UserError if the run, or its tuning, is only for another detector's boxes."""
        if self.detector is None:
            raise UserError(
                "this run was fitted to a results file, and cannot detect by itself: give that detector's "
                "boxes with --detections, or to `improve`"
            )
        if self.tuned_on.endswith(FOR_OTHER_BOXES):
            raise UserError(
                "this config was tuned for another detector's boxes: give those with --detections, or to "
                "IoUNet; to detect, give the run's folder"
            )

    def network_and_branch(self) -> tuple["Detectron2Detector", IoUBranch]:
        """The network and the IoU branch that can judge another detector's boxes."""
        if self.detectron2 is None or self.detectron2.heads.iou_branch is None:
            raise UserError(
                "this run has no IoU branch of a Detectron2 model to judge other boxes with: add one with "
                "`softer-iou fit --config`, or learn from the boxes alone with `softer-iou fit --detections`"
            )
        return self.detectron2, self.detectron2.heads.iou_branch

    def judge_other_boxes(self, detections: Detections, image: InputImage) -> Output:
        """Another detector's boxes in `image`, with the fields of this run's IoU branch."""
        network, branch = self.network_and_branch()
        return judge(branch, with_maps(detections, network, image), network.dtype)

    def untuned_for_other_boxes(self) -> str:
        """The default pipeline for another detector's boxes.

        That detector may be far better than the IoU branch, so the branch's opinion gets little weight. Only
        near-copies are suppressed, and no box is dropped.
        """
        stages = {
            "regress(strength=0.35)": "next_boxes" in self.network_and_branch()[1].fields,
            "rescore(iou_power=0.25)": True,
            "soft_nms(method='linear', iou_threshold=0.5, min_score=0)": True,
        }
        return " | ".join(stage for stage, used in stages.items() if used)


def with_own_files(pipeline: str, ablation: Path, tuned_in: Path, folder: Path) -> str:
    """`pipeline` with the learned files of a run that may have been moved or copied.

    Args:
        ablation: the folder of the `best.yaml` that holds the pipeline.
        tuned_in, folder: where the run was then, and where it is now.
    """
    steps = []
    for step in parse(pipeline):
        file = Path(str(step.settings.get("weights", "")))
        if step.stage.name == "correct" and (own := ablation.resolve() / file.name).is_file():
            step = step.with_settings(weights=str(own))  # its name is a hash of its content
        elif file.is_relative_to(tuned_in) and "learned" in file.relative_to(tuned_in).parts:
            step = step.with_settings(weights=str(folder.resolve() / file.relative_to(tuned_in)))
        steps.append(step)
    return " | ".join(map(str, steps)) or NO_STEPS
