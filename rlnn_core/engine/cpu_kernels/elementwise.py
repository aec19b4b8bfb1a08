"""Functions of one number, written so that a loop over them vectorises."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from rlnn_core.engine.cpu_kernels.compiling import helper, intrinsic

_f = np.float32
_LOG2_E, _LN2_HIGH, _LN2_LOW = _f(1 / math.log(2)), _f(0.693359375), _f(math.log(2) - 0.693359375)
_TAYLOR = tuple(_f(1 / math.factorial(n)) for n in range(7, 1, -1))


@intrinsic
def _power_of_two(context: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        biased = builder.add(builder.fptosi(arguments[0], word), word(127))
        return builder.bitcast(builder.shl(biased, word(23)), ir.FloatType())

    return numba.float32(numba.float32), generate


@helper
def exp(x: Any) -> Any:
    """For a float32 within ±80."""
    halvings = np.floor(x * _LOG2_E + _f(0.5))
    rest = x - halvings * _LN2_HIGH - halvings * _LN2_LOW
    series = _TAYLOR[0] * rest + _TAYLOR[1]
    series = ((series * rest + _TAYLOR[2]) * rest + _TAYLOR[3]) * rest + _TAYLOR[4]
    return _power_of_two(halvings) * (_f(1) + (rest + rest * rest * (series * rest + _TAYLOR[5])))


@helper
def clip(x: Any, low: Any, high: Any) -> Any:
    """A NaN becomes `low`."""
    x = x if x > low else low
    return x if x < high else high


@helper
def is_stray(x: Any) -> Any:
    return x - x != 0


@helper
def is_no_flag(flag: Any) -> Any:
    return (flag != 0) & (flag != 1)


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate
