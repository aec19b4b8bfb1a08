"""Calling someone's own function with the arguments of rlnn's, as far as it takes them."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from rlnn_conformance.foreign import parameters
from rlnn_core import ArgumentTypeError, ArgumentValueError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Translation:
    """Matches parameters by `names`, by name, by a common alias, and lastly by position."""

    def __init__(
        self, original: Callable[..., Any], fn: Callable[..., Any], names: Mapping[str, str]
    ) -> None:
        self._fn = fn
        ours, theirs = inspect.signature(original).parameters, inspect.signature(fn).parameters
        kinds = {each.kind for each in theirs.values()}
        named = {name: each for name, each in theirs.items() if each.kind not in _VARIADIC}
        slots = [each for each in named.values() if each.kind in _POSITIONAL]
        self._order = list(ours)
        self._defaults = {k: p.default for k, p in ours.items() if p.default is not p.empty}
        self._names = matched = _match(ours, named, slots, names, fn)
        self.takes_last_value = "values" in ours and (
            "last_value" in names or _is_last_value(matched)
        )
        """Whether it takes only the value that follows each row's last step."""
        free = [name for name in ours if name not in matched]
        self._starred = [
            name
            for name in free
            if Parameter.VAR_POSITIONAL in kinds
            and ours[name].kind in _POSITIONAL
            and self._order.index(name) >= len(slots)
        ]
        if Parameter.VAR_KEYWORD in kinds:
            self._names = matched | {name: name for name in free if name not in self._starred}
        by_position = self._starred or Parameter.POSITIONAL_ONLY in kinds
        self._slots = slots if by_position else []

        self.lacks = tuple(k for k in ours if k not in self._names and k not in self._starred)
        """rlnn's arguments that it does not take."""
        optional = {k: named[name].default for k, name in matched.items() if k in self._defaults}
        self.insists_on = tuple(k for k, default in optional.items() if default is Parameter.empty)
        """Those that rlnn's function can go without, and it cannot."""
        self.stand_ins = {k: self._defaults[k] for k in optional if self._defaults[k] is not None}
        """What it gets for an option that a case leaves out, since its own default may differ."""
        self.upper_clip_follows = optional.get("clip_eps_high") is not None
        """Whether it must be told that the upper bound is the lower one, where a case sets none."""
        spare = [name for name in named if name not in matched.values()]
        self.notes = [
            f"Its {name} was given rlnn's {k}." for k, name in matched.items() if name != k
        ]
        self.notes += [
            f"Its {name} matches nothing of rlnn's, and was never set." for name in spare
        ]
        unmet = [k for k in self.lacks if k not in self._defaults]
        unmet += [name for name in spare if named[name].default is Parameter.empty]
        if unmet:
            raise ArgumentTypeError(
                f"fn{inspect.signature(fn)} cannot be called like {original.__name__}: nothing "
                f"matches {', '.join(unmet)}; pass names={{rlnn's name: its own}}, fix a setting "
                "with functools.partial, or wrap it"
            )

    def __call__(self, *leading: Any, **case: Any) -> Any:
        absent = dict.fromkeys(self.insists_on)
        case = absent | self.stand_ins | dict(zip(self._order, leading, strict=False)) | case
        if self.upper_clip_follows and case.get("clip_eps_high") is None:
            case["clip_eps_high"] = case.get("clip_eps", self._defaults["clip_eps"])
        keywords = {self._names[k]: value for k, value in case.items() if k in self._names}
        positional = [keywords.pop(slot.name, slot.default) for slot in self._slots]
        last = max((i for i, name in enumerate(self._starred) if name in case), default=-1)
        positional += [case.get(k, self._defaults.get(k)) for k in self._starred[: last + 1]]
        return self._fn(*positional, **keywords)


def _is_last_value(matched: Mapping[str, str]) -> bool:
    name, flag = matched.get("next_values", ""), matched.get("terminated", "")
    # CleanRL's `next_value` stands beside `dones`. Beside other flags it is one for each step.
    beside_dones = name == "next_value" and parameters.among(parameters.DONE, [flag])
    return bool(beside_dones or parameters.among(parameters.LAST_VALUE, [name]))


def _match(
    ours: Mapping[str, Parameter],
    theirs: Mapping[str, Parameter],
    slots: list[Parameter],
    names: Mapping[str, str],
    fn: Callable[..., Any],
) -> dict[str, str]:
    bootstraps = {"values", "next_values"} <= ours.keys()
    known = [*ours, *["last_value"] * bootstraps]
    for own, other in names.items():
        if own not in known or other not in theirs:
            raise ArgumentValueError(
                f"names maps {own!r} to {other!r}, but must map one of {known} to one of "
                f"{list(theirs)}"
            )
    matched = {"next_values" if own == "last_value" else own: x for own, x in names.items()}
    others = list(theirs)

    def offer(own: str, candidates: list[str]) -> None:
        for other in candidates:
            if own not in matched and other in theirs and other not in matched.values():
                matched[own] = other

    for name, newer in parameters.NEWER.items():
        if f"old_{name}" in ours and not parameters.spellings(f"old_{name}", others):
            offer(name, parameters.among(newer, others))
            if name in matched:
                offer(f"old_{name}", parameters.spellings(name, others))
    for name in ours:
        offer(name, [name])
    for name in ours:
        offer(name, parameters.spellings(name, others))
    if bootstraps:
        offer("next_values", last := parameters.among(parameters.LAST_VALUE, others))
        # With one value to bootstrap from, an end within a row can only be a termination.
        one_value = last or "last_value" in names or "next_value" in theirs
        if one_value and "truncated" not in matched:
            offer("terminated", parameters.among(parameters.DONE, others))
    for parameter, slot in zip(ours.values(), slots, strict=False):
        if parameter.kind in _POSITIONAL and parameters.may_stand_for(parameter, slot, fn):
            offer(parameter.name, [slot.name])
    return matched
