"""PPO's actor and critic as its settings describe them: apart, on one trunk, or with a memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array
from rlnn_core.config.control import PPOConfig
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.outputs import Parts, categorical, gaussian
from rlnn_core.control.networks.trunk import TrunkActorCritic
from rlnn_core.engine import BaseEngine, numpy_engine
from rlnn_core.errors import ConfigError
from rlnn_core.memory_limit import require_room_to_train
from rlnn_core.nn.policies import CategoricalPolicy, GaussianPolicy
from rlnn_core.nn.recurrent import GRU, LSTM
from rlnn_core.runtime.contract import Module

if TYPE_CHECKING:
    from rlnn_core.control.experience.collector import Collector
    from rlnn_core.control.networks.default_modules import Modules

_CELLS = {"gru": GRU, "lstm": LSTM}
_MOST_ON_HOST = 256 * 256
"""Weights in one layer."""


def make_network(
    engine: BaseEngine,
    config: PPOConfig,
    modules: Modules,
    collector: Collector,
    own: dict[str, Module | None],
    **options: Any,
) -> ActorCritic:
    """`own` has the user's `actor`, `critic` and `cell`. A cell's state joins the layout."""
    decode, cell = collector.decode, own["cell"]
    recurrent = cell is not None or config.network in _CELLS
    _require_effect(config, bool(decode.choices), recurrent, own)
    head = (
        CategoricalPolicy
        if decode.choices
        else partial(GaussianPolicy, initial_log_std=config.initial_log_std)
    )
    kind: Callable[..., ActorCritic] = bind(ActorCritic, engine)
    over: dict[str, Any] = {}
    if recurrent:
        size = config.memory_size
        require_room_to_train(8 * size * size, f"memory_size={size}")
        trunk = modules.trunk([size])
        if cell is None:
            cell = modules.module(definition := _CELLS[config.network](size))
            memory = definition.state_size
        else:
            memory = checks.whole_number(
                "cell.state_size", getattr(cell, "state_size", size), least=1
            )
        collector.layout = replace(collector.layout, memory=memory)
        kind, over = partial(bind(TrunkActorCritic, engine), trunk, cell), {"features": size}
    elif config.shared_trunk:
        kind = partial(bind(TrunkActorCritic, engine), modules.trunk(config.hidden), None)
        over = {"features": config.hidden[-1], "hidden": ()}
    network = kind(
        modules.make(own["actor"], decode.size, gain=0.01, head=head, **over),
        modules.make(own["critic"], 1, **over),
        discrete=bool(decode.choices),
        **options,
    )
    network._layout = collector.layout
    if decode.choices and not decode.discrete:
        network._parts = Parts(decode.choices, decode.binary)
    _probe(network, modules, collector, own)
    return network


def acting_modules(network: ActorCritic) -> list[str]:
    return ["actor", *network._beneath]


def is_small(network: ActorCritic) -> bool:
    """Whether rlnn's own acting modules are small, and have no convolutions."""
    weights = [
        x
        for name in acting_modules(network)
        for x in network._runtime.weights(vars(network)[name]).values()
    ]
    return all(x.ndim <= 2 and x.size <= _MOST_ON_HOST for x in weights)


def on_host(network: ActorCritic) -> ActorCritic:
    """The acting modules in NumPy, which runs small ones in less than a framework's call."""
    host, modules = numpy_engine.ENGINE, network._trainable.modules
    copies = {
        name: partial(modules[name].definition, host, network._runtime.weights(modules[name]))
        for name in acting_modules(network)
    }
    return network._with(copies, engine=host)


def _probe(
    network: ActorCritic, modules: Modules, collector: Collector, own: dict[str, Module | None]
) -> None:
    layout, decode = collector.layout, collector.decode
    probe = partial(modules.probe, memory=layout.memory)

    def outputs(rows: Array) -> Array:
        if network._parts is not None:  # These check their own width.
            return network._mode(rows)
        output = network.actor(network._features(rows)[0])
        return (categorical if decode.choices else gaussian)(output, rows)[0]

    if own["cell"] is not None:
        probe("cell", lambda rows: network._features(rows)[1], layout.memory)
    if own["actor"] is not None:
        probe("actor", outputs, decode.size if network._parts is None else len(decode.choices))
    if own["critic"] is not None:
        probe("critic", network.value)


def _require_effect(
    config: PPOConfig, chooses: bool, recurrent: bool, own: dict[str, Module | None]
) -> None:
    """Refuse a setting that these networks would pass over."""
    usual = {setting.name: setting.default for setting in fields(config)}
    idle = {
        "memory_size": not recurrent and "needs network=gru or network=lstm",
        "sequence_length": not recurrent and "needs network=gru or network=lstm",
        "initial_log_std": (chooses or own["actor"] is not None)
        and "needs a Box of actions, and rlnn's own actor",
    }
    for name, why in idle.items():
        if why and getattr(config, name) != usual[name]:
            raise ConfigError(f"{name} {why}")
    if own["cell"] is not None and config.network in _CELLS:
        raise ConfigError(f"network={config.network!r} and your own cell are two cells; drop one")
