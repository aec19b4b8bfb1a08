"""Where each module of an earlier release is now.

A pickle names the module of every class in it, so those names must go on importing.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "rlnn_conformance.report": "rlnn_conformance.running.report",
    "rlnn_core.blocks.bound": "rlnn_core.arguments.binding",
    "rlnn_core.call": "rlnn_core.arguments.call",
    "rlnn_core.checks": "rlnn_core.arguments.checks",
    "rlnn_core.data.collector": "rlnn_core.control.experience.collector",
    "rlnn_core.data.copies": "rlnn_core.control.envs.vector",
    "rlnn_core.data.normalizers": "rlnn_core.control.experience.normalizers",
    "rlnn_core.data.priorities": "rlnn_core.control.experience.priorities",
    "rlnn_core.data.replay": "rlnn_core.control.experience.replay",
    "rlnn_core.data.rollout": "rlnn_core.control.experience.rollout",
    "rlnn_core.data.sharded_envs": "rlnn_core.control.envs.sharded",
    "rlnn_core.data.spaces": "rlnn_core.control.envs.observations",
    "rlnn_core.learners.configs": "rlnn_core.config.control",
    "rlnn_core.learners.dqn": "rlnn_core.control.dqn",
    "rlnn_core.learners.env_learner": "rlnn_core.control.env_learner",
    "rlnn_core.learners.graph_learner": "rlnn_core.language.graph_learner",
    "rlnn_core.learners.grpo": "rlnn_core.language.grpo",
    "rlnn_core.learners.language_learner": "rlnn_core.language.language_learner",
    "rlnn_core.learners.learner": "rlnn_core.learner",
    "rlnn_core.learners.modules": "rlnn_core.control.networks.default_modules",
    "rlnn_core.learners.mrl": "rlnn_core.memory_rl.mrl",
    "rlnn_core.learners.ppo": "rlnn_core.control.ppo",
    "rlnn_core.learners.replay_learner": "rlnn_core.control.replay_learner",
    "rlnn_core.learners.sac": "rlnn_core.control.sac",
    "rlnn_core.learners.td3": "rlnn_core.control.td3",
    "rlnn_core.learners.token_ppo": "rlnn_core.language.token_ppo",
    "rlnn_core.lm.packing": "rlnn_core.language.model.packing",
    "rlnn_core.lm.protocols": "rlnn_core.language.protocols",
    "rlnn_core.lm.records": "rlnn_core.language.episodes",
    "rlnn_core.lm.replica": "rlnn_core.language.model.forward",
    "rlnn_core.lm.role": "rlnn_core.language.model.policy",
    "rlnn_core.lm.tokenizer": "rlnn_core.language.model.tokenizer",
    "rlnn_core.memory.actor": "rlnn_core.memory_rl.actor",
    "rlnn_core.memory.batches": "rlnn_core.memory_rl.batches",
    "rlnn_core.memory.collection": "rlnn_core.memory_rl.collection",
    "rlnn_core.memory.conversations": "rlnn_core.memory_rl.conversations",
    "rlnn_core.memory.curriculum": "rlnn_core.memory_rl.curriculum",
    "rlnn_core.memory.factories": "rlnn_core.memory_rl.factories",
    "rlnn_core.memory.freezing": "rlnn_core.memory_rl.freezing",
    "rlnn_core.memory.layers": "rlnn_core.memory_rl.layers",
    "rlnn_core.memory.protocols": "rlnn_core.memory_rl.protocols",
    "rlnn_core.memory.reference_model": "rlnn_core.memory_rl.reference_model",
    "rlnn_core.memory.reward": "rlnn_core.memory_rl.reward",
    "rlnn_core.memory.short_term": "rlnn_core.memory_rl.short_term",
    "rlnn_core.memory.tokenizers": "rlnn_core.memory_rl.tokenizers",
    "rlnn_core.memory.update": "rlnn_core.memory_rl.update",
    "rlnn_core.networks.actor_critic": "rlnn_core.control.networks.actor_critic",
    "rlnn_core.networks.actors": "rlnn_core.control.networks.actors",
    "rlnn_core.networks.critics": "rlnn_core.control.networks.critics",
    "rlnn_core.networks.factories": "rlnn_core.control.networks.factories",
    "rlnn_core.networks.network": "rlnn_core.control.networks.network",
    "rlnn_core.networks.protocols": "rlnn_core.control.networks.protocols",
    "rlnn_core.nn.memory_norms": "rlnn_core.memory_rl.norms",
    "rlnn_core.numpy_engine": "rlnn_core.engine.numpy_engine",
    "rlnn_core.registry": "rlnn_core.engine.registry",
    "rlnn_core.text.examples": "rlnn_core.language.data.examples",
    "rlnn_core.text.own_rewards": "rlnn_core.language.rewards.functions",
    "rlnn_core.text.plan": "rlnn_core.language.data.schedule",
    "rlnn_core.text.rewards": "rlnn_core.language.rewards.weighted",
    "rlnn_core.text.tables": "rlnn_core.language.data.tables",
    "rlnn_core.text.task": "rlnn_core.language.data.task",
    "rlnn_core.train.env_config": "rlnn_core.config.env_run",
    "rlnn_core.value_checks": "rlnn_core.arguments.value_checks",
    "rlnn_jax.decoder": "rlnn_jax.language.decoder",
    "rlnn_jax.language_model": "rlnn_jax.language.model",
    "rlnn_mlx.language_model": "rlnn_mlx.language.model",
    "rlnn_torch.language_model": "rlnn_torch.language.model",
    "rlnn_jax.bindings": "rlnn_jax",
    "rlnn_jax.learners": "rlnn_jax",
    "rlnn_mlx.bindings": "rlnn_mlx",
    "rlnn_mlx.learners": "rlnn_mlx",
    "rlnn_torch.bindings": "rlnn_torch",
    "rlnn_torch.learners": "rlnn_torch",
}
RENAMED = {
    "rlnn_core.data.copies": {"Copies": "SyncEnvs"},
    "rlnn_core.lm.records": {"Prompt": "TokenizedPrompt", "Reply": "Episode"},
}
"""The classes of those modules that have another name too."""
_PACKAGES = {name.rpartition(".")[0] for name in MOVED if name.count(".") > 1}


class _Importer:
    """It comes last, and so is asked only for a module that no folder has."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in MOVED or name in _PACKAGES:
            return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            home = sys.modules[module.__name__] = import_module(MOVED[module.__name__])
            for old, new in RENAMED.get(module.__name__, {}).items():
                setattr(home, old, getattr(home, new))


def keep_old_names_importable() -> None:
    sys.meta_path.append(_Importer())
