"""The report's charts, as SVG. They hold none of the user's text: rows go by their number in the table."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from softer_iou.ablation.report.findings import Findings
from softer_iou.evaluation.coco import IOU_THRESHOLDS

TUNED, GREY, INK = "#0b7a75", "#8a94a0", "#1f2933"
_OTHERS = ("#3d6fd1", "#d9822b", "#9a5bc2", "#c9485b")
_COMPARED = (
    "Rescoring + refinement",
    "IoU-guided NMS",
    "Variance voting",
    "Soft-NMS, Gaussian",
    "Score voting",
)
_ERRORS = {
    "Loc": "loose box",
    "Cls": "wrong class",
    "Both": "loose and wrong",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c3cad2",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f3",
    "legend.frameon": False,
    "svg.hashsalt": "report",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), "#c3cad2"),
}


def draw_charts(findings: Findings, against_true_iou: dict[str, np.ndarray]) -> dict[str, bytes]:
    """Each chart that there is data for, by name."""
    charts: dict[str, bytes] = {}

    @contextmanager
    def chart(name: str, panels: int = 1, size: tuple[float, float] = (5.6, 3.3)) -> Iterator[Any]:
        with matplotlib.rc_context(_STYLE):
            figure, file = Figure(figsize=size, layout="constrained"), io.BytesIO()
            yield figure.subplots(1, panels, sharey=True, squeeze=False)[0]
            figure.savefig(file, format="svg", metadata={"Date": None})
        charts[name] = file.getvalue()

    with chart("gain") as [axes]:
        _gain_by_iou(axes, findings)
    with chart("latency") as [axes]:
        _latency(axes, findings)
    with chart("sweeps", len(findings.sweeps), (11.6, 2.5)) as panels:
        for axes, (title, points) in zip(panels, findings.sweeps.items(), strict=True):
            values, scores = zip(*points, strict=True)
            method, parameter = title.split(": ")
            axes.plot(values, scores, "o-", color=TUNED, markersize=4)
            axes.set(title=method, xlabel=parameter)
        panels[0].set_ylabel(findings.metric)
    with chart("correlation", len(against_true_iou)) as panels:
        for axes, (name, pairs) in zip(panels, against_true_iou.items(), strict=True):
            _correlation(axes, name, pairs, findings.correlations[name])
    with chart("errors") as [axes]:
        _error_types(axes, findings.error_types)
    if findings.coverage:
        with chart("coverage") as [axes]:
            _coverage(axes, findings.coverage["curves"])
    return charts


def _gain_by_iou(axes: Any, findings: Findings) -> None:
    by_name = {row.name: row for row in findings.rows}
    others = [by_name[name] for name in _COMPARED if name in by_name]
    axes.axhline(0, color=GREY, linewidth=1)
    for row, colour in zip([findings.tuned, *others], (TUNED, *_OTHERS), strict=False):
        gains = np.array(row.ap_by_iou, float) - np.array(findings.baseline.ap_by_iou, float)
        width = 2.6 if row is findings.tuned else 1.4
        axes.plot(IOU_THRESHOLDS, gains, color=colour, linewidth=width, label=row.name)
    axes.set(xlabel="IoU threshold", ylabel=f"AP gained over {findings.baseline_words}")
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize=8, columnspacing=1, handlelength=1.4
    )


def _latency(axes: Any, findings: Findings) -> None:
    for number, row in enumerate(findings.rows, 1):
        colour = TUNED if row is findings.tuned else INK if row is findings.baseline else GREY
        point, layer = (row.ms_per_image, row.metrics[findings.metric]), number + 100 * (colour != GREY)
        axes.scatter(*point, s=170, color=colour, edgecolor="white", zorder=layer)
        axes.annotate(number, point, color="white", size=7, ha="center", va="center_baseline", zorder=layer)
    costs = [row.ms_per_image for row in findings.rows]
    if max(costs) > 10 * min(costs):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="added milliseconds per image", ylabel=findings.metric)
    axes.margins(0.08)


def _correlation(axes: Any, name: str, pairs: np.ndarray, pearson: float | None) -> None:
    shown = pairs[:, :: pairs.shape[1] // 1500 + 1]
    axes.scatter(*shown, s=9, color=TUNED, alpha=0.3 if shown.shape[1] > 200 else 0.7, linewidths=0)
    axes.set(
        xlim=(0.5, 1), xlabel="true IoU", title=name + ("" if pearson is None else f", r = {pearson:.2f}")
    )


def _error_types(axes: Any, error_types: dict[str, dict[str, float]]) -> None:
    places = np.arange(len(_ERRORS))
    for side, label, colour, shift in [
        ("baseline", "Baseline", GREY, -0.19),
        ("tuned", "Tuned", TUNED, 0.19),
    ]:
        gains = [error_types[side][kind] for kind in _ERRORS]
        axes.bar_label(
            axes.barh(places + shift, gains, 0.36, color=colour, label=label), fmt="%.1f", padding=3
        )
    axes.set_yticks(places, _ERRORS.values())
    axes.set(xlabel="AP50 that mending it would gain")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend()


def _coverage(axes: Any, curves: dict[str, list[float]]) -> None:
    axes.plot((0, 100), (0, 100), "--", color=INK, linewidth=0.8, label="ideal")
    for name, colour in [("raw", GREY), ("calibrated", TUNED)]:
        axes.plot(curves["nominal"], curves[name], "o-", color=colour, markersize=4, label=name)
    axes.set(xlabel="nominal level of the interval, %", ylabel="true edges inside it, %")
    axes.legend()
