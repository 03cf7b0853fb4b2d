"""A dataset's splits as one model sees them: without the pictures that it learned on."""

import logging
from dataclasses import replace
from functools import cached_property

from softer_iou.data.holdout import divide, has_objects, holds_all, keep_apart, select, training_choices
from softer_iou.data.identity import FittedImages
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.problems import Problems
from softer_iou.data.records import Dataset
from softer_iou.data.splits import plain_split
from softer_iou.errors import UserError

logger = logging.getLogger(__name__)


class FreshSplits:
    """The splits of `folder` without `fitted`. Where it has no `val` of its own, `val` is what is held out.

    Args:
        folder: The dataset.
        fitted: The pictures that the model learned on, if they are known.
        hold_out: Whether a `val` or `test` that holds every training image is taken for the training split.

    Attributes:
        source: The split that training takes its images from; None if the set does not say.
    """

    def __init__(self, folder: DatasetFolder, fitted: FittedImages | None, hold_out: bool = True) -> None:
        self._folder, self._fitted, self._hold_out = folder, fitted, hold_out
        choices = training_choices(folder.splits)
        self.source = choices[0] if len(choices) == 1 else None
        self._is_own: dict[str, bool] = {}

    def named(self, wanted: str) -> str:
        """The split that the user means by `wanted`."""
        is_held_out = plain_split(wanted) == "val" and wanted not in self._folder.splits and self.source
        return "val" if is_held_out else self._folder.choose(wanted)

    @property
    def has_val(self) -> bool:
        """Whether there is a `val` without the user asking: the set's, or what the model was kept from."""
        return "val" in self._folder.splits or self._learned_from_source

    def offers(self, name: str) -> bool:
        """Whether `val` or `test` is there to be chosen by default."""
        if name == "val" and not self._has_own(name) and self._learned_from_source:
            return bool(self._unseen_source.images)
        return self.has_val if name == "val" else self._has_own(name)

    def stored_name(self, name: str) -> str:
        """The dataset's split that the images of `name` come from."""
        return self.source if name == "val" and self.source and not self._has_own(name) else name

    def has_objects(self, name: str) -> bool:
        """Whether the split is labelled. A damaged one counts as such, so that loading it raises."""
        name = self.stored_name(name)
        return self._folder.is_damaged(name) or has_objects(self._folder.peek(name))

    def load(self, name: str) -> Dataset:
        """The split's checked images. Raises UserError if the model has learned on all of them."""
        dataset = self._folder.load(self.stored_name(name))
        if dataset.split == self.source and self._learned_from_source:
            fresh = self._unseen_source
        elif dataset.split != name:
            fresh = divide(self._source_images)[1]
        else:
            fresh = dataset if self._fitted is None else select(dataset, ~self._fitted.holds(dataset))
        if not fresh.images:
            raise UserError(
                f"The model has learned on every image of {dataset.split!r}, or was tuned on them, so "
                "figures on them would say nothing of new ones."
                " Name other images with --data, --split or --tune-split."
            )
        if len(fresh.images) < len(dataset.images):
            logger.info(
                "Using the %d of the %d images of %r that were held out of training.",
                *(len(fresh.images), len(dataset.images), dataset.split),
            )
        return fresh

    def _has_own(self, name: str) -> bool:
        """Whether the set has this split, as more than another name for its training images."""
        if name not in self._is_own:
            folder, source = self._folder, self.source
            self._is_own[name] = name in folder.splits
            if self._is_own[name] and self._hold_out and source is not None and source != name:
                train = [entry for entry in folder.entries(source) if entry.found]
                self._is_own[name] = not holds_all(folder.entries(name), train)
        return self._is_own[name]

    @cached_property
    def _source_images(self) -> Dataset:
        assert self.source is not None
        return keep_apart(self._folder.peek(self.source), self._folder.reader, Problems())[0]

    @cached_property
    def _unseen_source(self) -> Dataset:
        assert self._fitted is not None
        return replace(select(self._source_images, ~self._fitted.holds(self._source_images)), split="val")

    @cached_property
    def _learned_from_source(self) -> bool:
        if self._fitted is None or self.source is None:
            return False
        return len(self._unseen_source.images) < len(self._source_images.images)
