"""`RUN/splits.json`: the images that a run learned on, tuned on and reported on."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from softer_iou.data.holdout import HELD_OUT_SPLITS, fifth_by_name, select, training_choices
from softer_iou.data.identity import FittedImages, copy_groups
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.records import Dataset
from softer_iou.errors import UserError
from softer_iou.files import load_yaml, write_text

RECORD = "splits.json"
VERSION = 1
_DEEPEST = 3  # folders between a run and a file of its own, as in RUN/inference/SET/FILE


def record_splits(
    run_folder: str | Path,
    parts: Mapping[str, Dataset | None] | Iterable[tuple[str, Dataset | None]],
    earlier: FittedImages | None = None,
) -> None:
    """Write the run's record, in place of any that it has.

    Args:
        run_folder: The run's folder.
        parts: A `Plan`, or datasets by role: `train` for all that the weights learn on, `tuning` and
            `reporting`.
        earlier: What the starting weights had learned on, in another run or before this one was resumed.
    """
    record: dict[str, Any] = {"version": VERSION, "parts": {}}
    for role, part in dict(parts).items():
        if part is not None:
            pictures = (FittedImages.of(part) | (earlier if role == "train" else None)).to_plain()
            record["parts"][role] = {"split": part.split, "images": len(part.images), "pictures": pictures}
    if earlier is not None:
        record["parts"].setdefault("train", {"split": "", "images": 0, "pictures": earlier.to_plain()})
    write_text(Path(run_folder) / RECORD, json.dumps(record))


def recorded_images(run_folder: str | Path) -> dict[str, FittedImages]:
    """The pictures of each role in the run's record; empty if it has no record."""
    path = Path(run_folder) / RECORD
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != VERSION:
            raise ValueError(f"it has version {record['version']!r}, and this release reads {VERSION}")
        return {role: FittedImages.from_plain(part["pictures"]) for role, part in record["parts"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a usable record of a run's images: {error}") from error


def tuning_of(ablation_folder: Path) -> tuple[FittedImages | None, str | None]:
    """The pictures that the folder's `best.yaml` was tuned on, and the split that it was reported on."""
    tuned_on = recorded_images(ablation_folder).get("tuning")
    parts = json.loads((ablation_folder / RECORD).read_bytes())["parts"] if tuned_on else {}
    return tuned_on, parts.get("reporting", {}).get("split")


def fitted_images(run_folder: str | Path, data: str | Path | None = None) -> FittedImages | None:
    """The pictures that the run's weights learned on, or None if that cannot be known.

    For a run without a record they follow from the dataset that its `config.yaml` names. If that is gone,
    `data` is taken for it where it has the same name.
    """
    if recorded := recorded_images(run_folder):
        return recorded.get("train")
    trained_on = _configured_data(Path(run_folder))
    if not trained_on:
        return None
    if Path(trained_on).exists():
        return _trained_part(DatasetFolder(trained_on, need_images=False))
    if data is None or Path(data).resolve().name != Path(trained_on).name:
        return None
    moved = DatasetFolder(data, need_images=False)
    return None if set(moved.splits) <= set(HELD_OUT_SPLITS) else _trained_part(moved)


def run_of(path: str | Path) -> Path | None:
    """The folder of the run that a file lies in, if any."""
    for folder in Path(path).resolve().parents[:_DEEPEST]:
        if _is_record(folder / RECORD) or _configured_data(folder):
            return folder
    return None


def _is_record(path: Path) -> bool:
    """Other tools also call a file `splits.json`."""
    return path.is_file() and b'"pictures"' in path.read_bytes()


def _configured_data(run_folder: Path) -> str:
    path = run_folder / "config.yaml"
    if not (path.is_file() and any(run_folder.glob("*.pth")) and b"SOFTER_IOU" in path.read_bytes()):
        return ""
    value = load_yaml(path.read_bytes(), path, as_text=True)
    for key in ("MODEL", "SOFTER_IOU", "DATA"):
        value = value.get(key, "") if isinstance(value, dict) else ""
    return str(value)


def _trained_part(folder: DatasetFolder) -> FittedImages | None:
    """What a run without a record trained on. Such a run recognised a copy only under the same name."""
    choices = training_choices(folder.splits)
    if len(choices) > 1:
        return None
    train = folder.peek(choices[0])
    kept, has_val = np.ones(len(train.images), bool), False
    for split in set(HELD_OUT_SPLITS) & set(folder.splits) - {train.split}:
        others = folder.peek(split).images
        images = [*train.images, *others]
        keys = list(zip(copy_groups(images).tolist(), (image.path.name for image in images), strict=True))
        theirs = set(keys[len(kept) :])
        shared = np.array([key in theirs for key in keys[: len(kept)]], dtype=bool)
        if others and not shared.all():
            kept &= ~shared
            has_val |= split == "val"
    train = select(train, kept)
    return FittedImages.of(train if has_val else select(train, ~fifth_by_name(train)))
