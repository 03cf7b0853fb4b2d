"""A model's reduced maps and candidates on disk, so that it runs once for each image and not every epoch.

The folder holds `record.pth`, which says what the cache was made from and holds the reductions, and a file
for each image, numbered from 0 without gaps. Each file is written atomically, so an interruption loses one.
"""

import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from softer_iou.data import Dataset
from softer_iou.detectors.frozen.heads import maps_of
from softer_iou.detectors.frozen.storage import read_tensors, save_tensors
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.protocol import detect
from softer_iou.detectors.renamed import Renamed
from softer_iou.errors import UserError
from softer_iou.files import is_empty
from softer_iou.nn.neck import Neck
from softer_iou.postprocess import Detections
from softer_iou.postprocess.branch_context import FeatureMaps

logger = logging.getLogger(__name__)

CACHE_FOLDER = "map_cache"
VERSION = 1
SAMPLE_IMAGES = 32  # the reductions are fitted on these, which therefore run twice
_RECORD = "record.pth"
_GB = 10**9
_DISK_RESERVE = _GB // 2  # bytes that are left free
_FLOAT16_MAX = torch.finfo(torch.float16).max
_LOG_PERIOD = 200


class CachedImage(NamedTuple):
    """One image's float16 reduced maps, its (2,) size as the network saw it, and its candidates."""

    reduced: list[Tensor]
    input_wh: Tensor
    candidates: Detections


class MapCache:
    """The cache in a run's folder.

    Attributes:
        origin: texts that stand for what it is made from. Only the same may continue it.
    """

    def __init__(self, run_folder: Path, origin: dict[str, str]) -> None:
        self.folder, self.origin = run_folder / CACHE_FOLDER, origin

    def fill(self, model: FrozenModel, neck: Neck, dataset: Dataset, disk_gb: float) -> int:
        """Fit or restore the neck's reductions, and cache the dataset's first images. Returns how many.

        Raises:
            UserError: the folder holds another cache or other files, or there is no room for one image.
        """
        path = self.folder / _RECORD
        for cut_short in self.folder.glob(".*.partial"):
            cut_short.unlink()
        if path.exists():
            record = read_tensors(path)
            if record.get("version") != VERSION:
                raise UserError(f"{self.folder} is from another release. Delete it to start again.")
            check_origin(record["origin"], self.origin, self.folder.parent)
            neck.reductions.load_state_dict(record["reductions"])
        elif not is_empty(self.folder):
            raise UserError(f"{self.folder} holds files that are not a cache. Choose another --output.")
        else:
            neck.fit_reductions(_sample_maps(model, dataset))
            record = {"version": VERSION, "origin": self.origin, "reductions": neck.reductions.state_dict()}
            save_tensors(path, record)
        # Once training may have begun, the number of images is fixed.
        if "images" not in record:
            record["images"] = self._add_images(model, neck, dataset, disk_gb)
            save_tensors(path, record)
        return record["images"]

    def __getitem__(self, index: int) -> CachedImage:
        try:
            stored = read_tensors(self._path(index), mmap=True)
        except UserError as error:
            raise UserError(f"{error} Delete {self.folder} to start again.") from error
        return CachedImage(stored["reduced"], stored["input_wh"], Detections(**stored["candidates"]))

    def delete(self) -> None:
        """Remove the cache, if the folder holds one."""
        if (self.folder / _RECORD).exists():
            for image_file in self.folder.glob("*.pt"):  # before the record, in case this is interrupted
                image_file.unlink()
            shutil.rmtree(self.folder)

    def _path(self, index: int) -> Path:
        return self.folder / f"{index:07d}.pt"

    def _add_images(self, model: FrozenModel, neck: Neck, dataset: Dataset, disk_gb: float) -> int:
        total, count, used = len(dataset.images), 0, 0
        while self._path(count).exists():
            count, used = count + 1, used + self._path(count).stat().st_size
        free = used + shutil.disk_usage(self.folder).free - _DISK_RESERVE
        budget, first = min(disk_gb * _GB, free), count
        for output in detect(model, dataset.images[count:], dataset.white_level):
            with torch.no_grad():
                reduced = [each.clamp(-_FLOAT16_MAX, _FLOAT16_MAX) for each in neck.reduce(maps_of(output))]
            contents = {
                "reduced": [each.half().cpu() for each in reduced],
                "input_wh": cast(FeatureMaps, output.maps).input_wh[0].cpu(),
                "candidates": output.candidates.to("cpu").columns(),
            }
            save_tensors(self._path(count), contents)
            size = self._path(count).stat().st_size
            if used + size > budget:
                self._path(count).unlink()
                break
            count, used = count + 1, used + size
            if count == first + 1 or count % _LOG_PERIOD == 0:
                expected = min(total, math.floor(budget / used * count))
                final_gb = used / count * expected / _GB
                logger.info("Caching maps: %d of about %d images, for %.2g GB.", count, expected, final_gb)
        limit = "the free disk" if free < disk_gb * _GB else f"the disk budget of {disk_gb:g} GB"
        if count == 0:
            raise UserError(f"One image's maps take {size / _GB:.2g} GB, and {limit} has no room for them.")
        if count < total:
            logger.warning("The heads learn on %d of %d images, as %s holds no more.", count, total, limit)
        return count


def _sample_maps(model: FrozenModel, dataset: Dataset) -> Iterator[list[Tensor]]:
    """The maps of the first few images, whose candidates also show early if the classes are mismatched."""
    records, candidates = dataset.images[:SAMPLE_IMAGES], []
    for output in detect(model, records, dataset.white_level):
        candidates.append(output.candidates)
        yield maps_of(output)
    if isinstance(model, Renamed):
        model.check_order(candidates, records)


def check_origin(stored: dict[str, str], wanted: dict[str, str], run_folder: Path) -> None:
    """Raise UserError unless what is in the folder was made from the same things."""
    if changed := [name for name in wanted if stored.get(name) != wanted[name]]:
        raise UserError(
            f"{run_folder} holds a fit that differs from this one in its {' and '.join(changed)}. Continue it"
            " as it was started, or choose another --output."
        )
