"""Sixteen floats at a time: a vector type for Numba that becomes the processor's SIMD instructions.

`load` gives a vector. Arithmetic works lane by lane, with a scalar on either side taking the vector's
precision. A comparison gives an integer whose bit i is lane i's answer. Each lane is rounded as the same
scalar operation would be, so results do not depend on the width of the processor's registers.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from softer_iou.ops.kernels.jit import inline

WIDTH = 16
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)


class Lanes(types.Type):
    """The Numba type of WIDTH floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    vector = context.get_value_type(Lanes(signature.args[0].dtype))
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [args[1]])


@intrinsic
def load(typing: Any, array: Any, block: Any) -> Any:
    """The `block`-th run of WIDTH values in a contiguous array."""
    return Lanes(array.dtype)(array, types.intp), lambda c, b, s, args: b.load(
        _address(c, b, s, args), align=4
    )


@intrinsic
def store(typing: Any, array: Any, block: Any, lanes: Any) -> Any:
    """Overwrite the `block`-th run of WIDTH values in a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, Lanes(array.dtype)), emit


def _vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """`values` as vectors of one type; scalars are repeated."""
    lanes = next(kind for kind in kinds if isinstance(kind, Lanes))
    empty = context.get_value_type(lanes)(None)

    def repeat(kind: Any, value: Any) -> Any:
        first = builder.insert_element(
            empty, context.cast(builder, value, kind, lanes.dtype), ir.IntType(32)(0)
        )
        return builder.shuffle_vector(first, empty, _INTEGERS(None))

    return [
        value if kind == lanes else repeat(kind, value) for kind, value in zip(kinds, values, strict=True)
    ]


def _binary(emit: Callable[..., Any], returns: Any = None) -> Any:
    @intrinsic
    def operation(typing: Any, x: Any, y: Any) -> Any:
        result = returns or (x if isinstance(x, Lanes) else y)
        return result(x, y), lambda c, b, s, args: emit(b, *_vectors(c, b, s.args, args))

    return operation


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        return builder.zext(
            builder.bitcast(builder.fcmp_ordered(symbol, x, y), ir.IntType(WIDTH)), ir.IntType(64)
        )

    return _binary(emit, types.int64)


def _spell(symbol: Any, operation: Any) -> None:
    @overload(symbol, jit_options={"forceinline": True})
    def choose(x: Any, y: Any) -> Any:
        def apply(x: Any, y: Any) -> Any:
            return operation(x, y)

        return apply if isinstance(x, Lanes) or isinstance(y, Lanes) else None


_spell(operator.add, _binary(ir.IRBuilder.fadd))
_spell(operator.sub, _binary(ir.IRBuilder.fsub))
_spell(operator.mul, _binary(ir.IRBuilder.fmul))
_spell(operator.truediv, _binary(ir.IRBuilder.fdiv))
_spell(operator.gt, _comparison(">"))
_spell(operator.ge, _comparison(">="))


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _smaller(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _across(combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        for step in (8, 4, 2, 1):
            x = combine(builder, x, builder.shuffle_vector(x, x, _INTEGERS([i ^ step for i in range(WIDTH)])))
        return builder.extract_element(x, ir.IntType(32)(0))

    @intrinsic
    def reduction(typing: Any, x: Any) -> Any:
        return x.dtype(x), emit

    return reduction


# Lane by lane; where either is NaN they give the second.
maximum, minimum = _binary(_larger), _binary(_smaller)
# Over the lanes of one vector.
highest, lowest, total = _across(_larger), _across(_smaller), _across(ir.IRBuilder.fadd)


@intrinsic
def where(typing: Any, bits: Any, x: Any, y: Any) -> Any:
    """`x` in the lanes whose bit is set, else `y`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.trunc(args[0], ir.IntType(WIDTH)), ir.VectorType(ir.IntType(1), WIDTH))
        return builder.select(mask, *_vectors(context, builder, signature.args[1:], args[1:]))

    return (x if isinstance(x, Lanes) else y)(types.int64, x, y), emit


@intrinsic
def as_float32(typing: Any, x: Any) -> Any:
    """`x` rounded to float32, if it is not that already."""
    narrow = Lanes(types.float32)
    return narrow(x), lambda c, b, s, args: b.fptrunc(args[0], c.get_value_type(narrow))


@intrinsic
def first_lane(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""
    return types.int64(types.int64), lambda c, b, s, args: b.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def _low_bits_as_exponent(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(
            builder.shl(builder.bitcast(args[0], _INTEGERS), _INTEGERS([23] * WIDTH)), args[0].type
        )

    return Lanes(types.float32)(Lanes(types.float32)), emit


_ROUND = (
    1.5 * 2**23 + 127
)  # adding it rounds a float32 to a whole number, and leaves that plus 127 in its low bits


@inline
def exp(x: Any) -> Any:
    """e to the `x` for float32 `x` ≤ 0, to about 2e-7 of the result; exactly 1 at 0, and 0 below -88."""
    x = maximum(x, -88.0)
    shifted = x * 1.4426950408889634 + _ROUND
    twos = shifted - _ROUND
    r = x - twos * 0.693359375 + twos * 2.12194440e-4  # ln 2 in two parts, the first exact
    r2 = r * r
    series = (1 / 2 + r * (1 / 6)) + r2 * ((1 / 24 + r * (1 / 120)) + r2 * (1 / 720))
    return (1.0 + (r + r2 * series)) * _low_bits_as_exponent(shifted)
