"""Writing an ablation's files: best.yaml, and the report in each format."""

import base64
import json
from dataclasses import asdict, replace
from pathlib import Path

import jinja2

from softer_iou.ablation.report.charts import draw_charts
from softer_iou.ablation.report.diagnostics import against_true_iou, diagnose
from softer_iou.ablation.report.findings import Findings
from softer_iou.ablation.report.pictures import choose_pictures
from softer_iou.ablation.report.tables import format_ms, to_csv, to_markdown
from softer_iou.ablation.report.usage import usage
from softer_iou.ablation.study import Study
from softer_iou.ablation.subject import Source
from softer_iou.detectors.run import Run
from softer_iou.evaluation.metrics import format_ap
from softer_iou.files import write_text


def write_report(study: Study, run: Run, output: Path, source: Source) -> Findings:
    """Write best.yaml and report.{html,md,csv,json} into `output`, and return the completed findings."""
    findings = diagnose(study)
    findings = replace(findings, usage=usage(findings, source, run, output))
    page = template("report.html.j2").render(
        title=Path(source.detections or source.weights or source.run or "").resolve().name,
        findings=findings,
        charts=draw_charts(findings, against_true_iou(study.reporting)),
        pictures=choose_pictures(study.reporting.dataset, study.before, study.after),
    )
    # All are made before any is written, so that a failure leaves no mix of two runs.
    files = {
        "best.yaml": run.best_yaml(findings.tuned.pipeline, findings.score_threshold),
        "report.json": json.dumps(asdict(findings), indent=1) + "\n",
        "report.csv": to_csv(findings),
        "report.md": to_markdown(findings),
        "report.html": page,
    }
    for name, text in files.items():
        write_text(output / name, text)
    return findings


def template(name: str) -> jinja2.Template:
    """One of our pages, in which all text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("softer_iou.ablation.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "ap": format_ap,
        "ms": format_ms,
        "data_uri": lambda content, kind: f"data:image/{kind};base64,{base64.b64encode(content).decode()}",
    }
    return environment.get_template(name)
