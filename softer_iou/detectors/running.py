"""Running a detector over a dataset, on one process or many."""

from collections.abc import Callable

from softer_iou.data import Dataset
from softer_iou.data.images import FULL_RANGE
from softer_iou.detectors.protocol import Detector, Output, detect
from softer_iou.training import launch


def map_images[T](
    detector: Detector, dataset: Dataset, function: Callable[[Output], T], white_level: int = FULL_RANGE
) -> list[T]:
    """`function` of every image's output, in the dataset's order. Launched processes share the work.

    Every process gets the whole list, so `function` should return values that are small and on the CPU.
    """
    processes = launch.world_size()
    outputs = detect(detector, dataset.images[launch.rank() :: processes], white_level)
    shares = launch.gather([function(output) for output in outputs])
    return [shares[i % processes][i // processes] for i in range(len(dataset.images))]
