"""Ways in which a right function may differ from rlnn's, and what a declaration stands for."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import rlnn_core
from rlnn_conformance.blocks import BLOCKS, FUNCTION_OF
from rlnn_conformance.dialect import NONEMPTY_MASK, RETURNS_FIRST, UNMASKED_OUTPUTS, Dialect
from rlnn_conformance.spec import EVERY_ROW, Spec
from rlnn_conformance.specs.advantages import ESTIMATE
from rlnn_core import ArgumentTypeError, ArgumentValueError
from rlnn_core.errors import suggestion
from rlnn_core.presets import PRESETS

Declared: TypeAlias = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None
"""The names of conventions or presets, or the rlnn options that the function behaves like."""


@dataclass(frozen=True)
class Convention:
    name: str
    meaning: str
    options: Mapping[str, Any] = field(default_factory=dict)


_ALL_ROWS = {"reduce": "row_mean", "denominator": EVERY_ROW}
_KNOWN = (
    Convention("ddof=1", "the variance divides by n − 1, not n", {"ddof": 1}),
    Convention("ddof=0", "the variance divides by n, not n − 1", {"ddof": 0}),
    Convention("eps=1e-4", "ε is 1e-4", {"eps": 1e-4}),
    Convention("eps=1e-8", "ε is 1e-8", {"eps": 1e-8}),
    Convention("eps_on_std", "ε is added to the standard deviation", {"eps_on": "std"}),
    Convention("no_half", "the squared error has no ½", {"scale": 1.0}),
    Convention("row_mean", "a row mean, not a token mean", {"reduce": "row_mean"}),
    Convention(
        "row_mean_with_empty_rows", "a row mean that counts empty rows, as TRL's does", _ALL_ROWS
    ),
    Convention("row_sum", "a mean of row sums, not a token mean", {"reduce": "row_sum"}),
    Convention("sum", "a sum, not a token mean", {"reduce": "sum"}),
    Convention("unreduced", "a value for each token, not a token mean", {"reduce": "none"}),
    Convention(
        "unscaled", "advantages are not divided by a spread, as in Dr. GRPO", {"scale": "none"}
    ),
    Convention("batch_scaled", "the spread is the whole batch's", {"scale": "batch"}),
    Convention("leave_one_out", "the baseline is the others' mean", {"baseline": "leave_one_out"}),
    Convention(
        "singleton_keeps_reward", "a group of one keeps its reward", {"singleton": "reward"}
    ),
    Convention("unwhitened", "advantages are not whitened", {"whiten": False}),
    Convention("clip_higher", "DAPO's upper bound of 0.28", {"clip_eps_high": 0.28}),
    Convention("dual_clip", "a dual clip at 3", {"dual_clip": 3.0}),
    Convention("clipped_error_only", "only the clipped error counts", {"pessimistic": False}),
    Convention("k1", "the k1 estimator", {"estimator": "k1"}),
    Convention("k2", "the k2 estimator", {"estimator": "k2"}),
    Convention("k3_ratio", "k3, with a gradient through the ratio", {"estimator": "k3_ratio"}),
    Convention("kl_cap", "each token's KL is capped at 10", {"cap": 10.0}),
    Convention("time_first", "time is the first axis", {"axis": 0}),
    Convention("lam=1", "λ is 1", {"lam": 1.0}),
    Convention("absolute_quantile_error", "δ is 0, which means |u|", {"delta": 0.0}),
    Convention("log_alpha", "the loss is on log α, not α", {"objective": "log_alpha"}),
    Convention("row_advantages", "there is one advantage for each row", {"advantages_per": "row"}),
    Convention(UNMASKED_OUTPUTS, "outputs at masked positions are not 0, and are not compared"),
    Convention(RETURNS_FIRST, "it gives the returns and then the advantages"),
    Convention(NONEMPTY_MASK, "it is never given an empty mask"),
)
CONVENTIONS = {convention.name: convention for convention in _KNOWN}
_MANNERS = (UNMASKED_OUTPUTS, RETURNS_FIRST, NONEMPTY_MASK)
LAYOUTS = ("time_first", "row_advantages", UNMASKED_OUTPUTS, RETURNS_FIRST)
"""The conventions that change how a function is called or read, and so what it gives."""

# What a library's own code does beyond the options in its preset.
_COUNT_EMPTY_ROWS = ("trl", "mlx-lm-lora")
_LEAVE_OUTPUTS_UNMASKED = ("verl", "trl", "tunix")


def defaults_of(spec: Spec) -> Mapping[str, Any]:
    """rlnn's own default for each option of the spec's function or class."""
    return _defaults(spec.name)


@cache
def _defaults(name: str) -> Mapping[str, Any]:
    original = BLOCKS.get(name) or getattr(rlnn_core, name)
    parameters = inspect.signature(original).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def preset_options(preset: str, spec: Spec) -> dict[str, Any]:
    # A class follows the presets of the function that it wraps.
    settings, name = PRESETS[preset].settings, FUNCTION_OF.get(spec.name, spec.name)
    # A peer reduces all its losses alike.
    options = {**settings.get("aggregate", {}), **settings.get(name, {})}
    if preset in _COUNT_EMPTY_ROWS and options.get("reduce") == "row_mean":
        options |= _ALL_ROWS
    if "surrogate" in options:
        options["surrogate"] = (
            type(options["surrogate"]).__name__,
            dict(vars(options["surrogate"])),
        )
    return {option: value for option, value in options.items() if option in defaults_of(spec)}


def listed(declared: Declared) -> list[str | Mapping[str, Any]]:
    if declared is None or isinstance(declared, (str, Mapping)):
        return [] if declared is None else [declared]
    if not isinstance(declared, Iterable) or not all(
        isinstance(item, (str, Mapping)) for item in declared
    ):
        raise ArgumentTypeError(
            f"convention must be a name, a dict of options, or a list of those, got {declared!r}"
        )
    return list(declared)


def resolve(declared: Declared, spec: Spec) -> Dialect:
    """What `declared` stands for. Of two that set one option, the later wins."""
    items = listed(declared)
    options: dict[str, Any] = {}
    for item in items:
        if isinstance(item, Mapping):
            options |= item
        elif item in PRESETS:
            options |= preset_options(item, spec)
        elif item in CONVENTIONS:
            options |= CONVENTIONS[item].options
        else:
            hint = suggestion(str(item), [*CONVENTIONS, *PRESETS])
            raise ArgumentValueError(f"unknown convention {item!r}; {hint}")
    known = [*defaults_of(spec), *(name for case in spec.samples[:1] for name in case)]
    if unknown := [name for name in options if name not in known]:
        raise ArgumentValueError(f"convention sets {unknown[0]!r}, which {spec.name} does not have")
    if RETURNS_FIRST in items and spec.outputs != ESTIMATE:
        raise ArgumentValueError(f"convention {RETURNS_FIRST!r} does not fit {spec.name}'s outputs")
    by_row = str(options.get("reduce")).startswith("row") and "denominator" in known
    if by_row and any(preset in items for preset in _COUNT_EMPTY_ROWS):
        options.setdefault("denominator", EVERY_ROW)
    manners = {name for name in _MANNERS if name in items}
    if any(preset in items for preset in _LEAVE_OUTPUTS_UNMASKED):
        manners.add(UNMASKED_OUTPUTS)
    return Dialect(options, frozenset(manners))


def bearing_on(spec: Spec) -> list[Convention]:
    """The conventions that could change what is expected of `spec`."""
    defaults = defaults_of(spec)
    manners = {UNMASKED_OUTPUTS: "mask" in spec.traits, RETURNS_FIRST: spec.outputs == ESTIMATE}

    def bears(convention: Convention) -> bool:
        if not convention.options:
            return manners.get(convention.name, False)
        return all(
            name in defaults
            and value != defaults[name]
            and (
                defaults[name] is None or isinstance(value, str) == isinstance(defaults[name], str)
            )
            for name, value in convention.options.items()
        )

    return [convention for convention in _KNOWN if bears(convention)]


def describe(names: Sequence[str], spec: Spec) -> list[str]:
    """A line for each convention or preset, with what it means."""
    return [f"  {name}: {_meaning(name, spec)}" for name in names]


def _meaning(name: str, spec: Spec) -> str:
    if name in PRESETS:
        return f"the settings of the preset {name} {PRESETS[name].version}"
    convention = CONVENTIONS[name]
    having = [
        preset
        for preset in PRESETS
        if convention.options and convention.options.items() <= preset_options(preset, spec).items()
    ]
    presets = f" (as in the preset{'s' * (len(having) > 1)} {', '.join(having)})" if having else ""
    return convention.meaning + presets
