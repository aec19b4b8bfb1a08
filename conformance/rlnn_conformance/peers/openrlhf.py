"""OpenRLHF: its real source, loaded without DeepSpeed, Ray, vLLM or flash-attn."""

import sys
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from rlnn_conformance.peers.adapter import Entry, NotAuditable, replaced_modules

_UTILS, _LOSS = "openrlhf.models.utils:", "openrlhf.models.loss:"
_PPO = "openrlhf.trainer.ppo_utils"
_MAKER = f"{_PPO}.experience_maker:RemoteExperienceMaker"
_PACKAGES = ("openrlhf.models", "openrlhf.utils", "openrlhf.trainer", _PPO)
# Named at the top of the modules that hold the maths, which never uses them.
_UNUSED = {
    "deepspeed": (),
    "ray": (),
    "transformers": ("AutoTokenizer",),
    "openrlhf.trainer.ray.launcher": ("RayActorGroup",),
}
_loaded: dict[str, ModuleType] = {}


def _stand_ins() -> dict[str, ModuleType]:
    """Its packages without their `__init__`, and empty modules for what those would pull in."""
    spec = find_spec("openrlhf")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("openrlhf is not a package")
    modules = {"openrlhf": module_from_spec(spec)}
    for name in _PACKAGES:
        modules[name] = ModuleType(name)
        folder = Path(spec.submodule_search_locations[0], *name.split(".")[1:])
        modules[name].__path__ = [str(folder)]
    for name, members in _UNUSED.items():
        modules[name] = ModuleType(name)
        vars(modules[name]).update(dict.fromkeys(members))
    return modules


@cache
def _load(address: str) -> Any:
    """Afterwards, an ordinary import of OpenRLHF is as it would have been."""
    module, _, name = address.partition(":")
    before = set(sys.modules)
    try:
        with replaced_modules(_stand_ins() | _loaded):
            return getattr(import_module(module), name)
    except Exception as error:
        raise NotAuditable(f"{address} did not load ({type(error).__name__}: {error})") from error
    finally:
        for added in set(sys.modules) - before:
            if added.startswith("openrlhf."):
                _loaded[added] = sys.modules.pop(added)


def _maker(real: Any, estimator: str, samples: int = 1) -> Any:
    advantage = SimpleNamespace(estimator=estimator, gamma=1.0, no_std_norm=False)
    args = SimpleNamespace(
        algo=SimpleNamespace(advantage=advantage),
        rollout=SimpleNamespace(n_samples_per_prompt=samples),
        reward=SimpleNamespace(clip_range=None),
    )
    no_kl = _load(f"{_PPO}.kl_controller:FixedKLController")(0.0)
    return real(None, None, None, None, no_kl, SimpleNamespace(args=args), None)


def _by_group(estimator: str, real: Any, *, rewards: Any) -> Any:
    """Each sample is a response of one token."""
    flat = rewards.reshape(-1)
    experience = _load(f"{_PPO}.experience:Experience")(
        rewards=flat,
        index=list(range(len(flat))),
        kl=torch.zeros_like(flat)[:, None],
        action_mask=torch.ones(len(flat), 1, dtype=torch.bool),
    )
    _maker(real, estimator, rewards.shape[-1]).compute_advantages_and_returns([experience])
    return experience.advantages.reshape(rewards.shape)


def _gae(real: Any, *, token_rewards: Any, values: Any, mask: Any, gamma: float, lam: float) -> Any:
    return _maker(real, "gae").get_advantages_and_returns(values, token_rewards, mask, gamma, lam)


def _returns(real: Any, *, token_rewards: Any, mask: Any = None, gamma: float) -> Any:
    return _maker(real, "reinforce").get_cumulative_returns(token_rewards, mask, gamma)


def _totals(denominator: Any) -> dict[str, Any]:
    return {"batch_num_tokens": denominator, "global_batch_size": denominator}


def _aggregate(by_token: bool, real: Any, *, x: Any, mask: Any, denominator: Any = None) -> Any:
    return real(x, mask, by_token, **_totals(denominator))


def _ppo(
    real: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    mask: Any = None,
    clip_eps: float = 0.2,
    clip_eps_high: float | None = None,
    dual_clip: float | None = None,
) -> Any:
    loss = real(clip_eps, clip_eps if clip_eps_high is None else clip_eps_high, dual_clip)
    return loss(log_probs, old_log_probs, advantages, mask)[0]


def _gspo(real: Any, *, log_probs: Any, old_log_probs: Any, advantages: Any, mask: Any) -> Any:
    return real(policy_loss_type="gspo")(log_probs, old_log_probs, advantages, mask)[0]


def _value_loss(
    real: Any, *, values: Any, old_values: Any, returns: Any, mask: Any = None, clip_eps: float
) -> Any:
    return real(clip_eps)(values, old_values, returns, mask)


def _unclipped_value_loss(real: Any, *, values: Any, targets: Any, mask: Any = None) -> Any:
    return real()(values, None, targets, mask)


def _kl(estimator: str, real: Any, *, log_probs: Any, ref_log_probs: Any) -> Any:
    return real(log_probs, ref_log_probs, kl_estimator=estimator)


def _normalize(real: Any, *, x: Any, mask: Any) -> Any:
    return real(x.reshape(1, -1), mask.reshape(1, -1)).reshape(x.shape)


def _log_probs(real: Any, *, logits: Any, token_ids: Any, temperature: float) -> Any:
    with replaced_modules({"flash_attn.ops.triton.cross_entropy": None}):  # It needs a GPU.
        return real(logits, token_ids, temperature)


def _entropy(real: Any, *, logits: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):  # Inductor needs a C++ compiler, and minutes.
        return real(logits)


def _entry(
    address: str, mode: str, spec: str, call: Any, convention: Any = None, note: str = ""
) -> Entry:
    name = "/".join(filter(None, (address.partition(":")[2], mode)))
    return Entry(name, spec, address, call, convention, note=note, load=_load)


_GAPS = ["discounts_across_gaps", "unmasked_outputs"]
# Its command line refuses these estimators with one sample for each prompt.
_GROUPS = {
    "group_norm": [{"eps": 1e-9}, "no_singletons"],
    "dr_grpo": ["dr_grpo", "no_singletons"],
    "rloo": ["leave_one_out", "unscaled", "no_singletons"],
}
_AGGREGATE = _LOSS + "aggregate_loss"

ENTRIES = (
    _entry(_MAKER, "gae", "masked_gae", _gae, ["unwhitened", *_GAPS]),
    _entry(_MAKER, "returns", "rewards_to_go", _returns, _GAPS),
    *(
        _entry(_MAKER, name, "group_advantages", partial(_by_group, name), convention)
        for name, convention in _GROUPS.items()
    ),
    _entry(_AGGREGATE, "token", "aggregate", partial(_aggregate, True)),
    _entry(_AGGREGATE, "sample", "aggregate", partial(_aggregate, False), "row_mean"),
    _entry(_LOSS + "PolicyLoss", "ppo", "ppo_policy_loss", _ppo),
    _entry(_LOSS + "PolicyLoss", "gspo", "policy_loss", _gspo, "gspo"),
    _entry(_LOSS + "ValueLoss", "clipped", "clipped_value_loss", _value_loss),
    _entry(_LOSS + "ValueLoss", "unclipped", "squared_value_loss", _unclipped_value_loss),
    *(
        _entry(
            _UTILS + "compute_approx_kl",
            name,
            "reference_kl_penalty",
            partial(_kl, name),
            [{"estimator": name}, "unreduced", "clamp(kl, -10, 10)"],
        )
        for name in ("k1", "k2", "k3")
    ),
    _entry(_UTILS + "masked_normalize", "", "whiten", _normalize, "eps_as_floor"),
    _entry(_UTILS + "log_probs_from_logits", "", "token_log_probs", _log_probs),
    _entry(_UTILS + "compute_entropy", "", "token_entropy", _entropy),
)
