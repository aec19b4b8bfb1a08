"""Functions of one number, written so that a loop over them vectorises."""

import math

import numba
import numpy as np
from llvmlite import ir
from numba import types

from rlnn_core.engine.cpu_kernels.compiling import (
    Context,
    Real,
    Typed,
    Values,
    fusing,
    helper,
    intrinsic,
)

_f = np.float32
_LOG2_E, _LN2_HIGH, _LN2_LOW = _f(1 / math.log(2)), _f(0.693359375), _f(math.log(2) - 0.693359375)
_TAYLOR = tuple(_f(1 / math.factorial(n)) for n in range(7, 1, -1))


@intrinsic
def _power_of_two(context: object, exponent: types.Type) -> Typed:
    def generate(
        context: Context, builder: ir.IRBuilder, signature: object, arguments: Values
    ) -> ir.Value:
        word = ir.IntType(32)
        biased = builder.add(builder.fptosi(arguments[0], word), word(127))
        return builder.bitcast(builder.shl(biased, word(23)), ir.FloatType())

    return numba.float32(numba.float32), generate


@fusing
def _exp_parts(x: np.float32) -> tuple[np.float32, np.float32]:
    """A power of two, and the small number such that exp(x) is that power · (1 + the number)."""
    halvings = np.floor(x * _LOG2_E + _f(0.5))
    rest = x - halvings * _LN2_HIGH - halvings * _LN2_LOW
    series = _TAYLOR[0] * rest + _TAYLOR[1]
    series = ((series * rest + _TAYLOR[2]) * rest + _TAYLOR[3]) * rest + _TAYLOR[4]
    return _power_of_two(halvings), rest + rest * rest * (series * rest + _TAYLOR[5])


@helper
def exp(x: np.float32) -> np.float32:
    """For a float32 within ±80."""
    scale, excess = _exp_parts(x)
    found: np.float32 = scale * (_f(1) + excess)
    return found


@fusing
def expm1(x: np.float32) -> np.float32:
    scale, excess = _exp_parts(x)
    found: np.float32 = scale * excess + (scale - _f(1))
    return found


@helper
def clip(x: Real, low: Real, high: Real) -> Real:
    """A NaN becomes `low`."""
    x = x if x > low else low
    return x if x < high else high


@helper
def is_stray(x: Real | float) -> bool:
    return x - x != 0


@helper
def is_no_flag(flag: float) -> bool:
    return (flag != 0) & (flag != 1)


@intrinsic
def pointer(context: object, address: types.Type) -> Typed:
    def generate(
        context: Context, builder: ir.IRBuilder, signature: object, arguments: Values
    ) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate
