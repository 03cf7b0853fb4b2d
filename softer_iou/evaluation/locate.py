"""Finding the images of a results file among the files of a dataset, by file name or by id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from softer_iou.data import IMAGE_SUFFIXES
from softer_iou.data.splits import plain_split
from softer_iou.errors import UserError
from softer_iou.evaluation.results import as_text
from softer_iou.postprocess.candidates_file import Candidates

_SPLIT_DEPTH = 3  # a folder this near to a file may name its split, as in val/images/cam1/FILE


class Known(NamedTuple):
    """An image that results may be about."""

    id: str
    path: Path


# For each split, the path of each of `Candidates.image_ids` that it holds, by that id's index.
Located = dict[str, dict[int, Path]]


def as_number(label: str) -> str:
    """One spelling for 7, 7.0 and "000007"; any other text as it is."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", label)


def positions(labels: Sequence[str], known: Sequence[object]) -> list[int]:
    """Where each label is in `known`, or -1. 7, 7.0 and "000007" are one id, unless `known` has two."""
    exact = {str(label): index for index, label in enumerate(known)}
    loose: dict[str, int] = {}
    for label, index in exact.items():
        loose[as_number(label)] = -1 if as_number(label) in loose else index
    return [exact.get(label, loose.get(as_number(label), -1)) for label in labels]


def locate(candidates: Candidates, splits: Mapping[str, Sequence[Known]]) -> list[Located]:
    """The ways to read the results' images, the documented one first.

    A file name decides where there is one. An id is the dataset's own or, as a second reading, a file's stem.
    An image may be located in several splits, which is for the caller to settle.

    Raises:
        UserError: A file name fits several images of a split equally well, or an image several names.
    """
    ids, names = candidates.image_ids, candidates.file_names or [""] * len(candidates.image_ids)
    named = _by_file_name({index: name for index, name in enumerate(names) if name}, candidates, splits)
    unnamed = [index for index, name in enumerate(names) if not name]
    if not unnamed:
        return [named]
    by_id, by_stem = ({split: dict(found) for split, found in named.items()} for _ in range(2))
    for split, images in splits.items():
        stems: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            stems[image.path.stem].append(image.path)
        unique = {stem: paths[0] for stem, paths in stems.items() if len(paths) == 1}
        for located, paths in [(by_id, dict(images)), (by_stem, unique)]:
            found, values = positions([ids[index] for index in unnamed], list(paths)), list(paths.values())
            located[split] |= {i: values[at] for i, at in zip(unnamed, found, strict=True) if at >= 0}
    return [by_id] if by_stem == by_id else [by_id, by_stem]


def _parts(name: str | Path) -> tuple[str, ...]:
    """The stem, then the folders from the innermost outwards, in one letter case and with either slash."""
    *folders, file = unicodedata.normalize("NFC", as_text(name)).casefold().replace("\\", "/").split("/")
    stem, dot, suffix = file.rpartition(".")
    stem = stem if dot + suffix in IMAGE_SUFFIXES else file
    return (stem, *(folder for folder in reversed(folders) if folder not in ("", ".", "..")))


def split_of(path: Path) -> str | None:
    """The split that one of the file's nearest folders is named after."""
    return _split_named(_parts(path))


def _split_named(parts: tuple[str, ...]) -> str | None:
    return next(filter(None, map(plain_split, parts[1 : 1 + _SPLIT_DEPTH])), None)


def _by_file_name(
    names: dict[int, str], candidates: Candidates, splits: Mapping[str, Sequence[Known]]
) -> Located:
    """Pair names with the images whose paths end most like them."""
    ids, stated = candidates.image_ids, candidates.image_splits
    wanted = {index: _parts(name) for index, name in names.items()}
    stems = {parts[0] for parts in wanted.values()}
    by_ending: dict[tuple[str, ...], list[tuple[str, Known, str | None]]] = defaultdict(list)
    folders: set[tuple[int, str]] = set()
    for split, images in splits.items() if names else ():
        for image in images:
            parts = _parts(image.path)
            folders.update(enumerate(parts))
            if parts[0] in stems:
                place = (split, image, _split_named(parts))
                for depth in range(1, len(parts) + 1):
                    by_ending[parts[:depth]].append(place)

    claims: dict[tuple[str, Path], list[tuple[tuple[bool, int, bool], int]]] = defaultdict(list)
    for index, parts in wanted.items():
        depth = next((depth for depth in range(len(parts), 0, -1) if parts[:depth] in by_ending), 0)
        if depth == 1 and len(parts) > 1 and (1, parts[1]) in folders:
            continue  # a namesake in another of the dataset's folders, such as day1/ beside day2/
        own_split, file = _split_named(parts), names[index].replace("\\", "/").rpartition("/")[2]
        fitting: dict[str, list[Known]] = defaultdict(list)
        for split, image, named_split in by_ending.get(parts[:depth], ()):
            if None in (own_split, named_split) or own_split == named_split:
                fitting[split].append(image)
        said = stated[index] if stated else own_split
        own = {
            split: images for split, images in fitting.items() if said and said in (split, plain_split(split))
        }
        for split, images in fitting.items():
            # An absent file's path says nothing of its split, so there the name's own folder decides.
            if split in own or not own or (not stated and images[0].path.exists()):
                image = _only(images, names[index], file, ids[index])
                claims[split, image.path].append(((split in own, depth, image.path.name == file), index))

    located: Located = {split: {} for split in splits}
    for (split, path), rivals in claims.items():
        (closeness, index), *others = sorted(rivals, reverse=True)
        if others and others[0][0] == closeness:
            first, second = (f"{names[i]!r} (id {ids[i]})" for i in (others[0][1], index))
            raise UserError(
                f"The results for {first} and for {second} both fit the image {path}. Keep one of them, or "
                "give each file_name its folders."
            )
        located[split][index] = path
    return located


def _only(images: list[Known], name: str, file: str, image_id: str) -> Known:
    """The one of several namesakes that has exactly this file name or, unless the id is the stem, this id."""
    images = [image for image in images if file in (image.path.name, image.path.stem)] or images
    if as_number(image_id) != as_number(images[0].path.stem):
        images = [image for image in images if image.id == image_id] or images
    if len(images) > 1:
        raise UserError(
            f"The results' image {name!r} could be {images[0].path} or {images[1].path}. Give each file_name "
            "its folders."
        )
    return images[0]
