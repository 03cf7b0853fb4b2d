"""`run.yaml`: what `fit` was given, for a detector that is not Detectron2's."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml

from softer_iou.data.images import FULL_RANGE
from softer_iou.errors import UserError
from softer_iou.files import is_empty, load_yaml, write_text

RECORD = "run.yaml"
VERSION = 1
DETECTIONS = "detections.npz"  # beside it: the boxes of a results file, under the dataset's own names


@dataclass(frozen=True)
class FitRecord:
    """The content of the file.

    Attributes:
        data: the dataset's path.
        class_map: the dataset's name for each of the detector's classes.
        fingerprint: a hash of the model's weights and settings, or of the results file's boxes.
        model, weights, input_size: the arguments of `create_detector`. `model` is None for a results file,
            and "" for a module that was given from Python.
        train_split, tune_split, report_split: the splits that the user named.
    """

    data: str
    class_names: list[str]
    class_map: dict[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    model: str | None = None
    weights: str | None = None
    input_size: int | None = None
    white_level: int = FULL_RANGE
    train_split: str | None = None
    tune_split: str | None = None
    report_split: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "FitRecord":
        path = folder / RECORD
        content = load_yaml(path.read_bytes(), path)
        try:
            if content.pop("version") > VERSION:
                raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
            return cls(**content)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or was not written by `softer-iou fit`: {error}") from error

    def start(self, folder: Path) -> None:
        """Write the file into a folder that is empty, or that holds this same fit and may be continued."""
        if (folder / RECORD).is_file():
            before = asdict(self.read(folder))
            if changed := [name for name, value in asdict(self).items() if before[name] != value]:
                raise UserError(
                    f"{folder} holds a fit with another {', '.join(changed)}: choose another --output"
                )
        elif not is_empty(folder):
            raise UserError(f"{folder} is not empty, and nothing is overwritten: choose another --output")
        content = {"version": VERSION, **asdict(self)}
        write_text(folder / RECORD, yaml.safe_dump(content, allow_unicode=True, sort_keys=False))


def fit_folder(path: Path) -> Path | None:
    """The folder of such a fit, given that folder or its `ablation/best.yaml`; None for anything else."""
    folder = path.resolve().parents[1] if path.name == "best.yaml" and path.is_file() else path
    return folder if (folder / RECORD).is_file() else None
