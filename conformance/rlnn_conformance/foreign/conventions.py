"""Ways in which a right function may differ from rlnn's, and what a declaration stands for."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeAlias

import rlnn_core
from rlnn_conformance.blocks import BLOCKS, FUNCTION_OF
from rlnn_conformance.foreign import bounds, variants
from rlnn_conformance.foreign.dialect import (
    FINITE_LOGITS,
    NO_SINGLETONS,
    NONEMPTY_MASK,
    RETURNS_FIRST,
    UNMASKED_OUTPUTS,
    Dialect,
)
from rlnn_conformance.spec import EVERY_ROW, Spec
from rlnn_conformance.specs.advantages import ESTIMATE
from rlnn_core import ArgumentTypeError, ArgumentValueError
from rlnn_core.errors import suggestion
from rlnn_core.presets import PRESETS

Declared: TypeAlias = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None
"""The names of conventions or presets, bounds, or the rlnn options that it behaves like."""


@dataclass(frozen=True)
class Convention:
    name: str
    meaning: str
    options: Mapping[str, Any] = field(default_factory=dict)
    usually: Mapping[str, Any] = field(default_factory=dict)
    """Options that another convention may set otherwise."""
    only_for: tuple[str, ...] = ()
    """The specs that it fits, where its options do not say."""


DR_GRPO, WHITENED = "dr_grpo", "whitened"
_ACROSS_GAPS, _EPS_AS_FLOOR = "discounts_across_gaps", "eps_as_floor"
_DR_GRPO_WITH_LENGTH = re.compile(DR_GRPO + r"\(([1-9]\d*)\)")
_EPS_IN_LOG = {"eps_in_log=1e-6": 1e-6, "eps_in_log=1e-8": 1e-8}
_PPO = ("ppo_policy_loss", "ClippedPolicyLoss")
_SURROGATES = (*_PPO, "policy_loss", "SurrogateLoss")
_BY_ROW = {"reduce": "row_mean"}
_ALL_ROWS = {"reduce": "row_mean", "denominator": EVERY_ROW}
_KNOWN = (
    Convention("ddof=1", "the variance divides by n − 1, not n", {"ddof": 1}),
    Convention("ddof=0", "the variance divides by n, not n − 1", {"ddof": 0}),
    Convention("eps=1e-4", "ε is 1e-4", {"eps": 1e-4}),
    Convention("eps=1e-8", "ε is 1e-8", {"eps": 1e-8}),
    Convention("eps_on_std", "ε is added to the standard deviation", {"eps_on": "std"}),
    Convention(_EPS_AS_FLOOR, "ε is the spread's floor, and is not added", only_for=("whiten",)),
    Convention(
        "gspo",
        "GSPO: one ratio for each row, and a row mean",
        {"ratio": "row"},
        _BY_ROW,
        _SURROGATES,
    ),
    Convention(
        "gspo_token",
        "GSPO's ratio with each token's own gradient, and a row mean",
        {"ratio": "row_token"},
        _BY_ROW,
        _SURROGATES,
    ),
    Convention(
        "sapo",
        "SAPO: a soft gate in place of the clip, and a row mean",
        {"surrogate": ("SAPO", {})},
        _BY_ROW,
        _SURROGATES,
    ),
    Convention("token_mean", "a token mean", {"reduce": "token_mean"}),
    Convention(
        DR_GRPO,
        "Dr. GRPO: the sum over the rows × a fixed length, by default the padded one",
        {"reduce": "row_sum", "denominator": EVERY_ROW},
    ),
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
    Convention(WHITENED, "advantages are whitened", only_for=("gae", "GAE")),
    Convention(
        _ACROSS_GAPS,
        "a masked token is a step like any other, whose reward and value are 0",
        only_for=("masked_gae", "rewards_to_go"),
    ),
    Convention("clip_higher", "DAPO's upper bound of 0.28", {"clip_eps_high": 0.28}),
    Convention("dual_clip", "a dual clip at 3", {"dual_clip": 3.0}),
    Convention("clipped_error_only", "only the clipped error counts", {"pessimistic": False}),
    Convention("k1", "the k1 estimator", {"estimator": "k1"}),
    Convention("k2", "the k2 estimator", {"estimator": "k2"}),
    Convention("k3_ratio", "k3, with a gradient through the ratio", {"estimator": "k3_ratio"}),
    Convention("kl_cap", "each token's KL is capped at 10", {"cap": 10.0}),
    Convention("forward_kl", "the divergence is KL(teacher‖student)", {"divergence": "forward_kl"}),
    Convention("jsd", "the divergence is Jensen and Shannon's", {"divergence": "jsd"}),
    Convention("rescaled", "the loss is multiplied by the temperature squared", {"rescale": True}),
    Convention("robust", "label_smoothing gives robust DPO", {"robust": True}),
    Convention("odds_only", "ORPO's loss has no NLL term", {"nll_weight": 0.0}),
    Convention("uncapped", "the penalty goes on falling beyond the limit", {"capped": False}),
    Convention("time_first", "time is the first axis", {"axis": 0}),
    Convention("lam=1", "λ is 1", {"lam": 1.0}),
    Convention("absolute_quantile_error", "δ is 0, which means |u|", {"delta": 0.0}),
    *(
        Convention(
            name,
            f"{eps:g} is added to a probability, or to tanh's slope, before its log",
            only_for=("categorical_value_loss", "TanhGaussian"),
        )
        for name, eps in _EPS_IN_LOG.items()
    ),
    Convention("log_alpha", "the loss is on log α, not α", {"objective": "log_alpha"}),
    Convention("row_advantages", "there is one advantage for each row", {"advantages_per": "row"}),
    Convention(UNMASKED_OUTPUTS, "outputs at masked positions are not 0, and are not compared"),
    Convention(RETURNS_FIRST, "it gives the returns and then the advantages"),
    Convention(NONEMPTY_MASK, "it is never given an empty mask"),
    Convention(NO_SINGLETONS, "it is never given a lone value, or a group of one"),
    Convention(FINITE_LOGITS, "it is never given a logit of −inf"),
)
CONVENTIONS = {convention.name: convention for convention in _KNOWN}
_MANNERS = (UNMASKED_OUTPUTS, RETURNS_FIRST, NONEMPTY_MASK, NO_SINGLETONS, FINITE_LOGITS)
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
    usually: dict[str, Any] = {}
    for item in items:
        if isinstance(item, Mapping):
            options |= item
        elif item in PRESETS:
            options |= preset_options(item, spec)
        elif not bounds.is_bound(item):
            convention = _called(item, spec)
            options = {k: x for k, x in options.items() if k not in convention.usually}
            options |= convention.options
            usually |= convention.usually
    options = usually | options
    changes, waives = _variants([x for x in items if isinstance(x, str)], options, spec)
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
    return Dialect(options, frozenset(manners), changes, waives)


def _called(name: str, spec: Spec) -> Convention:
    if name == DR_GRPO and "baseline" in defaults_of(spec):  # Its other half.
        return CONVENTIONS["unscaled"]
    convention = CONVENTIONS.get(DR_GRPO if _DR_GRPO_WITH_LENGTH.fullmatch(name) else name)
    if convention is None:
        hint = suggestion(str(name), [*CONVENTIONS, *PRESETS])
        raise ArgumentValueError(f"unknown convention {name!r}; {hint}")
    if convention.only_for and spec.name not in convention.only_for:
        raise ArgumentValueError(
            f"convention {name!r} is for {', '.join(convention.only_for)}, and not {spec.name}"
        )
    return convention


def _variants(
    names: list[str], options: dict[str, Any], spec: Spec
) -> tuple[tuple[variants.Variant, ...], frozenset[str]]:
    """The changes to the formula, and the promises they break. They take their `options` away."""

    def taken(*keys: str) -> dict[str, Any]:
        return {key: options.pop(key) for key in keys if key in options}

    found: list[variants.Variant] = []
    padding_counts = _ACROSS_GAPS in names
    if spec.name in _PPO and (axes := taken("ratio", "surrogate")):
        found.append(partial(variants.any_surrogate, axes))
    if _ACROSS_GAPS in names:
        found.append(variants.across_gaps)
    if _EPS_AS_FLOOR in names:
        found.append(variants.eps_as_floor)
    found += [partial(variants.eps_in_log, _EPS_IN_LOG[x]) for x in names if x in _EPS_IN_LOG]
    if WHITENED in names:
        found.append(partial(variants.whitened, taken("ddof", "eps", "eps_on")))
    for name in names:
        if bounds.is_bound(name):
            found.append(bounds.parse(name, spec))
        elif length := _DR_GRPO_WITH_LENGTH.fullmatch(name):
            found.append(partial(variants.over_a_length, int(length[1])))
        elif name == DR_GRPO and "reduce" in defaults_of(spec):
            found.append(partial(variants.over_a_length, None))
            padding_counts = True
    waives = ["extra_padding_changes_nothing"] * padding_counts
    waives += ["nan_stays_in_its_episode"] * (WHITENED in names)
    return tuple(found), frozenset(waives)


def bearing_on(spec: Spec) -> list[Convention]:
    """The conventions that could change what is expected of `spec`."""
    defaults = defaults_of(spec)
    manners = {UNMASKED_OUTPUTS: "mask" in spec.traits, RETURNS_FIRST: spec.outputs == ESTIMATE}

    def bears(convention: Convention) -> bool:
        if convention.name == "token_mean":  # Beside GSPO or SAPO.
            return spec.name in _SURROGATES
        if convention.only_for:
            return spec.name in convention.only_for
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
    if bounds.is_bound(name):
        return bounds.parse(name, spec).meaning
    convention = _called(name, spec)
    having = [
        preset
        for preset in PRESETS
        if convention.options and convention.options.items() <= preset_options(preset, spec).items()
    ]
    presets = f" (as in the preset{'s' * (len(having) > 1)} {', '.join(having)})" if having else ""
    return convention.meaning + presets
