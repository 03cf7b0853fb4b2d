"""What `fit` was given: `run.yaml`, or for a Detectron2 model, whose config describes it, `fit.yaml`."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from softer_iou.data import run_record
from softer_iou.errors import UserError
from softer_iou.files import LOCK_FILE, is_empty, load_yaml, write_text

RECORD, DETECTRON2_RECORD = "run.yaml", "fit.yaml"
VERSION = 1
DETECTIONS = "detections.npz"  # beside it: the boxes of a results file, under the dataset's own names


@dataclass(frozen=True)
class FitRecord:
    """The content of the file.

    Attributes:
        data: the dataset's path.
        class_map: the dataset's name for each of the detector's classes.
        sources: for an ensemble, the `name` and the `class_map` of each results file.
        fingerprint: a hash of the model's weights and settings, or of the results file's boxes.
        model, weights, input_size: the arguments of `create_detector`. `model` is None for a results file,
            and "" for a module that was given from Python. For Detectron2 it is the config's path.
        white_level: the value of a 16-bit image that is white; 0 if the model has seen no such image.
        train_split, tune_split, report_split: the splits that the user named.
    """

    data: str
    class_names: list[str]
    class_map: dict[str, str] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)
    fingerprint: str = ""
    model: str | None = None
    weights: str | None = None
    input_size: int | None = None
    white_level: int = 0
    train_split: str | None = None
    tune_split: str | None = None
    report_split: str | None = None

    @classmethod
    def read(cls, folder: Path, name: str = RECORD) -> "FitRecord":
        path = folder / name
        content = load_yaml(path.read_bytes(), path)
        try:
            if content.pop("version") > VERSION:
                raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
            record = cls(**content)
            for name, kind in [("data", str), ("class_names", list), ("class_map", dict)]:
                if not isinstance(getattr(record, name), kind):
                    raise TypeError(f"{name} is not a {kind.__name__}")
            return record
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or was not written by `softer-iou fit`: {error}") from error

    def start(self, folder: Path, name: str = RECORD) -> None:
        """Write the file into a folder that is empty, or holds this same fit or one that never began."""
        if (folder / name).is_file():
            before = asdict(self.read(folder, name))
            changed = [key for key, value in asdict(self).items() if before[key] != value]
            began = {path.name for path in folder.iterdir()} - {
                name,
                DETECTIONS,
                run_record.RECORD,
                LOCK_FILE,
            }
            if changed and began:
                raise UserError(
                    f"{folder} holds a fit with another value of {', '.join(changed)}: choose another "
                    "--output"
                )
        elif not is_empty(folder):
            raise UserError(f"{folder} is not empty, and nothing is overwritten: choose another --output")
        content = {"version": VERSION, **asdict(self)}
        write_text(folder / name, yaml.safe_dump(content, allow_unicode=True, sort_keys=False))


def fit_folder(path: Path) -> Path | None:
    """The folder with a `run.yaml`, given that folder or a `best.yaml` of it; None for anything else.

    Raises:
        UserError: `path` holds a tuning alone, and its run cannot be found.
    """
    if not (tuning := _tuning_alone(path)):
        return path if (path / RECORD).is_file() else None
    if "OUTPUT_DIR" not in tuning:
        raise UserError(
            f"{path} holds only a pipeline and a threshold: pass them to `Pipeline`, or make a run that "
            "`predict` takes with `softer-iou fit --detections`"
        )
    for folder in (path.resolve().parent.parent, Path(tuning["OUTPUT_DIR"])):
        if (folder / RECORD).is_file():
            return folder
    raise UserError(f"{path} was tuned for the run {folder}, which is no longer there: give the run's folder")


def _tuning_alone(path: Path) -> dict[str, Any]:
    """The content of a `best.yaml` that describes no Detectron2 model; empty for any other path."""
    with suppress(UserError, OSError, LookupError, TypeError, AttributeError):
        content = load_yaml(path.read_bytes(), path, as_text=True) if path.suffix == ".yaml" else {}
        if content.keys() <= {"MODEL", "OUTPUT_DIR"} and [*content["MODEL"]] == ["SOFTER_IOU"]:
            return content if "PIPELINE" in content["MODEL"]["SOFTER_IOU"] else {}
    return {}
