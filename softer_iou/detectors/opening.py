"""Opening a run of any kind, and finding the post-processing that was tuned for it."""

import logging
from dataclasses import replace
from pathlib import Path

from softer_iou.data.images import FULL_RANGE
from softer_iou.data.policy import fitted_images
from softer_iou.detectors.fit_record import FitRecord, fit_folder
from softer_iou.detectors.frozen import load_heads
from softer_iou.detectors.models import create_detector
from softer_iou.detectors.module import FrozenModel
from softer_iou.detectors.renamed import Renamed
from softer_iou.detectors.run import Run, with_own_files
from softer_iou.errors import UserError
from softer_iou.files import load_yaml
from softer_iou.postprocess.parser import NO_STEPS

logger = logging.getLogger(__name__)


def open_run(path: str | Path, device: str = "auto", model: FrozenModel | None = None) -> Run:
    """The run in a folder, or that of a config file.

    Args:
        model: the frozen model that the run was fitted to, in place of the one that it names.
    """
    if (folder := fit_folder(Path(path))) is None:
        from softer_iou.detectors.detectron2.run import open_config

        return open_config(path, device=device)
    record, detector, given = FitRecord.read(folder), None, NO_STEPS
    if record.model is not None:
        if not (model or record.model):
            raise UserError(
                f"{folder} was fitted to a module from Python: give it as Predictor(run, model=...)"
            )
        model = model or create_detector(record.model, record.weights, record.input_size, device)
        detector = load_heads(folder, Renamed(model, record.class_names, record.class_map))
        given = model.own_pipeline or NO_STEPS
    return Run(
        tuple(record.class_names),
        detector,
        given,
        identity=detector.fingerprint if detector else record.fingerprint,
        settings={"OUTPUT_DIR": str(folder.resolve())},
        class_map=record.class_map,
        sources=[(each["name"], each["class_map"]) for each in record.sources],
        data=record.data,
        fitted=fitted_images(folder),
        white_level=record.white_level or FULL_RANGE,
        has_white_level=record.white_level != 0,
    )


def as_tuned(path: str | Path, run: Run) -> Run:
    """The run at `path` with the pipeline, threshold and views that were tuned on its weights, if any."""
    folder = fit_folder(Path(path)) or Path(path)
    best = Path(path) if Path(path).is_file() and folder.is_dir() else folder / "ablation" / "best.yaml"
    if best.is_file():
        config = load_yaml(best.read_bytes(), best)
        try:
            tuned = config["MODEL"]["SOFTER_IOU"]
            weights = config["MODEL"].get("WEIGHTS")
            if tuned.get("TUNED_ON") == run.identity:
                tuned_in = Path(weights).parent if weights else Path(config["OUTPUT_DIR"])
                pipeline = with_own_files(tuned["PIPELINE"], best.parent, tuned_in, folder)
                return replace(
                    run,
                    configured=pipeline,
                    score_threshold=float(tuned["SCORE_THRESHOLD"]),
                    views=run.views.changed(tuned.get("TILE"), tuned.get("FLIP")),
                    image_side=tuned.get("IMAGE_SIDE", run.image_side),
                )
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{best} is damaged: run `softer-iou ablate` again") from error
        logger.warning("%s was tuned on other weights and is not used: run `ablate` again.", best)
    elif run.detector is None:
        raise UserError(f"The fit in {folder} did not finish: give the same `softer-iou fit` command again.")
    return run
