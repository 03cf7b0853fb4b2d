"""Timing and tables for the benchmarks."""

import time
from collections.abc import Callable, Iterable, Sequence


def best_time(function: Callable[[], object], budget: float = 0.2, min_runs: int = 3) -> float:
    """Seconds that the fastest call took, among `min_runs` calls or as many as fit in `budget` seconds.

    The fastest call is the one least disturbed by compiling, cold caches and other processes. Work on a GPU
    must synchronise inside `function`.
    """
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def best_times(functions: Sequence[Callable[[], object]], budget: float) -> list[float]:
    """`best_time` of each, called in turns so that all meet the same disturbances, after a first round."""
    for function in functions:
        function()
    rounds, deadline = [], time.perf_counter() + budget
    while len(rounds) < 4 or time.perf_counter() < deadline:
        rounds.append([best_time(function, 0, 1) for function in functions])
    return [min(times) for times in zip(*rounds, strict=True)]


def milliseconds(seconds: float | None) -> str:
    """Milliseconds to about three figures; a dash for what was not measured."""
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table; a `|` in a cell stays text."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )
