"""The memory layers, with drawn weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rlnn_conformance import tolerances
from rlnn_conformance.inputs.strategies import Draw
from rlnn_conformance.oracle import memory as oracle
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close
from rlnn_conformance.running.subject import Subject
from rlnn_core.memory_rl.factories import MemoryFactories

_NORMS: tuple[Any, ...] = ("layer", "rms", "adaptive", "positional", "classic-rms")
_SHAPE = _BATCH, _SLOTS, _DIM = 2, 3, 8
_GATES: tuple[dict[str, Any], ...] = (
    {},
    {"use_gated_residual": True},
    {"use_gated_residual": True, "use_dynamic_gate": True},
    {"use_gated_residual": True, "use_dynamic_gate": True, "per_slot_gate": True},
)


def _randomised(subject: Subject, draw: Draw, module: Any) -> dict[str, Table]:
    runtime = subject.engine.runtime()
    shapes = {name: x.shape for name, x in runtime.weights(module, trained=True).items()}
    runtime.set_weights(module, {k: (draw.reals(x) / 4).astype("f") for k, x in shapes.items()})
    return {name: x.astype(float) for name, x in runtime.weights(module).items()}


def _expect_slope(
    subject: Subject, draw: Draw, fn: Callable[..., Any], exact: Callable[..., Table], x: Table
) -> None:
    """Along one drawn direction, which costs two calls of the oracle."""
    engine, step = subject.engine, tolerances.DIFFERENCE_STEP
    weights, direction = 1 + draw.reals(exact(x).shape) / 4, draw.reals(x.shape)
    _, gradient = engine.value_and_grad(
        lambda x: (engine.xp.sum(fn(x) * subject.array(weights)), ()), subject.array(x)
    )
    terms = engine.to_numpy(gradient) * direction
    moved = exact(x + step * direction) - exact(x - step * direction)
    slack = tolerances.gradient_allowance(terms, terms.size)
    expected = np.array(np.sum(weights * moved) / (2 * step))
    expect_close(
        "a slope", {"x": x, "direction": direction}, np.array(terms.sum()), expected, slack
    )


def _away_from_zero(draw: Draw, shape: tuple[int, ...]) -> Table:
    """An RMS has a kink at 0, and a layer norm one wherever a slot is constant."""
    return np.asarray(draw.reals(shape) / 4 + np.arange(_DIM) / 4)


@promise(level="training", share=0.05, shrinks=False)
def norms_match_oracle(subject: Subject, draw: Draw) -> None:
    """Each norm gives the oracle's values and gradient, and moves its RMS only in training."""
    for kind in _NORMS:
        _expect_norm(subject, draw, kind)


def _expect_norm(subject: Subject, draw: Draw, kind: Any) -> None:
    make, engine = MemoryFactories(subject.engine).memory_norm, subject.engine
    norm = make(kind, _DIM, num_slots=_SLOTS, use_gate=draw.choice(True, False))
    weights = _randomised(subject, draw, norm)
    for training in (True, True, False):
        x = _away_from_zero(draw, _SHAPE)
        if training and "ema_rms" in weights:
            weights["ema_rms"] = oracle.running_rms(kind, weights["ema_rms"], x, 0.9)
        got = engine.to_numpy(norm(subject.array(x), training=training))
        expect_close(kind, {"x": x}, got, oracle.memory_norm(kind, weights, x, training))
    exact = partial(oracle.memory_norm, kind, weights, training=False)
    _expect_slope(subject, draw, partial(norm, training=False), exact, x)
    for name, held in engine.runtime().weights(norm).items():
        expect_close(f"{kind}'s {name}", {"x": x}, held, weights[name])


@promise(level="training", share=0)
def state_moves_in_staged_code(subject: Subject, draw: Draw) -> None:
    """A running RMS and a short-term memory change at each staged call, and not only the first."""
    factories, runtime = MemoryFactories(subject.engine), subject.engine.runtime()
    norm = factories.memory_norm("positional", _DIM, num_slots=_SLOTS)
    memory = factories.short_term_memory(2, _DIM, _SLOTS, init_type="ones")
    memory.batched(_BATCH)
    weights, expected = _randomised(subject, draw, norm), np.ones((2, *_SHAPE))
    staged = runtime.stage(
        lambda norm, held, x: held.update_layer(1, held(1) + norm(x)), norm, memory
    )
    for _ in range(3):
        staged((x := draw.reals(_SHAPE)).astype("f"))
        weights["ema_rms"] = oracle.running_rms("positional", weights["ema_rms"], x, 0.9)
        expected[1] += oracle.memory_norm("positional", weights, x, True)
        expect_close("the memory", {"x": x}, subject.engine.to_numpy(memory()), expected)


@promise(level="training", share=0.05, shrinks=False)
def attention_matches_oracle(subject: Subject, draw: Draw) -> None:
    """Each gate gives the oracle's write and gradient, and a masked token is never written."""
    for gate in _GATES:
        _expect_write(subject, draw, gate)


def _expect_write(subject: Subject, draw: Draw, gate: dict[str, Any]) -> None:
    make = MemoryFactories(subject.engine).memory_attention
    module = make(2, _DIM, num_heads=2, num_slots=_SLOTS, **gate)
    held, mask = _randomised(subject, draw, module), draw.mask((_BATCH, 4))
    layers = [{k[7:]: x for k, x in held.items() if k.startswith(f"layer{i}_")} for i in range(2)]
    memory, encoded = _away_from_zero(draw, (2, *_SHAPE)), draw.reals((2, _BATCH, 4, _DIM))
    encoded[:, ~mask] = np.nan

    def exact(memory: Table, encoded: Table) -> Table:
        each, dynamic = zip(layers, memory, encoded, strict=True), "use_dynamic_gate" in gate
        return np.stack([oracle.memory_write(*layer, mask, 2, dynamic) for layer in each])

    case = {"memory": memory, "encoded": encoded, "mask": mask}
    own, tokens, counted = subject.native(case).values()
    got = subject.engine.to_numpy(module(own, tokens, counted))
    expect_close("the new memory", {**case, **gate}, got, exact(memory, encoded))
    _expect_slope(
        subject, draw, lambda x: module(x, tokens, counted), lambda x: exact(x, encoded), memory
    )
    _expect_slope(
        subject, draw, lambda x: module(own, x, counted), lambda x: exact(memory, x), encoded
    )
