"""Reading a pipeline string. It is parsed with `ast` and never evaluated."""

import ast
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import Parameter
from types import UnionType
from typing import Any, get_args

from softer_iou.errors import UserError
from softer_iou.postprocess.registry import STAGES, Stage

MAX_LENGTH = 2000
_EXAMPLE = "write it like 'soft_nms(sigma=0.5) | variance_vote | top(100)'"
_WORDS = {"true": True, "false": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "a word", type(None): "None"}


@dataclass(frozen=True)
class Step:
    """A stage with the settings that the pipeline string gives it."""

    stage: Stage
    settings: dict[str, Any]

    def setting(self, name: str) -> Any:
        """The value given, else the default, else None."""
        parameter = self.stage.settings.parameters.get(name)
        return self.settings.get(name, None if parameter is None else parameter.default)

    @property
    def needs(self) -> frozenset[str]:
        """The optional fields that the stage reads with these settings."""
        more = self.stage.more_needs
        return self.stage.needs.union(more(**self.settings) if more else ())

    def __str__(self) -> str:
        bare = self.stage.name == "top"
        given = ", ".join(
            repr(value) if bare else f"{name}={value!r}" for name, value in self.settings.items()
        )
        return f"{self.stage.name}({given})" if given else self.stage.name


def parse(spec: str) -> list[Step]:
    """The steps of `spec`, with their settings checked. Raises UserError."""
    if not isinstance(spec, str) or len(spec) > MAX_LENGTH:
        raise UserError(f"a pipeline is one string of at most {MAX_LENGTH} characters; {_EXAMPLE}")
    try:
        node = ast.parse(" ".join(spec.strip().splitlines()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"cannot read the pipeline {spec!r}; {_EXAMPLE}") from error
    nodes = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        nodes.append(node.right)
        node = node.left
    return [_step(part, spec) for part in [node, *reversed(nodes)]]


def _step(node: ast.expr, spec: str) -> Step:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    if not isinstance(call.func, ast.Name):
        raise UserError(f"cannot read the pipeline {spec!r}; {_EXAMPLE}")
    name = call.func.id
    if name not in STAGES:
        guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, STAGES, 1))
        raise UserError(
            f"there is no stage {name!r}.{guess} The stages are {', '.join(sorted(STAGES))};"
            " load your own with --plugin FILE"
        )
    stage = STAGES[name]
    try:
        keywords = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
        if len(keywords) < len(call.keywords):
            raise ValueError("a setting is given twice")
        bound = stage.settings.bind(*map(_literal, call.args), **keywords)
        settings = dict(zip(stage.settings.parameters, bound.args, strict=False)) | bound.kwargs
        for key in settings.keys() & stage.settings.parameters.keys():
            _check_type(stage.settings.parameters[key], settings[key])
        if stage.check is not None:
            stage.check(**settings)
    except (TypeError, ValueError) as error:
        usage = ", ".join(str(p.replace(annotation=p.empty)) for p in stage.settings.parameters.values())
        raise UserError(f"stage {name!r}: {error}. Its settings are {name}({usage})") from error
    return Step(stage, settings)


def _literal(node: ast.expr) -> Any:
    """A constant. A bare word is a string, so that a shell needs no inner quotes: method=linear."""
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id, node.id)
    try:
        return ast.literal_eval(node)
    except (ValueError, RecursionError) as error:
        raise ValueError("a setting must be a plain number, word or string, not an expression") from error


def _check_type(parameter: Parameter, value: Any) -> None:
    """Hold `value` to the parameter's annotation, where that is made of plain types."""
    annotation = parameter.annotation
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if not all(isinstance(kind, type) and kind in _KINDS for kind in kinds):
        return
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        raise ValueError(
            f"{parameter.name} must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {value!r}"
        )
