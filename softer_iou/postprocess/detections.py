"""The container that goes through a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.ops.fusion import tile_overlaps
from softer_iou.ops.host import move
from softer_iou.postprocess import moving
from softer_iou.postprocess.convertible import Convertible
from softer_iou.postprocess.fields import (
    FIELDS,
    OPTIONAL_FIELDS,
    SECOND_REGRESSION,
    SOURCE_FIELDS,
    as_column,
    as_tensor,
)

# True while a pipeline runs a stage. A stage improves a box in its place, so what was known of it holds.
INSIDE_STAGE = ContextVar("inside_stage", default=False)


class Voters(NamedTuple):
    """The candidates as they entered the first suppressor; `classes` is None if that was class-agnostic."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor | None
    images: Tensor
    box_std: Tensor | None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Detections(Convertible):
    """Scored boxes of one image or many, one row each. It is never changed in place.

    Fields may be given as tensors, arrays or lists; all end up on the device of `boxes`. Ids become int64,
    float64 and `features` stay as they are, and the rest becomes float32. Boxes given as lists or whole
    numbers become float64 where float32 would blur them, as in map coordinates.

    Attributes:
        boxes: (n, 4) x1, y1, x2, y2 in original-image pixels; the width is x2 - x1.
        scores: (n,) the current score, which stages rank by and may change.
        classes: (n,) class ids, any integers.
        box_std: (n, 4) standard deviation of each coordinate in pixels, or None.
        pred_iou: (n,) predicted IoU with the true box, or None.
        class_scores: (n,) the detector's own score, which no stage changes. Defaults to `scores`.
        images: (n,) index of each row's image. Defaults to 0.
        features: (n, ...) anything that should travel with its row, or None.
        next_boxes, next_std, next_iou: a second regression of each box, with its σ and predicted IoU, or
            None. The stage `regress` puts them in the place of `boxes`, `box_std` and `pred_iou`.
        next_scores: (n,) a second score for the row's class, or None. The stage `reclassify` mixes it in.
        image_wh: (n, 2) width and height of each row's image in pixels, or None.
        sources, share: (n,) which tile, flip or detector gave each row, and its weight in merging; or None.
        tile, tile_overlap: (n, 4) the part of the image that the row's source saw, and how far a neighbour
            reaches into it at each edge, which is negative at the image's border; or None.
        voters: set by the first suppressor of a pipeline, for the voting stages.
    """

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    class_scores: Tensor
    images: Tensor
    box_std: Tensor | None = None
    pred_iou: Tensor | None = None
    features: Tensor | None = None
    next_boxes: Tensor | None = None
    next_std: Tensor | None = None
    next_iou: Tensor | None = None
    next_scores: Tensor | None = None
    image_wh: Tensor | None = None
    sources: Tensor | None = None
    share: Tensor | None = None
    tile: Tensor | None = None
    tile_overlap: Tensor | None = None
    voters: Voters | None = None

    def __init__(
        self,
        boxes: Any,
        scores: Any,
        classes: Any,
        box_std: Any = None,
        pred_iou: Any = None,
        class_scores: Any = None,
        images: Any = None,
        features: Any = None,
        **optional: Any,
    ) -> None:
        given = as_tensor("boxes", boxes)
        count, device = (given.shape[0] if given.ndim else 1), given.device
        fields = {
            "boxes": boxes,
            "scores": scores,
            "classes": classes,
            "class_scores": scores if class_scores is None else class_scores,
            "images": torch.zeros(count, dtype=torch.int64, device=device) if images is None else images,
        }
        self._set(
            dict(fields, box_std=box_std, pred_iou=pred_iou, features=features, **optional), count, device
        )

    @classmethod
    def cat(cls, parts: Sequence[Detections]) -> Detections:
        """The rows of all `parts`; those with rows need the same fields. `images` stays; `voters` goes."""
        parts = [part for part in parts if torch.jit.is_tracing() or len(part)] or parts[:1]
        if not parts:
            return cls([], [], [])
        if len(kinds := {part.fields for part in parts}) > 1:
            raise UserError(f"cannot join detections whose fields differ: {sorted(map(sorted, kinds))}")
        return _assemble(
            {name: torch.cat([vars(part)[name] for part in parts]) for name in parts[0].columns()}
        )

    @classmethod
    def join_images(cls, parts: Sequence[Detections]) -> Detections:
        """The rows of all `parts`, each of one image, with its position as `images`. It undoes `by_image`."""
        return cls.cat([part.replace(images=torch.full_like(part.images, i)) for i, part in enumerate(parts)])

    @classmethod
    def join_sources(cls, parts: Sequence[Detections]) -> Detections:
        """Several detectors' rows for the same images and classes, for the stages `fuse` and `wbf`.

        Each part's position becomes `sources`. Optional fields that some parts lack are left out.
        """
        shared = frozenset(OPTIONAL_FIELDS).intersection(*(part.fields for part in parts if len(part)))
        return cls.cat(
            [
                part.replace(
                    **dict.fromkeys(part.fields - shared)
                    | {"sources": torch.full_like(part.images, index), "share": [1 / len(parts)] * len(part)}
                )
                for index, part in enumerate(parts)
            ]
        )

    @classmethod
    def from_tiles(cls, parts: Sequence[Detections], windows: Any) -> Detections:
        """One image's rows, from those of its tiles. A pipeline runs on each tile, and then merges them.

        Args:
            parts: in each tile's own pixels, at the image's scale.
            windows: (tiles, 4) x1, y1, x2, y2 of each tile in the image. One may be the whole image.
        """
        windows = as_column("tile", windows, len(parts), torch.device("cpu"))
        try:
            overlaps = tile_overlaps(windows)
        except ValueError as error:
            raise UserError(str(error)) from error
        joined = cls.join_sources(parts)
        own = cast(Tensor, joined.sources).cpu()
        joined = joined.replace(**dict.fromkeys(SOURCE_FIELDS)).shift(windows[own, :2])
        placed = {"tile": windows[own], "tile_overlap": overlaps[own].float()}
        return joined.replace(sources=own, share=torch.ones(len(own)), **placed)

    def by_image(self, count: int) -> list[Detections]:
        """One entry for each of the images 0 to `count` − 1, with `images` 0 and no `voters`.

        Rows keep their order within an image. An image without rows gets an empty entry.
        """
        if len(self) and not 0 <= self.images.min() <= self.images.max() < count:
            raise UserError(f"the detections name images outside 0 to {count - 1}")
        ordered = self[self.images.argsort(stable=True)]
        columns = ordered.columns() | {"images": torch.zeros_like(self.images)}
        sizes = self.images.bincount(minlength=count).tolist()
        pieces = [column.split(sizes) for column in columns.values()] if count else []
        return [_assemble(dict(zip(columns, piece, strict=True))) for piece in zip(*pieces, strict=True)]

    @property
    def fields(self) -> frozenset[str]:
        """The names of the optional fields that are present."""
        return frozenset(vars(self).keys() & OPTIONAL_FIELDS)

    def columns(self) -> dict[str, Tensor]:
        """Every tensor that is present, by name: `Detections(**d.columns())` rebuilds `d`."""
        return {name: value for name, value in vars(self).items() if name != "voters"}

    def replace(self, **fields: Any) -> Detections:
        """A copy with these fields replaced; None removes an optional one. The rest is shared, not copied.

        Outside a stage, the copy forgets what would pull its rows back to where they were, unless that is
        given too: new `boxes` drop the second regression, and new `boxes`, `classes` or `images` drop the
        voters. `shift`, `scale` and `flip` take both along.
        """
        if not fields.keys().isdisjoint(("boxes", "classes", "images")) and not INSIDE_STAGE.get():
            moves_alone = "boxes" in fields and "next_boxes" not in fields
            fields = dict.fromkeys(["voters", *(SECOND_REGRESSION if moves_alone else ())]) | fields
        result = _assemble(vars(self))
        result._set(fields, self.boxes.shape[0], self.boxes.device)
        return result

    def shift(self, dx: Any, dy: Any = None) -> Detections:
        """Every box, second regression and voter moved right by `dx` and down by `dy`; `image_wh` stays.

        Each is a number or an (n,) tensor; or give one (1, 2) or (n, 2) tensor of both. Voters belong to no
        row, so a value for each row drops them.
        """
        return self._moved(moving.shifted, dx, dy)

    def scale(self, sx: Any, sy: Any = None) -> Detections:
        """Every box, σ and `image_wh` as in an image resized by positive factors, given as for `shift`."""
        return self._moved(moving.scaled, sx, sy)

    def flip(self, width: Any) -> Detections:
        """Every box and σ as in the mirror image, left for right. `width` is a number or an (n,) tensor."""
        return self._moved(moving.flipped, width, 0)

    def with_voters(self, agnostic: bool) -> Detections:
        """A copy whose `voters` are these rows."""
        voters = Voters(
            self.boxes, self.scores, None if agnostic else self.classes, self.images, self.box_std
        )
        return _assemble(vars(self) | {"voters": voters})

    def to(self, device: torch.device | str) -> Detections:
        """The same rows on `device`, moved in one transfer."""
        columns = self.columns()
        moved = move(list(columns.values()), torch.device(device))
        return _assemble(vars(self) | dict(zip(columns, moved, strict=True)))

    def __len__(self) -> int:
        return self.boxes.shape[0]

    def __getitem__(self, index: Any) -> Detections:
        """The rows chosen by a mask, indices, a slice or one integer. A slice gives views, not copies."""
        columns = self.columns()
        if isinstance(index, slice):
            return _assemble(vars(self) | {name: column[index] for name, column in columns.items()})
        if torch.jit.is_tracing():  # no length may become a constant
            index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        elif (
            not isinstance(index, Tensor)
            or index.dtype != torch.int64
            or index.ndim != 1
            or not self.boxes.is_cpu
        ):
            index = torch.arange(len(self), device=self.boxes.device)[index].reshape(-1)
        index = index.to(self.boxes.device)
        try:
            chosen = {name: column.index_select(0, index) for name, column in columns.items()}
        except (IndexError, RuntimeError):  # index_select is the faster, but refuses negative indices
            chosen = {name: column[index] for name, column in columns.items()}
        return _assemble(vars(self) | chosen)

    def __repr__(self) -> str:
        return f"Detections({', '.join(f'{name}={tuple(c.shape)}' for name, c in self.columns().items())})"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled view would carry all the rows that it was cut from."""
        return vars(self) | {name: column.detach().clone() for name, column in self.columns().items()}

    def _moved(
        self, how: Callable[[moving.Columns, Tensor], dict[str, Tensor]], x: Any, y: Any
    ) -> Detections:
        pairs, voters = moving.as_pairs(x, y, self.boxes), None
        if self.voters is not None and len(pairs) == 1:
            present = {name: column for name, column in self.voters._asdict().items() if column is not None}
            voters = self.voters._replace(**how(present, pairs))
        return _assemble(vars(self) | how(self.columns(), pairs) | {"voters": voters})

    def _set(self, fields: dict[str, Any], count: int, device: torch.device) -> None:
        for name, value in fields.items():
            if name == "voters":
                vars(self)[name] = value
            elif name not in FIELDS:
                raise UserError(f"Detections has no field {name!r}; it has {', '.join(FIELDS)}")
            elif value is not None:
                vars(self)[name] = as_column(name, value, count, device)
            elif FIELDS[name].optional:
                vars(self).pop(name, None)
            else:
                raise UserError(f"Detections needs {name}: give one value for each box")


def _assemble(fields: dict[str, Any]) -> Detections:
    """Detections from fields that are known to be valid."""
    result = object.__new__(Detections)
    vars(result).update(fields)
    return result
