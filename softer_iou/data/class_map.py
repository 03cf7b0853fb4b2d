"""Matching a detector's classes to a dataset's, by name and by the user's class map."""

import difflib
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from softer_iou.errors import UserError
from softer_iou.files import load_yaml

logger = logging.getLogger(__name__)

LEFT_OUT = ""  # as a map's value: the detector's class is not wanted

# What COCO and PASCAL VOC call the same class.
_SAME_CLASS = [("airplane", "aeroplane"), ("couch", "sofa"), ("motorcycle", "motorbike"), ("tv", "tvmonitor")]
_OTHER_NAME = {a: b for pair in _SAME_CLASS for a, b in (pair, pair[::-1])}
_NEARLY_EQUAL = 0.9  # difflib's ratio, from which two names are taken for spellings of one
_MOST_LISTED = 20


def read_class_map(value: str | Path | Mapping[Any, Any] | None) -> dict[str, str]:
    """The dataset's class name for each of the detector's that `--class-map` gives.

    Args:
        value: A mapping, a JSON or YAML file of one, or text such as `couch=sofa,tv=tvmonitor`. A key is a
            name, or a category id for results without names. An empty value leaves the class out.

    Raises:
        UserError: The value is none of these, or gives one key two values.
    """
    if value is None:
        return {}
    pairs: list[tuple[object, object]]
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, str) and "=" in value:
        pairs = [item.partition("=")[::2] for item in value.split(",") if item.strip()]
        if bad := [item for item in value.split(",") if item.strip() and item.count("=") != 1]:
            raise UserError(f"--class-map takes pairs such as couch=sofa, and {bad[0]!r} is not one.")
    else:
        path = Path(value).expanduser()
        if not path.is_file():
            raise UserError(f"--class-map {str(value)!r} is neither a file nor pairs such as couch=sofa.")
        # JSON may be indented with tabs, which YAML forbids.
        content = load_yaml(path.read_bytes().replace(b"\t", b" "), path, as_text=True)
        if not isinstance(content, dict):
            raise UserError(f'The class map {path} must hold one mapping, such as {{"couch": "sofa"}}.')
        pairs = [(key, None if name in ("null", "~") else name) for key, name in content.items()]
    class_map: dict[str, str] = {}
    for key, name in pairs:
        if not isinstance(name, str | int | None):
            raise UserError(f"--class-map must give {key!r} one class name, not {name!r:.80}.")
        target = LEFT_OUT if name is None else _tidy(name)
        if class_map.setdefault(_tidy(key), target) != target:
            raise UserError(f"--class-map gives {key!r} two classes.")
    return class_map


def match_classes(
    detector_names: Sequence[str],
    dataset_names: Sequence[str],
    class_map: Mapping[str, str] | None = None,
    *,
    complete: bool = True,
) -> list[int]:
    """Each detector class's index in the dataset, or -1 for one that is left out. Logs what is not plain.

    Args:
        detector_names: The detector's classes.
        dataset_names: The dataset's classes.
        class_map: From `read_class_map`. Classes that it does not name match as in `pair_names`.
        complete: False if `detector_names` are only those that occur in some results, so that the map may
            name others.

    Raises:
        UserError: The map names an unknown class, no class matches, or an unmatched class is evidently
            another spelling of one of the dataset's.
    """
    class_map = class_map or {}
    known = {_loose(name) for name in detector_names}
    unknown = [key for key in class_map if _loose(key) not in known]
    if not complete and len(unknown) < len(class_map):
        unmapped = [name for name in detector_names if name not in class_map]
        unknown = [key for key in unknown if any(_are_spellings(key, name) for name in unmapped)]
    if unknown and detector_names:
        raise UserError(
            f"--class-map names {listed(unknown)}, which the detector does not have. "
            f"Its classes are {listed(detector_names)}."
        )
    indices = pair_names(detector_names, dataset_names, class_map)
    matched = set(indices)
    lacking = [name for index, name in enumerate(dataset_names) if index not in matched]
    left_out = [name for name, index in zip(detector_names, indices, strict=True) if index < 0]
    mapped = {_loose(key) for key in class_map}
    for name in left_out:
        similar = next((other for other in lacking if _are_spellings(name, other)), None)
        if similar is not None and _loose(name) not in mapped:
            raise UserError(
                f"The detector's class {name!r} looks like another spelling of the dataset's {similar!r}. "
                f"Match them with --class-map {f'{name}={similar}'!r}, or leave it out with {f'{name}='!r}."
            )
    if matched == {-1}:
        raise UserError(
            f"The detector and the dataset have no class in common. The detector has {listed(left_out)}, and "
            f"the dataset {listed(dataset_names)}. Match them with --class-map DETECTOR=DATASET,..."
        )
    pairs = [(name, dataset_names[i]) for name, i in zip(detector_names, indices, strict=True) if i >= 0]
    if renamed := [f"{name!r} as {other!r}" for name, other in pairs if name != other]:
        logger.info("Reading the detector's %s.", ", ".join(dict.fromkeys(renamed)))
    if left_out:
        logger.warning("The detector's %s: not among the dataset's classes, and left out.", listed(left_out))
    if lacking and detector_names:
        logger.warning("The detector gives no %s; any such objects count as missed.", listed(lacking))
    return indices


def pair_names(
    detector_names: Sequence[str], dataset_names: Sequence[str], class_map: Mapping[str, str]
) -> list[int]:
    """`match_classes` without its messages and its checks of the detector's names.

    The map decides first. Then equal names match; then names that differ only in letter case, spaces,
    hyphens or underscores; then COCO's and VOC's names for one class, unless either side has both.
    """
    exact = {name: index for index, name in enumerate(dataset_names)}
    loose: dict[str, int] = {}
    for name, index in exact.items():
        loose[_loose(name)] = -1 if _loose(name) in loose else index

    def find(name: str) -> int:
        return exact.get(name, loose.get(_loose(name), -1))

    if unknown := [name for name in class_map.values() if name != LEFT_OUT and find(name) < 0]:
        raise UserError(
            f"--class-map names {listed(unknown)}, which the dataset does not have. "
            f"Its classes are {listed(dataset_names)}."
        )
    own_names = set(detector_names)
    own = {_loose(name) for name in own_names}
    loose_map = {_loose(key): name for key, name in class_map.items() if key not in own_names}
    indices = []
    for name in detector_names:
        target, other = class_map.get(name, loose_map.get(_loose(name))), _OTHER_NAME.get(_loose(name))
        if target is not None:
            indices.append(-1 if target == LEFT_OUT else find(target))
        elif other is not None and _loose(name) not in loose and other not in own:
            indices.append(find(other))
        else:
            indices.append(find(name))
    return indices


def listed(names: Iterable[str]) -> str:
    """The first few distinct names, quoted, for a message."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more


def _tidy(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


@lru_cache(maxsize=2**17)
def _loose(name: str) -> str:
    return re.sub(r"[\s_-]", "", _tidy(name).casefold())


def _are_spellings(first: str, second: str) -> bool:
    short, long = sorted((_loose(first), _loose(second)), key=len)
    if long in (short, f"{short}s", f"{short}es"):
        return True
    if re.findall(r"\d+", short) != re.findall(r"\d+", long):
        return False
    matcher = difflib.SequenceMatcher(None, short, long)
    return matcher.quick_ratio() >= _NEARLY_EQUAL and matcher.ratio() >= _NEARLY_EQUAL
