"""The methods of `Detections` that convert from and to other tools' types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from torch import Tensor

from softer_iou.postprocess import adapters
from softer_iou.postprocess.one_stage import read_one_stage


class Convertible(ABC):
    """The base of `Detections`, which supplies the two abstract methods and takes its fields by name."""

    @classmethod
    @abstractmethod
    def join_images(cls, parts: Sequence[Any]) -> Self: ...

    @abstractmethod
    def columns(self) -> dict[str, Tensor]: ...

    @classmethod
    def from_one_stage(
        cls, rows: Any, min_objectness: float = 0.05, multiply: bool = False, layout: str = "yolov5"
    ) -> Self:
        """Candidates from a YOLO-style output. Each takes its likeliest class, whose value is `class_scores`.

        Args:
            rows: centre x, centre y, width, height, an objectness or none, and K class values for each of n
                candidates; a first axis may count images. Input that is plainly not of `layout` is refused.
            min_objectness: candidates under it are dropped. Without an objectness, the class value counts.
            multiply: score by the objectness times the class value, in place of the objectness.
            layout: "yolov5" is (n, 5 + K). "yolov8" is (4 + K, n) and "yolov8_rows" (n, 4 + K), with no
                objectness.
        """
        return cls(**read_one_stage(rows, min_objectness, multiply, layout))

    @classmethod
    def from_supervision(cls, results: Any) -> Self:
        """From a `supervision.Detections`. Every adapter also takes a list, with one entry an image."""
        return cls._adapt(adapters.read_supervision, results)

    @classmethod
    def from_ultralytics(cls, results: Any) -> Self:
        """From Ultralytics' `Results`."""
        return cls._adapt(adapters.read_ultralytics, results)

    @classmethod
    def from_transformers(cls, results: Any) -> Self:
        """From what an image processor's `post_process_object_detection` returns, given `target_sizes`."""
        return cls._adapt(adapters.read_dict, results)

    @classmethod
    def from_torchvision(cls, results: Any) -> Self:
        """From the dicts that torchvision's detectors return."""
        return cls._adapt(adapters.read_dict, results)

    @classmethod
    def from_mmdetection(cls, results: Any) -> Self:
        """From MMDetection's `DetDataSample`, or its `pred_instances`."""
        return cls._adapt(adapters.read_mmdetection, results)

    @classmethod
    def from_detectron2(cls, results: Any) -> Self:
        """From Detectron2's `Instances`, or the dict that holds them."""
        return cls._adapt(adapters.read_detectron2, results)

    @classmethod
    def _adapt(cls, reader: Callable[[Any], dict[str, Any]], results: Any) -> Self:
        batch = results if isinstance(results, list | tuple | Iterator) else [results]
        return cls.join_images([cls(**adapters.read(reader, result)) for result in batch])

    def to_supervision(self, class_names: Sequence[str] | None = None) -> Any:
        """One image's rows as a `supervision.Detections`; optional fields and names go in its `data`."""
        return adapters.to_supervision(self.columns(), class_names)

    def to_detectron2(self, image_size: tuple[int, int]) -> Any:
        """One image's rows as Detectron2's `Instances`; `image_size` is its height and width, as there."""
        return adapters.to_detectron2(self.columns(), image_size)
