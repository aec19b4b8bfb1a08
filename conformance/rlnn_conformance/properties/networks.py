"""The network protocols, on modules that are each one matrix."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rlnn_conformance import tolerances
from rlnn_conformance.inputs.strategies import Draw
from rlnn_conformance.oracle import networks as oracle
from rlnn_conformance.oracle.networks import Tables
from rlnn_conformance.oracle.optimizers import AdamW, clipped
from rlnn_conformance.properties.network_roles import ACTIONS, FEATURES, ROLES, ROWS, Role
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_core import Adam, BaseEngine, TensorData
from rlnn_core.arguments.binding import bind
from rlnn_core.control.networks.critics import ContinuousQFunction
from rlnn_core.errors import is_installed

# With so large an ε, the first step shows the gradient's size and not only its sign.
_RATE, _EPS = 0.5, 1.0


def _one_matrix(engine: BaseEngine, weights: Any, *inputs: Any) -> Any:
    return engine.xp.concat(list(inputs), axis=1) @ engine.xp.matrix_transpose(weights["w"])


class _Rig:
    """One network with drawn weights, a critic for it, and a batch."""

    def __init__(self, subject: Subject, draw: Draw, role: Role) -> None:
        self.subject, self.role, self.runtime = subject, role, subject.engine.runtime()
        # Thirds and sevenths keep the twins, and a value and its clip, off an exact tie.
        self.weights = {k: _rounded(draw.reals(shape) / 3) for k, shape in role.modules.items()}
        self.weights["q2"][0, 0] = _rounded(self.weights["q1"][0, 0] + 1 / 7)
        self.batch = _batch(draw, role, self.weights)
        self.case = {**self.weights, **self.batch}
        self.modules = {
            name: self.runtime.module(_one_matrix, {"w": matrix.astype("f")})
            for name, matrix in self.weights.items()
        }
        own = [self.modules[name] for name in role.trained]
        options = {"learning_rate": _RATE, "adam": Adam(eps=_EPS), **dict(role.options)}
        self.network = subject.target(*own, **options)
        twins = self.modules["q1"], self.modules["q2"]
        self.critic = bind(ContinuousQFunction, subject.engine)(*twins)
        self.native = subject.native(self.batch)
        # TensorData is float32 by default, so discrete actions travel as floats.
        self.host: Any = {name: TensorData(x) for name, x in self.batch.items()}

    def current(self) -> Tables:
        return {k: self.runtime.weights(x)["w"].astype(float) for k, x in self.modules.items()}

    def step(self, batch: Tables) -> dict[str, Any]:
        return self.role.step(self.network, self.critic, batch)

    def expect(self, got: Mapping[str, Any], expected: Mapping[str, Any], how: str = "") -> None:
        for name, value in got.items():
            read = TensorData(value, dtype=float).numpy()
            expect_close(f"{name}{how}", self.case, read, np.asarray(expected[name]))


def _rounded(x: Any) -> Any:
    return np.asarray(x, "f").astype(float)


def _batch(draw: Draw, role: Role, weights: Tables) -> Tables:
    shape = (ROWS, ACTIONS)
    batch = {
        "observations": draw.reals((ROWS, FEATURES)) / 2,
        "actions": draw.integers((ROWS,), 2 * ACTIONS) if role.discrete else draw.reals(shape) / 2,
        "noise": draw.reals(shape) / 2,
        "rewards": draw.reals((ROWS,)),
        "advantages": draw.reals((ROWS,)),
        "weights": 1 + draw.reals((ROWS,)) / 2,
    }
    if "critic" in weights:
        now = oracle.actor_critic(weights, batch)
        batch["old_log_probs"] = _rounded(now["log_probs"] + (draw.reals((ROWS,)) + 0.3) / 7)
        batch["old_values"] = _rounded(now["values"] + (draw.reals((ROWS,)) + 0.3) / 7)
    return batch


def _rigs(subject: Subject, draw: Draw) -> list[_Rig]:
    return [_Rig(subject, draw, role) for role in ROLES[subject.spec.name]]


@promise(level="training", share=0.1, shrinks=False)
def outputs_match_oracle(subject: Subject, draw: Draw) -> None:
    """Each method gives the oracle's values: native arrays for native, TensorData for that."""
    for rig in _rigs(subject, draw):
        for batch, is_right_type in (
            (rig.native, subject.engine.owns),
            (rig.host, lambda x: isinstance(x, TensorData)),
        ):
            got = rig.role.outputs(rig.network, batch)
            if not all(map(is_right_type, got.values())):
                raise Violation("the outputs must be of the inputs' type", rig.case)
            rig.expect(got, rig.role.expected(rig.weights, rig.batch))


@promise(level="training", share=0.05, shrinks=False)
def a_step_follows_the_gradient(subject: Subject, draw: Draw) -> None:
    """A step reports its losses from before it, and moves its own modules alone, as AdamW does.

    An actor's gradient must come through the critic even when the batch is TensorData.
    """
    for rig in _rigs(subject, draw):
        expected = rig.role.loss(rig.weights, rig.batch)
        metrics = rig.step(rig.host)
        rig.expect({k: metrics[k] for k in expected if k != "loss" or k in metrics}, expected)
        _expect_step(rig, _RATE)


def _expect_step(rig: _Rig, rate: float) -> None:
    role, trained, after = rig.role, tuple(rig.role.trained), rig.current()
    before = np.concatenate([rig.weights[name].ravel() for name in trained])
    ends = []
    for slopes in oracle.slopes(lambda w: role.loss(w, rig.batch)["loss"], rig.weights, trained):
        steppers = [AdamW(weight, rate, eps=_EPS) for weight in before]
        for stepper, slope in zip(steppers, clipped(slopes, role.max_grad_norm), strict=True):
            stepper.step(slope)
        ends.append(np.array([stepper.value for stepper in steppers]))
    middle = (ends[0] + ends[1]) / 2
    slack = np.abs(ends[0] - ends[1]).max() + tolerances.gradient_allowance(middle, before.size)
    got = np.concatenate([after.pop(name).ravel() for name in trained])
    expect_close("a weight after one step", rig.case, got, middle, slack)
    rig.expect(after, rig.weights, ", which this step must leave alone,")


@promise(level="training", share=0.05, shrinks=False, when=lambda s: ROLES[s.name][0].move_targets)
def targets_move_only_when_asked(subject: Subject, draw: Draw) -> None:
    """A target starts as a copy, sits out a step, and then moves τ of the way."""
    (rig,) = _rigs(subject, draw)
    role: Any = rig.role
    rig.step(rig.native)
    start, now = rig.weights, rig.current()
    rig.expect(role.target_outputs(rig.network, rig.native), role.expected(start, rig.batch))
    role.move_targets(rig.network)
    blended = {name: role.tau * now[name] + (1 - role.tau) * start[name] for name in now}
    got = role.target_outputs(rig.network, rig.native)
    rig.expect(got, role.expected(blended, rig.batch), " of the moved target")
    rig.expect(rig.current(), now, " after its target moved")


@promise(
    level="training",
    share=0.05,
    shrinks=False,
    when=lambda spec: ROLES[spec.name][0].saves,
    lacks=lambda engine: None if is_installed("safetensors") else "safetensors is not installed",
)
def loaded_weights_train_at_the_rate_set(subject: Subject, draw: Draw) -> None:
    """`load` gives one network what another saved, and its next step takes the rate last set."""
    source, rig = (_Rig(subject, draw, ROLES[subject.spec.name][0]) for _ in range(2))
    with TemporaryDirectory() as folder:
        source.network.save(Path(folder, "weights.safetensors"))
        rig.network.load(Path(folder, "weights.safetensors"))
    rig.weights |= {name: source.weights[name] for name in rig.role.trained}
    rig.expect(rig.current(), rig.weights, " after a load")
    rig.network.set_learning_rate(_RATE / 4)
    rig.expect({"learning_rate": rig.network.learning_rate}, {"learning_rate": _RATE / 4})
    rig.step(rig.native)
    _expect_step(rig, _RATE / 4)


@promise(level="training", share=0.05, shrinks=False, when=lambda s: s.name == "ActorCritic")
def a_draw_comes_with_its_own_log_prob(subject: Subject, draw: Draw) -> None:
    """`act` gives the log-probability that `evaluate` gives its action, so a ratio starts at 1."""
    for rig in _rigs(subject, draw):
        actions, log_probs = rig.network.act(rig.native["observations"])
        batch = {**rig.batch, "actions": subject.engine.to_numpy(actions)}
        rig.expect({"log_probs": log_probs}, oracle.actor_critic(rig.weights, batch))
