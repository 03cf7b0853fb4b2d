"""Reading a pipeline string. It is parsed with `ast` and never evaluated."""

import ast
import io
import tokenize
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import Parameter
from types import UnionType
from typing import Any, get_args

from softer_iou.errors import UserError
from softer_iou.postprocess.registry import STAGES, Stage

MAX_LENGTH = 2000
NO_STEPS = "as_given"  # how a pipeline without steps is written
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

    @property
    def multiplies_scores(self) -> bool:
        """Whether the stage, with these settings, needs scores that are probabilities."""
        declared = self.stage.multiplies_scores
        return declared(**self.settings) if callable(declared) else declared

    def with_settings(self, **changes: Any) -> "Step":
        """The same stage with these settings changed or added. Raises UserError for a bad one."""
        try:
            return _checked_step(self.stage, [], self.settings | changes)
        except (TypeError, ValueError) as error:
            raise _bad_settings(self.stage, error) from error

    def __hash__(self) -> int:
        return hash(self.stage.name)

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
    source = "(" + "\n".join(spec.splitlines()) + "\n)"  # the brackets let it run over lines
    try:
        node = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"cannot read the pipeline {spec!r}; {_EXAMPLE}") from error
    if "#" in spec:
        _check_comments(source)
    nodes = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        nodes.append(node.right)
        node = node.left
    parts = [part for part in [node, *reversed(nodes)] if getattr(part, "id", None) != NO_STEPS]
    return [_step(part, spec) for part in parts]


def _check_comments(source: str) -> None:
    """Refuse a comment that may have swallowed stages, as happens when YAML folds lines into one."""
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if (
            token.type == tokenize.COMMENT
            and "|" in token.string
            and token.line[: token.start[1]].strip("( \t")
        ):
            raise UserError(
                f"the comment {token.string!r} would hide the stages after it from the pipeline:"
                " remove it, or put it on a line of its own"
            )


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
        return _checked_step(stage, [_literal(argument) for argument in call.args], keywords)
    except (TypeError, ValueError) as error:
        raise _bad_settings(stage, error) from error


def _checked_step(stage: Stage, positional: list[Any], keywords: dict[str, Any]) -> Step:
    bound = stage.settings.bind(*positional, **keywords)
    settings = dict(zip(stage.settings.parameters, bound.args, strict=False)) | bound.kwargs
    for key in settings.keys() & stage.settings.parameters.keys():
        _check_type(stage.settings.parameters[key], settings[key])
    if stage.check is not None:
        stage.check(**settings)
    return Step(stage, settings)


def _bad_settings(stage: Stage, error: Exception) -> UserError:
    usage = ", ".join(str(p.replace(annotation=p.empty)) for p in stage.settings.parameters.values())
    return UserError(f"stage {stage.name!r}: {error}. Its settings are {stage.name}({usage})")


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
