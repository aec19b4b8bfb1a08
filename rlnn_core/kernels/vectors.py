"""What numba cannot vectorise by itself, in portable LLVM."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from rlnn_core.arrays import HostArray
from rlnn_core.kernels.compiling import helper, index, intrinsic

_LANES = 8
_f = np.float32
_LOG2_E, _LN2_HIGH, _LN2_LOW = _f(1 / math.log(2)), _f(0.693359375), _f(math.log(2) - 0.693359375)
_TAYLOR = tuple(_f(1 / math.factorial(n)) for n in range(7, 1, -1))


@intrinsic
def _scan_block(context: Any, x: Any, at: Any, decays: Any, slot: Any, later: Any) -> Any:
    """Scans eight entries in place, in three doubling steps. Only the last sum waits on `later`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real, carried = arguments[4].type, arguments[4]
        vector, places = ir.VectorType(real, _LANES), ir.VectorType(ir.IntType(32), _LANES)

        def address(which: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            entry = builder.gep(array.data, [arguments[which + 1]])
            return builder.bitcast(entry, vector.as_pointer())

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            name = f"llvm.fmuladd.{f'v{_LANES}' * (a.type == vector)}{real.intrinsic_name}"
            kind = ir.FunctionType(a.type, [a.type] * 3)
            return builder.call(
                cgutils.get_or_insert_function(builder.module, kind, name), [a, b, c]
            )

        def taken(source: Any, span: int, otherwise: float) -> Any:
            """Each even run of `span` lanes takes the first lane of the next run."""
            lanes = [_LANES + i if i // span % 2 else (i // span + 1) * span for i in range(_LANES)]
            return builder.shuffle_vector(source, vector([otherwise] * _LANES), places(lanes))

        sums, reach = (builder.load(address(i), align=1, typ=vector) for i in (0, 2))
        for span in (1, 2, 4):
            sums = multiply_add(reach, taken(sums, span, 0.0), sums)
            reach = builder.fmul(reach, taken(reach, span, 1.0))
        first = ir.IntType(32)(0)
        one = builder.insert_element(vector(None), carried, first)
        everywhere = builder.shuffle_vector(one, one, places([0] * _LANES))
        builder.store(multiply_add(reach, everywhere, sums), address(0), align=1)
        heads = (builder.extract_element(x, first) for x in (reach, sums))
        return multiply_add(next(heads), carried, next(heads))

    return later(x, numba.uint64, decays, numba.uint64, later), generate


@helper
def scan_tile(x: HostArray, first: int, decays: HostArray, count: int, later: Any) -> Any:
    """x_t += decay_t · x_{t+1} over x[first : first + count], whose decays start at 0.

    Returns x[first]. A NaN does cross a zero decay here, so a caller must look for one.
    """
    whole = count - count % _LANES
    for offset in range(count - 1, whole - 1, -1):
        later = x[index(first + offset)] = x[index(first + offset)] + decays[index(offset)] * later
    for offset in range(whole - _LANES, -1, -_LANES):
        later = _scan_block(x, index(first + offset), decays, index(offset), later)
    return later


@intrinsic
def _power_of_two(context: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        biased = builder.add(builder.fptosi(arguments[0], word), word(127))
        return builder.bitcast(builder.shl(biased, word(23)), ir.FloatType())

    return numba.float32(numba.float32), generate


@helper
def exp_parts(x: Any) -> tuple[Any, Any]:
    """For a float32 within ±80: s and m, where eˣ = s + s · m, and eˣ − 1 = (s − 1) + s · m."""
    halvings = np.floor(x * _LOG2_E + _f(0.5))
    rest = x - halvings * _LN2_HIGH - halvings * _LN2_LOW
    series = _TAYLOR[0] * rest + _TAYLOR[1]
    series = ((series * rest + _TAYLOR[2]) * rest + _TAYLOR[3]) * rest + _TAYLOR[4]
    return _power_of_two(halvings), rest + rest * rest * (series * rest + _TAYLOR[5])


@helper
def exp(x: Any) -> Any:
    scale, fraction = exp_parts(x)
    return scale + scale * fraction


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
