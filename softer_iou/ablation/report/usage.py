"""The command and the Python lines that apply what an ablation recommends."""

import json
import shlex
from pathlib import Path

from softer_iou.ablation.report.findings import Findings
from softer_iou.ablation.subject import Source
from softer_iou.detectors.run import Run


def usage(findings: Findings, source: Source, run: Run, output: Path) -> dict[str, str]:
    """`command` and `python`, with paths as the user gave them."""
    is_runs_own = source.run is not None and output.resolve() == (source.run / "ablation").resolve()
    target = str(source.run if is_runs_own else output / "best.yaml")
    command, arguments = ["softer-iou", "predict", target, "photos/"], [_quoted(target)]
    spec, threshold = findings.recommended.pipeline, findings.operating_points[findings.side]["threshold"]
    if findings.side == "baseline":  # best.yaml holds the tuned one
        command += ["--pipeline", spec, "--threshold", f"{threshold:.3g}"]
        arguments += [_quoted(spec), *[f"{threshold:.3g}"] * (not source.detections)]
    built = ", ".join(arguments)
    if source.run is None:
        command = ["softer-iou", "fit", "--detections", str(source.detections), "--data", str(source.data)]
        name, call = "Pipeline", f"Pipeline({_quoted(f'{spec} | threshold({threshold:.3g})')})(detections)"
    elif source.detections:
        command += ["--detections", "boxes.json"]
        name, call = "IoUNet", f'IoUNet({built})("photo.jpg", detections)'
    elif run.detector is None:
        command += ["--detections", *([name for name, _ in run.sources] or ["boxes.json"])]
        given = "list_of_detections" if run.sources else "detections"
        name, call = "Predictor", f"Predictor({built}).improve({given}, width, height)"
    else:
        model = ", model=model" if source.model and not source.model.spec else ""
        name, call = "Predictor", f'Predictor({built}{model})("photo.jpg")'
    return {"command": shlex.join(command), "python": f"from softer_iou import {name}\nfinal = {call}"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
