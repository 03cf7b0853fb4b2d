"""The allowed values of the operators' settings, by name."""

import warnings
from collections.abc import Callable
from math import inf
from numbers import Integral, Real
from typing import Any

METHODS = ("linear", "gaussian", "gompertz")
OVERLAPS = ("iou", "diou")
# The settings of Soft-NMS's curves: the method that reads each, and its default.
_CURVE_SETTINGS = (
    ("sigma", "gaussian", 0.5),
    ("iou_threshold", "linear", 0.3),
    ("b", "gompertz", 5),
    ("c", "gompertz", 4),
)

_Rule = tuple[Callable[[Any], bool], str]
_FRACTION: _Rule = (lambda value: 0 <= value <= 1, "from 0 to 1")
_POSITIVE: _Rule = (lambda value: 1e-30 < value < 1e30, "above 0 and finite")
_NOT_NEGATIVE: _Rule = (lambda value: 0 <= value < inf, "0 or more, and finite")
_COUNT: _Rule = (lambda value: isinstance(value, Integral) and int(value) >= 0, "a whole number, 0 or more")


def _are_weights(values: Any) -> bool:
    are_numbers = isinstance(values, list | tuple) and all(isinstance(value, Real) for value in values)
    return are_numbers and all(0 <= value < inf for value in values) and any(values)


_RULES: dict[str, _Rule] = {
    "method": (METHODS.__contains__, f"one of {', '.join(METHODS)}"),
    "overlap": (OVERLAPS.__contains__, f"one of {', '.join(OVERLAPS)}"),
    "source_weights": (_are_weights, "a list of finite numbers, 0 or more, and not all 0"),
    "b": (lambda value: 0.01 <= value <= 1e30, "0.01 or more, and finite"),
    **dict.fromkeys(["iou_threshold", "vote_threshold", "weight", "score_weight", "strength"], _FRACTION),
    **dict.fromkeys(["sigma", "sigma_t", "c", "scale"], _POSITIVE),
    **dict.fromkeys(["min_score", "iou_power", "score_power", "power", "step_size"], _NOT_NEGATIVE),
    **dict.fromkeys(["max_output", "k", "top", "steps", "index"], _COUNT),
}


def check_settings(**settings: Any) -> None:
    """Raise ValueError for the first setting outside its range. None, and names without a rule, pass."""
    for name, value in settings.items():
        if value is not None and name in _RULES and not _RULES[name][0](value):
            raise ValueError(f"{name} must be {_RULES[name][1]}, not {value!r}")


def warn_of_unused(method: str, *values: float) -> None:
    """Warn if sigma, iou_threshold, b or c, given in that order, was changed though `method` ignores it."""
    for (name, reader, default), value in zip(_CURVE_SETTINGS, values, strict=True):
        if value != default and method != reader:
            message = (
                f"{name}={value} has no effect with method={method!r}: remove it, or give method={reader!r}"
            )
            warnings.warn(message, stacklevel=3)
