"""A scan of eight steps at once, which numba cannot vectorise by itself, in portable LLVM."""

from collections.abc import Mapping
from typing import Protocol

import numba
from llvmlite import ir
from numba import types

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import (
    Context,
    Real,
    Typed,
    Values,
    helper,
    index,
    intrinsic,
)

LANES = 8


class _Data(Protocol):
    """numba's type for an array's `ctypes`."""

    dtype: types.Type


class _Lanes:
    """Emits vector code for one intrinsic, whose arguments it knows by position.

    An array comes as its `ctypes` and then as a pointer, since its own layout is private to numba.
    """

    def __init__(
        self,
        context: Context,
        builder: ir.IRBuilder,
        arguments: Values,
        arrays: Mapping[int, _Data],
    ) -> None:
        self._context, self._builder = context, builder
        self._arrays, self._arguments = arrays, arguments
        self.vector = ir.VectorType(arguments[-1].type, LANES)
        self._places = ir.VectorType(ir.IntType(32), LANES)

    def load(self, array: int, at: int) -> ir.Value:
        address, kind = self._address(array, at)
        return self._builder.load(address, align=1, typ=kind)

    def store(self, values: ir.Value, array: int, at: int) -> None:
        self._builder.store(values, self._address(array, at)[0], align=1)

    def is_set(self, array: int, at: int) -> ir.Value:
        flags = self.load(array, at)
        whole = isinstance(flags.type.element, ir.IntType)
        compare = self._builder.icmp_unsigned if whole else self._builder.fcmp_unordered
        return compare("!=", flags, flags.type(None))

    def everywhere(self, number: ir.Value) -> ir.Value:
        one = self._builder.insert_element(self.vector(None), number, ir.IntType(32)(0))
        return self._builder.shuffle_vector(one, one, self._places([0] * LANES))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        width = f"v{LANES}" if a.type == self.vector else ""
        name = f"llvm.fmuladd.{width}{'f32' if self.vector.element == ir.FloatType() else 'f64'}"
        module, kind = self._builder.module, ir.FunctionType(a.type, [a.type] * 3)
        declared = [x for x in module.functions if x.name == name]
        function = declared[0] if declared else ir.Function(module, kind, name)
        return self._builder.call(function, [a, b, c])

    def scan(self, sums: ir.Value, reach: ir.Value, later: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The results and their first, in three doublings. Only the last sum waits on `later`."""
        for span in (1, 2, 4):
            sums = self.multiply_add(reach, self._ahead(sums, span, 0.0), sums)
            reach = self._builder.fmul(reach, self._ahead(reach, span, 1.0))
        decay, own = (self._builder.extract_element(x, ir.IntType(32)(0)) for x in (reach, sums))
        results = self.multiply_add(reach, self.everywhere(later), sums)
        return results, self.multiply_add(decay, later, own)

    def _ahead(self, source: ir.Value, span: int, otherwise: float) -> ir.Value:
        """Each even run of `span` lanes takes the first lane of the next run."""
        lanes = [LANES + i if i // span % 2 else (i // span + 1) * span for i in range(LANES)]
        filler = self.vector([otherwise] * LANES)
        return self._builder.shuffle_vector(source, filler, self._places(lanes))

    def _address(self, array: int, at: int) -> tuple[ir.Value, ir.Type]:
        kind = ir.VectorType(_stored(self._context, self._arrays[array].dtype), LANES)
        entry = self._builder.gep(self._arguments[array], [self._arguments[at]])
        return self._builder.bitcast(entry, kind.as_pointer()), kind


def _stored(context: Context, kind: types.Type) -> ir.Type:
    """How one number lies in memory. A bool is a bit only while it is in a register."""
    return ir.IntType(8) if kind == numba.boolean else context.get_value_type(kind)


@intrinsic
def _scan_block(
    context: object, x: _Data, at: types.Type, decays: _Data, slot: types.Type, later: types.Type
) -> Typed:
    def generate(
        context: Context, builder: ir.IRBuilder, signature: object, arguments: Values
    ) -> ir.Value:
        lanes = _Lanes(context, builder, arguments, {0: x, 2: decays})
        results, first = lanes.scan(lanes.load(0, 1), lanes.load(2, 3), arguments[-1])
        lanes.store(results, 0, 1)
        return first

    return later(
        types.CPointer(x.dtype), numba.uint64, types.CPointer(decays.dtype), numba.uint64, later
    ), generate


@helper
def scan_tile(x: HostArray, first: int, decays: HostArray, count: int, later: Real) -> Real:
    """x_t += decay_t · x_{t+1} over x[first : first + count], whose decays start at 0.

    Returns x[first]. A NaN does cross a zero decay here, so a caller must look for one.
    """
    whole = count - count % LANES
    for offset in range(count - 1, whole - 1, -1):
        later = x[index(first + offset)] = x[index(first + offset)] + decays[index(offset)] * later
    for offset in range(whole - LANES, -1, -LANES):
        later = _scan_block(x.ctypes, index(first + offset), decays.ctypes, index(offset), later)
    return later


@intrinsic
def gae_block(
    context: object,
    rewards: _Data,
    values: _Data,
    next_values: _Data,
    terminated: _Data,
    truncated: _Data,
    advantages: _Data,
    returns: _Data,
    at: types.Type,
    gamma: types.Type,
    trace: types.Type,
    later: types.Type,
) -> Typed:
    """Eight steps of GAE from `at`, never leaving the registers. Returns the first advantage."""
    arrays = (rewards, values, next_values, terminated, truncated, advantages, returns)

    def generate(
        context: Context, builder: ir.IRBuilder, signature: object, arguments: Values
    ) -> ir.Value:
        lanes = _Lanes(context, builder, arguments, dict(enumerate(arrays)))
        gamma, trace, later = arguments[8:]
        reward, value, next_value = (lanes.load(array, 7) for array in range(3))
        dead, zeros = lanes.is_set(3, 7), lanes.vector(None)
        bootstrap = builder.select(dead, zeros, next_value)
        error = builder.fsub(lanes.multiply_add(lanes.everywhere(gamma), bootstrap, reward), value)
        ended = builder.or_(dead, lanes.is_set(4, 7))
        results, first = lanes.scan(
            error, builder.select(ended, zeros, lanes.everywhere(trace)), later
        )
        lanes.store(results, 5, 7)
        lanes.store(builder.fadd(results, value), 6, 7)
        return first

    return later(
        *(types.CPointer(x.dtype) for x in arrays), numba.uint64, later, later, later
    ), generate
