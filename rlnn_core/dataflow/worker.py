"""One replica of a model, and the calls that it runs. Every executor uses this same one."""

import copy
import inspect
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress, groupby
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.batching import micro_batches
from rlnn_core.dataflow.calls import MicroBatchSpec, ModelCall
from rlnn_core.errors import GraphError
from rlnn_core.interruption import INTERRUPTION
from rlnn_core.ranks import ALONE, Ranks

Interface: TypeAlias = Callable[..., Any]
"""`fn(model, batch, **args)`, or a class made once as `cls(model, **args)` and called with batches.

It returns a dict: a list with a value for each sequence under each output key, and any numbers.
"""


class Batch(dict[str, list[Any]]):
    """What an interface is called with: a dict that holds, under each key, a value per sequence.

    Args:
        values: The dict's content.
        pieces: The micro-batches of a training call, as rows. Their gradients make one step.
        context: The keywords that the step was run with.
    """

    def __init__(
        self, values: Mapping[str, list[Any]], pieces: Sequence[range], context: Mapping[str, Any]
    ) -> None:
        super().__init__(values)
        self.pieces = pieces
        self.context = context

    def __repr__(self) -> str:
        return f"Batch({super().__repr__()}, pieces={self.pieces!r}, context={self.context!r})"

    def keeping(self, wanted: Sequence[bool]) -> "Batch":
        """Only the `wanted` sequences, in the same pieces."""
        before = np.cumsum([0, *wanted]).tolist()
        values = {key: list(compress(x, wanted)) for key, x in self.items()}
        return Batch(
            values, [range(before[p.start], before[p.stop]) for p in self.pieces], self.context
        )


class Part(NamedTuple):
    """Values for a run of the step's sequences."""

    rows: range
    values: dict[str, list[Any]]
    stats: dict[str, float]
    seconds: float


class Setup(NamedTuple):
    """The arguments of `Worker.start`."""

    make_model: Callable[[], object]
    calls: Sequence[tuple[ModelCall, Interface]]
    ranks: Ranks


class Worker:
    def start(
        self,
        make_model: Callable[[], object],
        calls: Sequence[tuple[ModelCall, Interface]],
        ranks: Ranks = ALONE,
    ) -> None:
        self.model, self._ranks, self._offloaded = make_model(), ranks, False
        self._calls = {call.name: (call, self._bound(call, fn)) for call, fn in calls}

    def run(self, name: str, rows: range, context: Mapping[str, object], *inputs: Part) -> Part:
        start, (call, _) = time.perf_counter(), self._calls[name]
        self._onload()
        values = {call.input_key_remap.get(k, k): _joined(inputs, k, rows) for k in call.input_keys}
        sizes = [max([1, *(_tokens(x[i]) for x in values.values())]) for i in range(len(rows))]
        if call.is_train:
            pieces = _pieces(range(len(rows)), sizes, call.mb_spec)
            results = [self._call(name, Batch(values, pieces, context), rows)]
            INTERRUPTION.is_too_late = True
        else:
            results = self._shared_out(call, values, sizes, context)
        return merged(results)._replace(rows=rows, seconds=time.perf_counter() - start)

    def invoke(self, method: str, *arguments: object) -> Any:
        if not hasattr(self.model, method):
            raise GraphError(
                f"{type(self.model).__name__} has no {method}(), which this graph needs"
            )
        self._onload()
        return getattr(self.model, method)(*arguments)

    def lacks(self, *methods: str) -> list[str]:
        return [method for method in methods if not hasattr(self.model, method)]

    def take_weights(self, weights: Mapping[str, Any], eta: float) -> None:
        INTERRUPTION.is_too_late = True
        if eta == 1:  # In one process these may be the source's own arrays.
            weights = copy.deepcopy(weights)
        else:
            own = self.invoke("weights")
            weights = {name: eta * x + (1 - eta) * own[name] for name, x in weights.items()}
        self.invoke("set_weights", weights)

    def offload(self) -> None:
        self.invoke("offload")
        self._offloaded = True

    def _onload(self) -> None:
        if self._offloaded:
            self._offloaded = False
            self.invoke("onload")

    def _bound(self, call: ModelCall, fn: Interface) -> Callable[[Batch], object]:
        args = call.interface_impl.args
        is_class = bool(inspect.isclass(fn))
        bound: Callable[[Batch], object] = (
            fn(self.model, **args) if is_class else partial(fn, self.model, **args)
        )
        return bound

    def _shared_out(
        self,
        call: ModelCall,
        values: Mapping[str, list[object]],
        sizes: list[int],
        context: Mapping[str, object],
    ) -> list[Part]:
        """A model that spans the ranks shares out the work itself."""

        def work(own: range) -> list[Part]:
            return self._in_pieces(call.name, values, _pieces(own, sizes, call.mb_spec), context)

        generates, ask = bool(call.is_generate), getattr(self.model, "takes_all_rows", None)
        with ask(generates) if ask else nullcontext(False) as takes_all:
            if takes_all:
                return work(range(len(sizes)))
            own = self._own(values, sizes, by_count=generates)
            return [x for part in self._ranks.each_unless_stopped(partial(work, own)) for x in part]

    def _own(
        self, values: Mapping[str, list[object]], sizes: list[int], *, by_count: bool
    ) -> range:
        """This rank's rows. Neighbours of one `group` stay together, as a reward may rank them."""
        rows = range(len(sizes))
        if by_count or not values:
            return rows[self._ranks.share([1] * len(rows))]
        first = next(iter(values.values()))
        runs = [
            list(run) for _, run in groupby(rows, lambda row: getattr(first[row], "group", row))
        ]
        own = runs[self._ranks.share([sum(sizes[row] for row in run) for run in runs])]
        return range(own[0][0], own[-1][-1] + 1) if own else range(0)

    def _in_pieces(
        self,
        name: str,
        values: Mapping[str, list[object]],
        pieces: list[range],
        context: Mapping[str, object],
    ) -> list[Part]:
        def cut(piece: range) -> Batch:
            own = {key: x[piece.start : piece.stop] for key, x in values.items()}
            return Batch(own, [range(len(piece))], context)

        return [self._call(name, cut(piece), piece) for piece in pieces]

    def _call(self, name: str, batch: Batch, rows: range) -> Part:
        (call, fn), count = self._calls[name], len(rows)
        if not isinstance(returned := fn(batch), Mapping | None):
            raise GraphError(f"{name} must return a dict, got {type(returned).__name__}")
        result, remap = dict(returned or {}), call.output_key_remap
        result |= {remap[key]: result.pop(key) for key in remap if key in result}
        for key in call.output_keys:
            if not isinstance(result.get(key), Sized) or len(result[key]) != count:
                raise GraphError(
                    f"{name} must return {count} values under {key!r}, one for each sequence; "
                    f"it returned the keys {list(result)}"
                )
        outputs = {key: list(result.pop(key)) for key in call.output_keys}
        numbers = {
            k: x for k, x in result.items() if checks.is_number(x) or getattr(x, "ndim", 1) == 0
        }
        return Part(rows, outputs, {key: float(x) for key, x in numbers.items()}, 0.0)


def detached(call: ModelCall) -> ModelCall:
    """Without its graph, which a worker has no use for."""
    return replace(call, _G=None)


def merged(parts: Sequence[Part]) -> Part:
    """Consecutive parts as one. Each number is a mean over sequences, however they were split."""
    values = {key: [x for part in parts for x in part.values[key]] for key in parts[0].values}
    stats = {}
    for name in sorted({name for part in parts for name in part.stats}):
        own = [part for part in parts if name in part.stats]
        stats[name] = fmean([part.stats[name] for part in own], [len(part.rows) for part in own])
    rows = range(parts[0].rows.start, parts[-1].rows.stop)
    return Part(rows, values, stats, sum(part.seconds for part in parts))


def _joined(parts: Sequence[Part], key: str, rows: range) -> list[object]:
    held = {
        row: x
        for part in parts
        if key in part.values
        for row, x in zip(part.rows, part.values[key], strict=True)
    }
    return [held[row] for row in rows]


def _tokens(value: object) -> int:
    is_scalar = isinstance(value, str | Mapping) or getattr(value, "ndim", 1) == 0
    return len(value) if isinstance(value, Sized) and not is_scalar else 1


def _pieces(rows: range, sizes: Sequence[int], spec: MicroBatchSpec) -> list[range]:
    def add(tokens: int, row: int) -> tuple[int, int]:
        return (tokens + sizes[row],) * 2

    return [
        range(part[0], part[-1] + 1)
        for even in np.array_split(rows, spec.n_mbs)
        for part in micro_batches(even.tolist(), spec.max_tokens_per_mb, 0, add)
    ]
