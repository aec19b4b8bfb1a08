"""An engine's own members: conversions, and each kernel against its default."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import rlnn_core
from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.oracle import advantages, distributions, groups, layers, returns, tokens
from rlnn_conformance.oracle.balls import exactly
from rlnn_conformance.oracle.tables import Index, fill
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_core import BaseEngine, TensorData


@promise(share=0.5)
def conversions_keep_values(subject: Subject, draw: Draw) -> None:
    """`from_numpy` gives an owned copy, and `to_numpy` gives back its values, shape and kind."""
    engine, shape = subject.engine, draw.choice((), (3, 5), (0, 3))
    source = draw.choice(
        np.asarray(draw.reals(shape) / 3, "f"),
        draw.integers(shape, 200).astype("i"),
        draw.flags(shape),
    )
    case = {"array": source.copy()}
    array = engine.from_numpy(source)
    source[...] = source == 0
    if not engine.owns(array) or any(engine.owns(other) for other in (1.0, None, TensorData(1))):
        raise Violation("owns() must be true of the engine's arrays alone", case)
    for back in (engine.to_numpy(array), engine.to_numpy(engine.stop_gradient(array))):
        if back.dtype.kind != source.dtype.kind or not np.array_equal(back, case["array"]):
            raise Violation(
                "the array changed on its way there and back", case, back, case["array"]
            )


@promise(level="gradients", share=0.2)
def stop_gradient_stops_it(subject: Subject, draw: Draw) -> None:
    """The gradient of Σ x · stop_gradient(x) is x."""
    engine, x = subject.engine, draw.reals((3, 3))
    _, got = engine.value_and_grad(
        lambda x: (engine.xp.sum(x * engine.stop_gradient(x)), ()), subject.array(x)
    )
    expect_close("the gradient", {"x": x}, engine.to_numpy(got), x)


@promise()
def scan_kernel_equals_the_default(subject: Subject, draw: Draw) -> None:
    """`reverse_scan` and its default both give y_t = x_t + decay_t · y_{t+1}, and a 0 is a cut."""
    engine, shape = subject.engine, draw.choice((1, 1), (3, 5), (2, 70), (2, 70), (2, 70))
    x, decay = draw.reals(shape), np.minimum(draw.integers(shape, 16), 4) / 4
    if shape[-1] > 1 and draw.below(2):
        x[0, -1], decay[0, -2] = math.nan, 0.0

    def total(at: Index) -> float:
        (row, start), weight, terms = at, 1.0, []
        for t in range(start, shape[-1]):
            terms += [weight * x[row, t]] if weight else []
            weight *= decay[row, t]
        return float(sum(terms))

    arrays, expected = (subject.array(x), subject.array(decay)), fill(shape, None, total)
    for what, got in (
        ("reverse_scan", engine.reverse_scan(*arrays)),
        ("the default scan", BaseEngine.reverse_scan(engine, *arrays)),
    ):
        expect_close(what, {"x": x, "decay": decay}, engine.to_numpy(got), expected)


@promise(share=0.5, shrinks=False)
def gae_kernel_on_large_inputs(subject: Subject, draw: Draw) -> None:
    """`gae` is right on inputs that fill a kernel's lanes and tiles, along either axis."""
    shape = (130, 67)
    case: Case = {name: draw.reals(shape) for name in ("rewards", "values", "next_values")}
    case |= {name: draw.integers(shape, 16) == 1 for name in ("terminated", "truncated")}
    axis = draw.choice(-1, 0)
    got = subject.read(list(rlnn_core.gae(**subject.native(case), axis=axis)))
    for name, output, expected in zip(
        ("advantages", "returns"), got, exactly(advantages.gae)(**case, axis=axis), strict=True
    ):
        expect_close(f"{name} along axis {axis}", {}, output, expected)


@promise(share=0.2, shrinks=False)
def other_kernels_on_large_inputs(subject: Subject, draw: Draw) -> None:
    """GAE's relatives and group advantages are right across a kernel's tiles and rows."""
    shape = draw.choice((70, 33), (3, 700))
    rewards, values, next_values, log_ratios = (draw.reals(shape) for _ in range(4))
    flags = {name: draw.integers(shape, 32) == 1 for name in ("terminated", "truncated")}
    steps, mask = {"rewards": rewards, "next_values": next_values, **flags}, draw.mask(shape)
    of_tokens = {"token_rewards": rewards, "values": values, "mask": mask, "gamma": 0.75}
    cases: tuple[tuple[Any, Case], ...] = (
        (returns.vtrace, {**steps, "values": values, "log_ratios": log_ratios, "rho_max": 2.0}),
        (returns.n_step_returns, {**steps, "n": draw.choice(5, 32)}),
        (advantages.masked_gae, {**of_tokens, "lam": 0.5, "ddof": 1}),
        (groups.group_advantages, {"rewards": rewards}),
    )
    for exact, case in cases:
        got = np.array(
            subject.read(list(getattr(rlnn_core, exact.__name__)(**subject.native(case))))
        )
        expect_close(exact.__name__, {}, got, np.array(exactly(exact)(**case)))


@promise(share=0.3)
def layer_kernels_equal_their_defaults(subject: Subject, draw: Draw) -> None:
    """`linear`, `relu`, `conv2d` and the softmaxes, and their defaults, match the oracle."""
    engine = subject.engine
    x, weight, bias = draw.reals((3, 5)), draw.reals((3, 5)), draw.reals((3,))
    logits = x * 50 + draw.choice(0.0, 1000.0)
    product = fill((3, 3), None, lambda at: math.fsum(x[at[0]] * weight[at[1]]) + bias[at[1]])
    normalised = exactly(lambda x: distributions.softmax(x).log_probs)(logits)
    image = {"images": draw.reals((2, 7, 6, 2)), "weight": draw.reals((3, 3, 3, 2)), "bias": bias}
    for name, case, expected in (
        ("relu", {"x": x}, fill(x.shape, None, lambda at: max(x[at], 0))),
        ("conv2d", {**image, "stride": 2}, layers.conv2d(**image, stride=2)),
        ("linear", {"x": x, "weight": weight, "bias": bias}, product),
        ("linear_relu", {"x": x, "weight": weight, "bias": bias}, np.maximum(product, 0)),
        ("log_softmax", {"logits": logits}, normalised),
        ("softmax", {"logits": logits}, np.exp(normalised)),
    ):
        arrays = subject.native(case).values()
        for got in (getattr(engine, name)(*arrays), getattr(BaseEngine, name)(engine, *arrays)):
            expect_close(name, case, engine.to_numpy(got), expected)


@promise(share=0.1, shrinks=False)
def tanh_is_right_on_large_inputs(subject: Subject, draw: Draw) -> None:
    """A network's tanh keeps its relative accuracy near 0, and saturates."""
    x = draw.reals((70, 65)) * 2.0 ** np.arange(-56, 9)
    expected = fill(x.shape, None, lambda at: math.tanh(x[at]))
    got, scale = subject.engine.to_numpy(subject.engine.tanh(subject.array(x))), abs(expected)
    scale[scale == 0] = 1
    expect_close("tanh", {}, got / scale, expected / scale)


@promise(level="gradients", share=0)
def relu_has_no_gradient_at_zero(subject: Subject, draw: Draw) -> None:
    """A unit that is exactly 0, as zero inputs and biases make it, trains alike everywhere."""
    engine, x = subject.engine, np.array([-1.0, 0.0, 1.0])
    _, got = engine.value_and_grad(lambda x: (engine.xp.sum(engine.relu(x)), ()), subject.array(x))
    expect_close("the gradient", {"x": x}, engine.to_numpy(got), np.array([0.0, 0.0, 1.0]))


@promise(share=0.2)
def default_entropy_targets(subject: Subject, draw: Draw) -> None:
    """The targets are minus the number of dimensions, and a fraction of log(actions)."""
    rows, columns = 2 + draw.below(3), 3 + draw.below(3)
    got = [
        rlnn_core.continuous_target_entropy((rows, columns)),
        rlnn_core.discrete_target_entropy(rows),
    ]
    expected = np.array([-rows * columns, 0.98 * math.log(rows)])
    expect_close("a target", {"shape": (rows, columns)}, np.array(got), expected)


@promise(share=0.05, shrinks=False)
def sliced_scores_equal_full_logits(subject: Subject, draw: Draw) -> None:
    """Over a vocabulary of several slices, log-probs and entropy match, and their gradients do."""
    engine, rng = subject.engine, np.random.default_rng(draw.below(256))
    case = {
        "hidden": draw.reals((3, 2)),
        "weight": rng.integers(-128, 128, (9001, 2)) / 64,
        "bias": rng.integers(-128, 128, 9001) / 64,
        "token_ids": np.array([0, 5000, 9000]),
        "mask": np.array([True, bool(draw.below(2)), True]),
    }
    arrays = subject.native(case)
    got = subject.read(list(rlnn_core.linear_log_probs(**arrays, entropy=True)))
    expected = exactly(tokens.linear_log_probs)(**case, entropy=True)
    for name, ours, theirs in zip(("a log-prob", "an entropy"), got, expected, strict=True):
        expect_close(name, case, ours, theirs)

    def sliced(given: Case) -> tuple[Any, Any]:
        return tuple(rlnn_core.linear_log_probs(**given, entropy=True))

    def full(given: Case) -> tuple[Any, Any]:
        logits = engine.linear(given["hidden"], given["weight"], given["bias"])
        log_probs = rlnn_core.token_log_probs(logits, given["token_ids"], given["mask"])
        return log_probs, rlnn_core.token_entropy(logits, given["mask"])

    def gradient(scores: Callable[[Case], tuple[Any, Any]], name: str) -> Any:
        def total(x: Any) -> tuple[Any, tuple[()]]:
            log_probs, entropy = scores({**arrays, name: x})
            return engine.xp.sum(log_probs - 0.5 * entropy), ()

        return engine.value_and_grad(total, arrays[name])[1]

    for name in ("hidden", "weight", "bias") if engine.overrides("value_and_grad") else ():
        pair = subject.read([gradient(sliced, name), gradient(full, name)])
        expect_close(f"the gradient for {name}", case, *pair)
