"""Which images to tune on, and which to report on. No image is ever in both."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from softer_iou.data import Dataset, list_splits, load_dataset, load_training_splits
from softer_iou.data.splits import choose_split
from softer_iou.errors import UserError
from softer_iou.evaluation.align import locate_images
from softer_iou.postprocess.candidates_file import Candidates

logger = logging.getLogger(__name__)

# Detections for this share of its images are taken to cover a split: a results file omits empty images.
_WHOLE = 0.9


def _choose(tune: str | None, report: str | None, usable: Callable[[str], bool]) -> list[str]:
    """The tuning and the reporting split; one name if it has to be halved; none if nothing usual fits."""
    if report is None:
        report = next((name for name in ("test", "val") if name != tune and usable(name)), None)
    if tune is None and usable("val"):
        tune = "val"
    return list(dict.fromkeys(name for name in (tune, report) if name is not None))


def _has_labels(dataset: Dataset) -> bool:
    return any(len(image.boxes) for image in dataset.images)


def splits_for_detector(
    data: Path, tune: str | None, report: str | None, trained_here: bool
) -> list[Dataset]:
    """The one or two splits to run a detector on.

    With `trained_here`, a set that has neither `val` nor `test` gives the part that training held out.
    """
    names, load = list_splits(data), cache(partial(load_dataset, data))
    tune, report = (name and choose_split(name, names, data) for name in (tune, report))
    chosen = _choose(tune, report, lambda name: name in names and _has_labels(load(name)))
    if chosen:
        return [load(name) for name in chosen]
    return [load_training_splits(data)[1] if trained_here else load(None)]


def splits_for_file(
    data: Path, tune: str | None, report: str | None, candidates: Candidates, need_images: bool = False
) -> list[Dataset]:
    """The one or two splits that `candidates` cover. Raises UserError where their ids cannot tell."""
    names, load = list_splits(data), cache(partial(load_dataset, data, need_images=need_images))
    tune, report = (name and choose_split(name, names, data) for name in (tune, report))

    @cache
    def found(name: str) -> np.ndarray:
        return locate_images(candidates, load(name)) >= 0

    def usable(name: str) -> bool:
        return name in names and bool(found(name).any()) and _has_labels(load(name))

    chosen = _choose(tune, report, usable) or [name for name in names if usable(name)][:1] or names[:1]
    if len(chosen) == 2 and (found(chosen[0]) & found(chosen[1])).any():
        # The two splits reuse ids, so the file can be about one of them only.
        fitting = [name for name in chosen if name in (tune, report)] or [n for n in chosen if found(n).all()]
        if len(fitting) == 2 and not (tune and report):
            fitting = [name for name in fitting if found(name).sum() >= _WHOLE * len(load(name).images)]
        if len(fitting) != 1:
            raise UserError(
                f"The splits {chosen[0]!r} and {chosen[1]!r} use the same image ids, so the detections "
                "could be for either. Name theirs with --split alone; its images will be halved."
            )
        chosen = fitting
    for name in chosen:
        covered, images = int(found(name).sum()), load(name).images
        if not covered:
            theirs = (
                f"their ids look like {candidates.image_ids[0]!r}"
                if candidates.image_ids
                else "there are none"
            )
            raise UserError(
                f"No detection is for an image of the split {name!r}: {theirs}, and the split's look like "
                f"{images[0].id!r}. Check --detections, --data and --split."
            )
        if covered < _WHOLE * len(images):
            logger.warning(
                "The detections cover %d of the %d images of %r; the others' objects count as missed.",
                *(covered, len(images), name),
            )
    if left_out := int((~np.any([found(name) for name in chosen], axis=0)).sum()):
        logger.warning(
            "%d of the detections' images are not in %s, and are left out.", left_out, " or ".join(chosen)
        )
    return [load(name) for name in chosen]


def divide(datasets: list[Dataset]) -> tuple[Dataset, Dataset]:
    """The tuning and the reporting images: the two splits, or random halves of one, the same on every run."""
    if len(datasets) == 2:
        tune, report = datasets
        # Some sets list one image under two splits, as VOC's `trainval` does.
        held_out = {image.path for image in report.images}
        own = [index for index, image in enumerate(tune.images) if image.path not in held_out]
        if len(own) < len(tune.images):
            logger.warning(
                "Not tuning on the %d images that are also in %r.", len(tune.images) - len(own), report.split
            )
            tune = tune.subset(own)
    else:
        order = np.random.default_rng(0).permutation(len(datasets[0].images))
        tune, report = (datasets[0].subset(sorted(order[first::2].tolist())) for first in (1, 0))
    for purpose, part in [("tune", tune), ("report", report)]:
        if all((image.crowd | image.difficult).all() for image in part.images):
            raise UserError(
                f"No labelled object to {purpose} on in {len(part.images)} images of {part.split!r}. "
                "Give more images, or name other splits with --tune-split and --split."
            )
    return tune, report
