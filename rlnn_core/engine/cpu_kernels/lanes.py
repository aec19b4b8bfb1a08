"""A scan of eight steps at once, which numba cannot vectorise by itself, in portable LLVM."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import helper, index, intrinsic

LANES = 8


class _Lanes:
    """Emits vector code for one intrinsic, whose arguments it knows by position."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder = context, builder
        self._types, self._arguments = signature.args, arguments
        self.vector = ir.VectorType(arguments[-1].type, LANES)
        self._places = ir.VectorType(ir.IntType(32), LANES)

    def load(self, array: int, at: int) -> Any:
        address, kind = self._address(array, at)
        return self._builder.load(address, align=1, typ=kind)

    def store(self, values: Any, array: int, at: int) -> None:
        self._builder.store(values, self._address(array, at)[0], align=1)

    def is_set(self, array: int, at: int) -> Any:
        flags = self.load(array, at)
        whole = isinstance(flags.type.element, ir.IntType)
        compare = self._builder.icmp_unsigned if whole else self._builder.fcmp_unordered
        return compare("!=", flags, flags.type(None))

    def everywhere(self, number: Any) -> Any:
        one = self._builder.insert_element(self.vector(None), number, ir.IntType(32)(0))
        return self._builder.shuffle_vector(one, one, self._places([0] * LANES))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        width = f"v{LANES}" if a.type == self.vector else ""
        name = f"llvm.fmuladd.{width}{self.vector.element.intrinsic_name}"
        kind = ir.FunctionType(a.type, [a.type] * 3)
        function = cgutils.get_or_insert_function(self._builder.module, kind, name)
        return self._builder.call(function, [a, b, c])

    def scan(self, sums: Any, reach: Any, later: Any) -> tuple[Any, Any]:
        """The results and their first, in three doublings. Only the last sum waits on `later`."""
        for span in (1, 2, 4):
            sums = self.multiply_add(reach, self._ahead(sums, span, 0.0), sums)
            reach = self._builder.fmul(reach, self._ahead(reach, span, 1.0))
        decay, own = (self._builder.extract_element(x, ir.IntType(32)(0)) for x in (reach, sums))
        results = self.multiply_add(reach, self.everywhere(later), sums)
        return results, self.multiply_add(decay, later, own)

    def _ahead(self, source: Any, span: int, otherwise: float) -> Any:
        """Each even run of `span` lanes takes the first lane of the next run."""
        lanes = [LANES + i if i // span % 2 else (i // span + 1) * span for i in range(LANES)]
        filler = self.vector([otherwise] * LANES)
        return self._builder.shuffle_vector(source, filler, self._places(lanes))

    def _address(self, array: int, at: int) -> tuple[Any, Any]:
        view = self._context.make_array(self._types[array])
        data = view(self._context, self._builder, self._arguments[array]).data
        kind = ir.VectorType(self._context.get_data_type(self._types[array].dtype), LANES)
        entry = self._builder.gep(data, [self._arguments[at]])
        return self._builder.bitcast(entry, kind.as_pointer()), kind


@intrinsic
def _scan_block(context: Any, x: Any, at: Any, decays: Any, slot: Any, later: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _Lanes(context, builder, signature, arguments)
        results, first = lanes.scan(lanes.load(0, 1), lanes.load(2, 3), arguments[-1])
        lanes.store(results, 0, 1)
        return first

    return later(x, numba.uint64, decays, numba.uint64, later), generate


@helper
def scan_tile(x: HostArray, first: int, decays: HostArray, count: int, later: Any) -> Any:
    """x_t += decay_t · x_{t+1} over x[first : first + count], whose decays start at 0.

    Returns x[first]. A NaN does cross a zero decay here, so a caller must look for one.
    """
    whole = count - count % LANES
    for offset in range(count - 1, whole - 1, -1):
        later = x[index(first + offset)] = x[index(first + offset)] + decays[index(offset)] * later
    for offset in range(whole - LANES, -1, -LANES):
        later = _scan_block(x, index(first + offset), decays, index(offset), later)
    return later


@intrinsic
def gae_block(
    context: Any,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    advantages: Any,
    returns: Any,
    at: Any,
    gamma: Any,
    trace: Any,
    later: Any,
) -> Any:
    """Eight steps of GAE from `at`, never leaving the registers. Returns the first advantage."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, (gamma, trace, later) = _Lanes(context, builder, signature, arguments), arguments[8:]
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

    arrays = (rewards, values, next_values, terminated, truncated, advantages, returns)
    return later(*arrays, numba.uint64, later, later, later), generate
