"""What a parameter of someone's own function is called, and what kind of value it takes."""

import dis
import inspect
import re
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["array", "number", "count", "other"]

LAST_VALUE = (
    *("last_value", "last_val", "last_v", "bootstrap_value", "bootstrap", "final_value"),
    *("v_last", "value_last", "last_next_value"),
)
"""Names for the one value that follows a row's last step."""
DONE = ("done", "done_flag", "is_done")
NEWER = {
    "values": ("vpred", "new_value", "value_new"),
    "log_probs": ("new_log_prob", "new_logp", "logp_new", "log_prob_new"),
}
"""Beside one of these, a plain `values` or `log_probs` means the old ones."""

_LOG_PROBS = ("log_prob", "logp", "lp", "per_token_logp", "action_log_prob", "token_log_prob")
_CLIPS = ("eps", "epsilon", "clip", "clip_eps", "clip_range", "clip_ratio", "clip_coef")
_SIDES = ("chosen", "rejected")


def _of_a_completion(*owners: str) -> tuple[str, ...]:
    """Such as `policy_chosen_logps` and `rewards_chosen`."""
    kinds = (*_LOG_PROBS, "reward", "score")
    pairs = [(owner, kind) for owner in owners for kind in kinds]
    return (*owners, *(name for a, b in pairs for name in (f"{a}_{b}", f"{b}_{a}")))


_ALIASES = {
    "mask": (
        *("response_mask", "completion_mask", "loss_mask", "action_mask", "row_mask"),
        *("token_mask", "eos_mask", "valid_mask", "attention_mask", "valid", "m"),
    ),
    "terminated": ("termination", "terminal", "term"),
    "truncated": ("truncation", "timeout", "trunc"),
    "rewards": ("reward", "rew", "score"),
    "token_rewards": ("token_level_reward", "reward"),
    "baselines": ("reward_baseline",),
    "values": (*NEWER["values"], "val"),
    "old_values": ("value_old", "old_v", "old_vpred"),
    "next_values": ("next_state_value", "next_v", "next_val"),
    "advantages": ("adv",),
    "returns": ("target", "ret"),
    "targets": ("return",),
    "token_ids": ("index", "label", "input_id", "token", "target"),
    "group_ids": ("id", "index", "group", "uid", "prompt_id"),
    "gamma": ("discount", "discount_factor"),
    "lam": ("gae_lambda", "lambda", "lmbda", "lambd", "lamda"),
    "clip_eps": (
        *(*_CLIPS, "clip_epsilon", "clip_param", "eps_clip", "clip_range_value", "clip_range_vf"),
        *("value_clip", *(f"{name}_low" for name in _CLIPS)),
    ),
    "clip_eps_high": tuple(f"{name}_high" for name in _CLIPS),
    "dual_clip": ("clip_ratio_c",),
    "kl_coef": ("beta", "kl_beta"),
    "eps": ("epsilon",),
    "delta": ("kappa",),
    **{side: _of_a_completion(side, f"policy_{side}", f"pi_{side}") for side in _SIDES},
    **{f"ref_{side}": _of_a_completion(f"ref_{side}", f"reference_{side}") for side in _SIDES},
    "desirable": ("label", "is_desirable"),
    "center_coef": ("center_rewards_coefficient",),
    "logits": ("student_logit",),
    "teacher_log_probs": tuple(f"teacher_{name}" for name in _LOG_PROBS),
    "lengths": ("completion_length", "response_length"),
    "log_probs": (*_LOG_PROBS, *NEWER["log_probs"]),
    "old_log_probs": tuple(x for name in _LOG_PROBS for x in (f"old_{name}", f"{name}_old")),
    "ref_log_probs": tuple(
        x for name in _LOG_PROBS for x in (f"ref_{name}", f"{name}_ref", f"{name}_base")
    ),
}
# Words in the name of a setting that rlnn's positional parameters never stand for.
_UNRELATED = re.compile(
    r"(^|_)(mode|type|kind|method|reduction|reduce|estimator|config|cfg|dim|axis|device|dtype"
    r"|tau|temperature|beta|len|length|size)($|_)"
)
_STRING_METHODS = ("lower", "upper", "startswith", "endswith")
_COMPARISONS = ("COMPARE_OP", "CONTAINS_OP")


def spellings(name: str, theirs: list[str]) -> list[str]:
    """Those of `theirs` that may mean rlnn's `name`, the likeliest first."""
    return among((name, *_ALIASES.get(name, ())), theirs)


def among(names: tuple[str, ...], theirs: list[str]) -> list[str]:
    """Those of `theirs` that are one of `names`, apart from underscores and a plural."""
    return [other for name in names for other in theirs if _stem(other) == _stem(name)]


def may_stand_for(own: Parameter, other: Parameter, fn: Callable[..., Any]) -> bool:
    """Whether rlnn's `own` may go into `fn`'s `other`, when only their position says so."""
    if _UNRELATED.search(other.name) or _is_used_as_text(other.name, fn):
        return False
    ours, theirs = _kind(own) or "array", _kind(other)
    if theirs is None:
        return other.default is other.empty or ours == "array"
    return theirs == ours != "other"


def _stem(name: str) -> str:
    return "".join(word.removesuffix("s") or word for word in name.lower().split("_"))


def _kind(parameter: Parameter) -> Kind | None:
    """By its default, or else by its annotation. None if neither says."""
    default = parameter.default
    if isinstance(default, float) or (type(default) is int and default in (0, 1)):
        return "number"
    if default is not None and default is not parameter.empty:
        return "count" if type(default) is int else "other"
    annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    words = set(re.findall(r"\w+", annotation))
    if any(re.search("Tensor|[aA]rray", word) for word in words):
        return "array"
    kinds: dict[str, Kind] = {"float": "number", "int": "count"}
    kinds |= dict.fromkeys(("str", "Literal", "bool", "dict", "enum"), "other")
    return next((kind for word, kind in kinds.items() if word in words), None)


def _is_used_as_text(name: str, fn: Callable[..., Any]) -> bool:
    """Whether `fn`'s own code compares this parameter with a string, or calls a string's method."""
    while isinstance(fn, partial):
        fn = fn.func
    body = inspect.unwrap(getattr(fn, "forward", fn))
    code = getattr(body, "__code__", None) or getattr(type(body).__call__, "__code__", None)
    steps = list(dis.get_instructions(code)) if code else []
    for load, operand, use in zip(steps, steps[1:], steps[2:], strict=False):
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
        if not load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) or name not in loaded:
            continue
        values = (
            operand.argval if isinstance(operand.argval, (tuple, frozenset)) else [operand.argval]
        )
        is_text = operand.opname == "LOAD_CONST" and any(isinstance(x, str) for x in values)
        if operand.argval in _STRING_METHODS or (is_text and use.opname in _COMPARISONS):
            return True
    return False
