"""How each network protocol is built and called, beside what the oracle says of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlnn_conformance.oracle import networks as oracle
from rlnn_conformance.oracle.networks import Tables
from rlnn_core import PPOStepConfig

ROWS, FEATURES, ACTIONS = 5, 3, 2
_TWINS = dict.fromkeys(("q1", "q2"), (1, FEATURES + ACTIONS))
_PPO = PPOStepConfig(oracle.CLIP_EPS, oracle.VALUE_COEF, oracle.ENTROPY_COEF, oracle.MAX_GRAD_NORM)


@dataclass(frozen=True)
class Role:
    trained: dict[str, tuple[int, int]]
    """The modules that the class takes, in order, and the shape of each one's matrix."""
    outputs: Callable[[Any, Tables], Tables]
    expected: Callable[[Tables, Tables], Tables]
    step: Callable[[Any, Any, Tables], dict[str, Any]]
    """Of the network, a critic and the batch."""
    loss: Callable[[Tables, Tables], dict[str, Any]]
    discrete: bool = False
    options: tuple[tuple[str, Any], ...] = ()
    max_grad_norm: float = float("inf")
    target_outputs: Callable[[Any, Tables], Tables] | None = None
    move_targets: Callable[[Any], None] | None = None
    tau: float = 0.25
    saves: bool = True

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """With the twin critics that an actor's step goes through."""
        return {**_TWINS, **self.trained}


def _actor_critic(discrete: bool) -> Role:
    def outputs(network: Any, b: Tables) -> Tables:
        names = ("log_probs", "entropy", "values")
        evaluated = dict(zip(names, network.evaluate(b["observations"], b["actions"]), strict=True))
        return {**evaluated, "value": network.value(b["observations"])}

    def step(network: Any, _: Any, b: Tables) -> Any:
        names = ("observations", "actions", "old_log_probs", "advantages", "rewards", "old_values")
        return network.ppo_step(*(b[name] for name in names), _PPO)

    return Role(
        {"actor": (2 * ACTIONS, FEATURES), "critic": (1, FEATURES)},
        outputs,
        oracle.actor_critic,
        step,
        oracle.ppo_loss,
        discrete,
        (("discrete", discrete),),
        oracle.MAX_GRAD_NORM,
    )


def _td_step(network: Any, _: Any, b: Tables) -> dict[str, Any]:
    loss, errors, *_ = network.td_step(b["observations"], b["actions"], b["rewards"], b["weights"])
    return {"loss": loss, "td_errors": errors}


def _twins(method: Any, b: Tables) -> Tables:
    return dict(zip(("q1", "q2"), method(b["observations"], b["actions"]), strict=True))


def _drawn(network: Any, b: Tables) -> Tables:
    actions, log_probs = network.sample_actions(b["observations"], noise=b["noise"])
    greedy = network.deterministic_action(b["observations"])
    return {"actions": actions, "log_probs": log_probs, "deterministic_action": greedy}


ROLES: dict[str, tuple[Role, ...]] = {
    "ActorCritic": (_actor_critic(True), _actor_critic(False)),
    "QFunction": (
        Role(
            {"q": (2 * ACTIONS, FEATURES)},
            lambda network, b: {
                "q_values": network.q_values(b["observations"]),
                "q_value_at": network.q_value_at(b["observations"], b["actions"]),
            },
            oracle.q_function,
            _td_step,
            oracle.td_loss,
            discrete=True,
            target_outputs=lambda net, b: {"q_values": net.target_q_values(b["observations"])},
            move_targets=lambda network: network.hard_update_target(),
            tau=1.0,
            saves=False,
        ),
    ),
    "ContinuousQFunction": (
        Role(
            _TWINS,
            lambda network, b: {
                "q_value": network.q_value(b["observations"], b["actions"]),
                **_twins(network.twin_q_values, b),
            },
            oracle.twin_q,
            lambda network, _, b: network.critic_step(
                b["observations"], b["actions"], b["rewards"]
            ),
            oracle.twin_loss,
            target_outputs=lambda network, b: _twins(network.target_twin_q_values, b),
            move_targets=lambda network: network.soft_update_targets(Role.tau),
            saves=False,
        ),
    ),
    "StochasticPolicy": (
        Role(
            {"actor": (2 * ACTIONS, FEATURES)},
            _drawn,
            oracle.stochastic_policy,
            lambda network, critic, b: network.actor_step(
                b["observations"], critic, oracle.ALPHA, noise=b["noise"]
            ),
            oracle.sac_loss,
        ),
    ),
    "DeterministicPolicy": (
        Role(
            {"actor": (ACTIONS, FEATURES)},
            lambda network, b: {"act": network.act(b["observations"])},
            oracle.deterministic_policy,
            lambda network, critic, b: network.actor_step(b["observations"], critic),
            oracle.td3_loss,
            target_outputs=lambda network, b: {"act": network.target_act(b["observations"])},
            move_targets=lambda network: network.soft_update_target(Role.tau),
        ),
    ),
}
