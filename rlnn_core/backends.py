"""From an engine to the whole API."""

import sys
from importlib import import_module
from types import MethodType, ModuleType

from rlnn_core import api, bound_api
from rlnn_core.arguments.binding import Bound, bind
from rlnn_core.engine import BaseEngine, Engine
from rlnn_core.engine.registry import register_backend
from rlnn_core.errors import ArgumentValueError
from rlnn_core.on_demand import module_hooks
from rlnn_core.runtime.default import with_default_runtime

# Listed here, since importing them would double the time of importing a backend.
_ON_DEMAND = {
    "rlnn_core.bound_learners": (
        *("PPO", "SAC", "TD3", "DQN", "GRPO", "TokenPPO", "GraphLearner", "MRL"),
        *("SFT", "DPO", "RewardModel", "Distill"),
    ),
    "rlnn_core.learner_api": (
        *("PPOConfig", "SACConfig", "TD3Config", "DQNConfig"),
        *("GRPOConfig", "TokenPPOConfig", "LanguageConfig", "LoRAConfig", "EntropyFilterConfig"),
        *("DPOConfig", "DistillConfig", "RewardModelConfig", "SFTConfig"),
        *("MRLConfig", "MRLStage", "MemoryModelConfig"),
        *("MemoryReward", "MemoryRewardConfig", "RewardMode", "RewardTerms"),
    ),
}
_HOMES = {name: home for home, names in _ON_DEMAND.items() for name in names}
_made: dict[int, tuple[Engine, ModuleType]] = {}
"""By the engine's id, since it need not be hashable. Holding it keeps that id its own."""


def backend_api(engine: Engine, *, module: str | None = None) -> ModuleType:
    """A module with every name that `rlnn_torch` exports, bound to `engine`.

    It registers the engine, so that rlnn's functions accept its arrays. An engine with
    `value_and_grad` and no `runtime` gets the default runtime, and so can train.

    In a backend's own package, pass `module=__name__`. The names are then put into that module,
    and its users write `import rlnn_mine as rl`.
    """
    if module is not None and module not in sys.modules:
        raise ArgumentValueError(f"module={module!r} has not been imported; pass module=__name__")
    if module is None and id(engine) in _made:
        _, made = _made[id(engine)]
        register_backend(made.ENGINE)
        return made
    completed = with_default_runtime(register_backend(engine))
    if module is None:  # Listed, so that pickle finds its classes.
        module = f"rlnn_{completed.name}_api"
        sys.modules[module] = ModuleType(module, f"rlnn on {completed.name}.")
    target = sys.modules[module]
    _made.update({id(each): (each, target) for each in (engine, completed)})

    def load(name: str) -> object:
        return _bound(getattr(import_module(_HOMES[name]), name), completed, target)

    names = {name: getattr(api, name) for name in api.__all__}
    names |= {x: _bound(getattr(bound_api, x), completed, target) for x in bound_api.__all__}
    members = vars(target)
    members.update(names, ENGINE=completed, __all__=sorted([*names, *_HOMES, "ENGINE"]))
    members["__getattr__"], members["__dir__"] = module_hooks(members, load)
    return target


def _bound(member: object, engine: BaseEngine, home: ModuleType) -> object:
    if isinstance(member, MethodType):
        return getattr(type(member.__self__)(engine), member.__name__)  # type: ignore[call-arg]
    if not (isinstance(member, type) and issubclass(member, Bound)):
        return member
    own = bind(member, engine)
    if own.__module__ == member.__module__:  # Pickle looks a class up in the module that it names.
        own.__module__ = home.__name__
    return own
