"""Writing an ablation's files: best.yaml, and the report in each format."""

import base64
import json
from dataclasses import asdict
from pathlib import Path

import jinja2
import yaml

from softer_iou.ablation.charts import draw_charts
from softer_iou.ablation.diagnostics import Side, diagnose
from softer_iou.ablation.findings import Findings
from softer_iou.ablation.inputs import Inputs
from softer_iou.ablation.pictures import choose_pictures
from softer_iou.ablation.source import Source
from softer_iou.ablation.study import Study
from softer_iou.ablation.tables import format_ms, to_csv, to_markdown
from softer_iou.evaluation.metrics import format_ap
from softer_iou.files import write_text


def write_report(study: Study, inputs: Inputs, output: Path, title: str) -> Findings:
    """Write best.yaml and report.{html,md,csv,json} into `output`, and return the completed findings."""
    bench = inputs.reporting
    before, after = Side.of(study.baseline, bench), Side.of(study.tuned, bench)
    findings = diagnose(study, bench, before, after)
    page = _template().render(
        title=title,
        findings=findings,
        charts=draw_charts(findings, before.against_true_iou()),
        pictures=choose_pictures(bench.dataset, before, after),
    )
    # All are made before any is written, so that a failure leaves no mix of two runs.
    files = {
        "best.yaml": _best_yaml(findings, inputs.source),
        "report.json": json.dumps(asdict(findings), indent=1) + "\n",
        "report.csv": to_csv(findings),
        "report.md": to_markdown(findings),
        "report.html": page,
    }
    for name, text in files.items():
        write_text(output / name, text)
    return findings


def _best_yaml(findings: Findings, source: Source | None) -> str:
    if source is not None:
        return source.config_yaml(findings.tuned.pipeline, findings.score_threshold)
    keys = {"PIPELINE": findings.tuned.pipeline, "SCORE_THRESHOLD": findings.score_threshold}
    return yaml.safe_dump({"MODEL": {"SOFTER_IOU": keys}}, width=10_000)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("softer_iou.ablation"),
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
    return environment.get_template("report.html.j2")
