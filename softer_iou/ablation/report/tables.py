"""The table, for the terminal, Markdown and CSV."""

import csv
import io
import re
import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from softer_iou.ablation.report.findings import Findings, Row
from softer_iou.errors import printable
from softer_iou.evaluation.coco import METRICS
from softer_iou.evaluation.metrics import format_ap

_COLOURS = {"better": "green", "worse": "red", "unclear": ""}
_WIDTH = 118  # the table's least; a narrower terminal wraps it, where Rich would cut figures off


def format_ms(value: float) -> str:
    """Milliseconds, to the precision that a timing has."""
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"


def _headings(findings: Findings) -> list[str]:
    return [*METRICS, f"Δ{findings.metric}", "95% interval", "boxes", "+ms"]


def _figures(row: Row, findings: Findings) -> list[str]:
    change = [f"{row.change:+.2f}", "{:+.2f} to {:+.2f}".format(*row.interval)]
    return [
        *(format_ap(row.metrics[name]) for name in METRICS),
        *(["", ""] if row is findings.baseline else change),
        f"{row.boxes_per_image:.1f}",
        format_ms(row.ms_per_image),
    ]


def _remarks(findings: Findings) -> Iterator[str]:
    lacking: dict[str, list[str]] = {}
    for method in findings.unavailable:
        lacking.setdefault(method.lacks, []).append(method.name)
    for lacks, names in lacking.items():
        yield f"Not run, for lack of {lacks}: {'; '.join(names)}."
    yield (
        f"Score threshold {findings.threshold_rule} in tuning: {findings.score_threshold:.3f}. Here it gives "
        + "precision {precision:.1f}, recall {recall:.1f} and F1 {f1:.1f}.".format(**findings.at_threshold)
    )
    if findings.coverage:
        yield "The 90% interval of σ holds {calibrated:.1f}% of true edges ({raw:.1f}% uncalibrated).".format(
            **findings.coverage
        )
    yield from findings.notes


def _recommendation(findings: Findings) -> str:
    cost = f" It adds {format_ms(findings.added_ms)} ms an image." if findings.added_ms >= 0.005 else ""
    return f"{findings.advice} {findings.verdict}{cost}"


def print_table(findings: Findings) -> None:
    """Print the table and last, where a terminal shows it, the recommendation."""
    table = Table(box=None, pad_edge=False)
    table.add_column("method", overflow="fold")
    for heading in _headings(findings):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in findings.rows:
        figures = _figures(row, findings)
        change = [Text(figure, _COLOURS[row.direction]) for figure in figures[-4:-2]]
        style = "bold" if row is findings.tuned else ""
        table.add_row(Text(row.name), *figures[:-4], *change, *figures[-2:], style=style)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, _WIDTH)
    console.print(findings.setting, soft_wrap=True)
    console.print("", table, "")
    for line in _remarks(findings):
        console.print(line, soft_wrap=True)
    console.print(f"\n{_recommendation(findings)}", style="bold", soft_wrap=True)
    for line in (f"Pipeline: {findings.recommended.pipeline}", f"Next: {findings.usage['command']}"):
        console.print(printable(line), soft_wrap=True)


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return fence + text.replace("|", r"\|") + fence


def to_markdown(findings: Findings) -> str:
    """The recommendation, the table with each row's pipeline, and the remarks."""
    headings = _headings(findings)
    table = [["Method", *headings, "Pipeline"], ["---", *["--:"] * len(headings), "---"]]
    table += [[_escape(row.name), *_figures(row, findings), _code(row.pipeline)] for row in findings.rows]
    paragraphs = [
        f"**{_escape(_recommendation(findings))}** {_escape(findings.setting)}",
        *(textwrap.indent(lines, "    ") for lines in findings.usage.values()),
        "\n".join(f"| {' | '.join(cells)} |" for cells in table),
        *map(_escape, _remarks(findings)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def to_csv(findings: Findings) -> str:
    """The table, unrounded. Text cells start with a method's or a stage's name, so none is a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    change = [f"{findings.metric}_{part}" for part in ("change", "change_low", "change_high")]
    writer.writerow(["name", "pipeline", *METRICS, *change, "boxes_per_image", "ms_per_image"])
    for row in findings.rows:
        costs = [row.boxes_per_image, row.ms_per_image]
        writer.writerow([row.name, row.pipeline, *row.metrics.values(), row.change, *row.interval, *costs])
    return text.getvalue()
