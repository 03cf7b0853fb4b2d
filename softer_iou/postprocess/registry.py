"""The stages that a pipeline can name, and how to add one."""

import inspect
import keyword
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from softer_iou.errors import UserError
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.fields import OPTIONAL_FIELDS

StageFunction = Callable[..., Detections]
NEEDS = (*OPTIONAL_FIELDS, "context")


@dataclass(frozen=True)
class Stage:
    """A registered function; `settings` is its signature without the detections and the context."""

    name: str
    function: StageFunction
    settings: inspect.Signature
    needs: frozenset[str]
    provides: frozenset[str]
    suppresses: bool
    stops_early: bool
    per_row: bool
    multiplies_scores: bool | Callable[..., bool]
    check: Callable[..., None] | None
    more_needs: Callable[..., Iterable[str]] | None


STAGES: dict[str, Stage] = {}


def register_stage(
    name: str | StageFunction | None = None,
    *,
    needs: Iterable[str] | Callable[..., Iterable[str]] = (),
    provides: Iterable[str] = (),
    suppresses: bool = False,
    stops_early: bool = False,
    per_row: bool = False,
    multiplies_scores: bool | Callable[..., bool] = False,
    check: Callable[..., None] | None = None,
) -> Any:
    """Decorator that makes `function(detections, setting=default, ...) -> Detections` a stage.

    Use it bare or with arguments. The function gets CPU tensors that may hold many images, and must not
    change them.

    Args:
        name: its name in a pipeline; by default the function's.
        needs: the optional fields that it reads. With "context" it is also passed `context=`. Where the
            fields depend on the settings, give a function of the settings.
        provides: the optional fields that it adds.
        suppresses: it removes duplicates, so its input becomes the voters if no suppressor came before.
            They vote across classes if its setting `agnostic` is true.
        stops_early: its setting `max_output=k` gives exactly what a `top(k)` after it would.
        per_row: it keeps rows and scores, and what it does to a row does not depend on the other rows.
        multiplies_scores: it multiplies scores or weights by them, so they must be probabilities, not logits.
            Where that depends on the settings, give a function of the settings.
        check: called with the settings when a pipeline is parsed; raises ValueError to refuse them.
    """

    def register(function: StageFunction) -> StageFunction:
        key = name if isinstance(name, str) else function.__name__
        if not key.isidentifier() or keyword.iskeyword(key):
            raise UserError(f"{key!r} cannot name a stage: use letters, digits and underscores")
        # Running a definition again, as in a notebook, replaces it; anything else is a clash.
        if key in STAGES and _origin(STAGES[key].function) != _origin(function):
            raise UserError(
                f"there already is a stage {key!r}, from {STAGES[key].function.__module__}: rename yours"
            )
        parameters = list(inspect.signature(function).parameters.values())[1:]
        settings = inspect.Signature([parameter for parameter in parameters if parameter.name != "context"])
        fixed, more = ((), needs) if callable(needs) else (needs, None)
        wanted = _field_names(key, fixed) | ({"context"} & {parameter.name for parameter in parameters})
        added = _field_names(key, provides)
        STAGES[key] = Stage(
            key,
            function,
            settings,
            wanted,
            added,
            suppresses,
            stops_early,
            per_row,
            multiplies_scores,
            check,
            more,
        )
        return function

    return register(name) if callable(name) else register


def load_plugin(file: str | Path) -> None:
    """Run a user's Python file, once, so that the stages it registers can be named in pipelines."""
    path = Path(file).resolve()
    name = f"softer_iou_plugin:{path}"
    if name in sys.modules:
        return
    spec = spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(
            f"the plug-in {file} is not a Python file: give the path of a .py file that registers stages"
        )
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (SyntaxError, ImportError) as error:
        del sys.modules[name]
        raise UserError(f"the plug-in {file} cannot be imported: {error}") from error


def _origin(function: StageFunction) -> tuple[str, str]:
    return function.__module__, function.__qualname__


def _field_names(stage: str, names: Iterable[str]) -> frozenset[str]:
    names = frozenset([names] if isinstance(names, str) else names)
    if unknown := names.difference(NEEDS):
        raise UserError(f"the stage {stage!r} declares {min(unknown)!r}; choose from {', '.join(NEEDS)}")
    return names
