"""What is wrong with a dataset, collected so that all of it is reported at once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from softer_iou.errors import printable


@dataclass(frozen=True)
class Problem:
    """A fault in one file. `cause` is shared by all faults of its kind and says the fix or the outcome."""

    file: str
    cause: str
    detail: str  # the line, object or value
    fatal: bool


class Problems:
    """Problems in the order found, each once."""

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}

    def error(self, file: Path, cause: str, detail: str = "") -> None:
        """Note a fault that stops a run."""
        self._found[Problem(str(file), cause, detail, fatal=True)] = None

    def warn(self, file: Path, cause: str, detail: str = "") -> None:
        """Note a fault that a run can live with."""
        self._found[Problem(str(file), cause, detail, fatal=False)] = None

    def extend(self, problems: Iterable[Problem]) -> None:
        self._found.update(dict.fromkeys(problems))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self._found if problem.fatal]

    @property
    def warnings(self) -> list[Problem]:
        return [problem for problem in self._found if not problem.fatal]


def describe(problems: Iterable[Problem], per_cause: int | None = None) -> str:
    """Text that gives each cause once, with its count and its files (at most `per_cause` of them)."""
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.fatal, problem.cause].append(problem)
    lines = []
    for (fatal, cause), group in groups.items():
        lines.append(f"{'error' if fatal else 'warning'} ({len(group)}): {cause}")
        shown = group[:per_cause]
        lines += [f"  {each.file}: {each.detail}" if each.detail else f"  {each.file}" for each in shown]
        if len(shown) < len(group):
            lines.append(f"  and {len(group) - len(shown)} more, which `softer-iou check-data` lists")
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)
