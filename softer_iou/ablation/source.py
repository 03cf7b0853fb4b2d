"""What an ablation needs from a detector. Anything of this shape serves, with or without Detectron2."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from softer_iou.data import Dataset
from softer_iou.postprocess import Context, Detections


@dataclass
class Batch:
    """The network's output for `dataset.images[first_image : first_image + num_images]`.

    `candidates` are not yet suppressed, and are in original-image pixels. Their `images` count from 0 within
    the batch, as the context's do. `iou_head_seconds` is what only pipelines that use the IoU branch pay.
    """

    first_image: int
    num_images: int
    candidates: Detections
    context: Context | None
    network_seconds: float
    iou_head_seconds: float


class Source(Protocol):
    """A detector that stops before NMS."""

    @property
    def class_names(self) -> Sequence[str]:
        """The classes that candidates index."""

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and of every setting that shapes the candidates."""

    @property
    def available(self) -> frozenset[str]:
        """The optional fields that candidates have, and "context" if batches have one."""

    @property
    def pipeline(self) -> str:
        """The pipeline that the detector is configured with."""

    def run(self, dataset: Dataset) -> Iterator[Batch]:
        """Yield the batches of `dataset`, in order."""

    def config_yaml(self, pipeline: str, score_threshold: float) -> str:
        """The text of a config that runs this detector with that pipeline and score threshold."""
