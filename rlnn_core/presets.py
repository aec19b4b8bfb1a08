"""Settings under which rlnn gives another library's numbers: its conventions, not its faults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlnn_core.arguments import checks
from rlnn_core.errors import ArgumentValueError, suggestion
from rlnn_core.maths.surrogates import RatioClip


@dataclass(frozen=True)
class Preset:
    """The settings under which rlnn gives the numbers of the library `name`, at its `version`.

    `settings` maps an rlnn function or class, by name, to its keyword arguments. Index the preset
    for a copy of them, or print it for a table.

    >>> preset("trl")["group_advantages"]
    {'ddof': 1, 'eps': 0.0001, 'singleton': 'zero'}
    """

    name: str
    version: str
    settings: Mapping[str, Mapping[str, Any]]

    def __getitem__(self, name: str) -> dict[str, Any]:
        if name not in self.settings:
            raise ArgumentValueError(
                f"preset {self.name} has nothing for {name!r}; {suggestion(name, self.settings)}"
            )
        return dict(self.settings[name])

    def __repr__(self) -> str:
        return f"<rlnn preset for {self.name} {self.version}: {', '.join(self.settings)}>"

    def __str__(self) -> str:
        rows = [(key, repr(value)) for key, value in self._flat().items()]
        return _table(("setting", f"{self.name} {self.version}"), rows)

    def diff(self, other: "Preset") -> str:
        """A table of the settings in which the two differ, for the pieces that both have."""
        shared = self.settings.keys() & other.settings.keys()
        ours, theirs = self._flat(), other._flat()
        rows = [
            (
                key,
                *(repr(side[key]) if key in side else "rlnn's default" for side in (ours, theirs)),
            )
            for key in {**ours, **theirs}
            if key.partition(".")[0] in shared and ours.get(key) != theirs.get(key)
        ]
        titles = (f"{each.name} {each.version}" for each in (self, other))
        return _table(("setting", *titles), sorted(rows))

    def _flat(self) -> dict[str, object]:
        return {
            f"{name}.{option}": value
            for name, options in self.settings.items()
            for option, value in options.items()
        }


def preset(name: str) -> Preset:
    """One of `trl`, `verl`, `sb3`, `cleanrl`, `rlax`, `tunix` and `mlx-lm-lora`."""
    checks.choice("name", name, tuple(PRESETS))
    return PRESETS[name]


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]] | list[tuple[str, str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _policy(
    clip: RatioClip, reduce: str, kl_coef: float, kl_estimator: str, kl_cap: float | None = None
) -> dict[str, object]:
    kl = {"kl_coef": kl_coef, "kl_estimator": kl_estimator, "kl_cap": kl_cap}
    return {"surrogate": clip, "reduce": reduce, **kl}


_PPO = {"surrogate": RatioClip(0.2), "reduce": "token_mean"}
_STD_PLUS_EPS = {"ddof": 1, "eps": 1e-8, "eps_on": "std"}
_UNBIASED = {"ddof": 1, "eps": 1e-8, "eps_on": "variance"}

_ALL = (
    Preset(
        "trl",
        "1.20.0",
        {
            "group_advantages": {"ddof": 1, "eps": 1e-4, "singleton": "zero"},
            "multi_reward_advantages": {"scale": "batch", "ddof": 1, "eps": 1e-4},
            "aggregate": {"reduce": "token_mean"},
            "policy_loss": _policy(RatioClip(0.2), "token_mean", 0.0, "k3_ratio"),
            "reference_kl_penalty": {"estimator": "k3_ratio", "cap": None, "reduce": "token_mean"},
            "kl_shaped_rewards": {"kl_coef": 0.05, "estimator": "k1"},
            "sampler_weights": {"level": "row", "high": 3.0, "outside": "zero"},
            "CISPO": {"min_ratio": 0.0, "max_ratio": 5.0},
            "SAPO": {"tau_pos": 1.0, "tau_neg": 1.05},
            "LogRatioClip": {"clip_eps": 0.4},
            "SteppedEntropy": {"target": 0.2, "step_size": 0.005},
            "dpo_loss": {"beta": 0.1, "label_smoothing": 0.0},
            "ipo_loss": {"beta": 0.1},
            "simpo_loss": {"beta": 0.1, "margin": 0.5},
            "kto_loss": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
            "bradley_terry_loss": {"center_coef": 0.0},
            "distillation_loss": {"divergence": "reverse_kl", "temperature": 1.0},
            "overlong_penalty": {"coef": 1.0, "capped": True},
        },
    ),
    Preset(
        "verl",
        "0.9.1",
        {
            "group_advantages": {"ddof": 1, "eps": 1e-6, "singleton": "reward"},
            "multi_reward_advantages": {"scale": "none", "ddof": 1, "eps": 1e-6},
            "masked_gae": {"gamma": 1.0, "lam": 1.0, "whiten": True, "ddof": 1},
            "reinforce_pp_advantages": {"gamma": 1.0, "ddof": 1},
            "whiten": _UNBIASED,
            "aggregate": {"reduce": "token_mean"},
            "policy_loss": _policy(RatioClip(0.2, dual_clip=3.0), "token_mean", 0.0, "k3", 10.0),
            "ppo_policy_loss": {"dual_clip": 3.0, "reduce": "token_mean"},
            "clipped_value_loss": {"clip_eps": 0.5, "scale": 0.5, "pessimistic": True},
            "reference_kl_penalty": {"estimator": "k3", "cap": 10.0, "reduce": "token_mean"},
            "kl_shaped_rewards": {"kl_coef": 0.001, "estimator": "k1"},
            "sampler_weights": {"level": "token", "high": 2.0, "outside": "clip"},
            "CISPO": {"min_ratio": 0.8, "max_ratio": 1.2},
            "SAPO": {"tau_pos": 1.0, "tau_neg": 1.05},
            "LogRatioClip": {"clip_eps": 0.2},
            "ProportionalKL": {"initial": 0.001, "target": 0.1, "horizon": 10_000},
            "overlong_penalty": {"capped": False},
        },
    ),
    Preset(
        "sb3",
        "2.9.2",
        {
            "gae": {"gamma": 0.99, "lam": 0.95, "axis": 0},
            "whiten": _STD_PLUS_EPS,
            "policy_loss": _PPO,
            "squared_value_loss": {"scale": 1.0},
            "clipped_value_loss": {"scale": 1.0, "pessimistic": False},
            "huber_value_loss": {"delta": 1.0},
            "EntropyTuner": {"objective": "log_alpha"},
        },
    ),
    Preset(
        "cleanrl",
        "2.0.0b1",
        {
            "gae": {"gamma": 0.99, "lam": 0.95, "axis": 0},
            "whiten": _STD_PLUS_EPS,
            "policy_loss": _PPO,
            "squared_value_loss": {"scale": 0.5},
            "clipped_value_loss": {"clip_eps": 0.2, "scale": 0.5, "pessimistic": True},
            "EntropyTuner": {"objective": "alpha"},
            "discrete_target_entropy": {"fraction": 0.89},
        },
    ),
    Preset(
        "rlax",
        "0.1.9",
        {
            "gae": {"axis": 0},
            "lambda_returns": {"lam": 1.0, "axis": 0},
            "n_step_returns": {"axis": 0},
            "vtrace": {"lam": 1.0, "rho_max": 1.0, "c_max": 1.0, "pg_rho_max": 1.0, "axis": 0},
            "policy_loss": _PPO,
            "squared_value_loss": {"scale": 0.5},
            "quantile_value_loss": {"delta": 0.0},
        },
    ),
    Preset(
        "tunix",
        "0.1.7",
        {
            "group_advantages": {"ddof": 1, "eps": 1e-6, "singleton": "zero"},
            "masked_gae": {"gamma": 1.0, "lam": 0.95, "whiten": True, "ddof": 1},
            "whiten": _UNBIASED,
            "aggregate": {"reduce": "row_mean"},
            "policy_loss": _policy(RatioClip(0.2), "row_mean", 0.04, "k1"),
            "clipped_value_loss": {"clip_eps": 0.2, "scale": 0.5, "pessimistic": True},
            "reference_kl_penalty": {"estimator": "k1", "cap": None, "reduce": "row_mean"},
            "kl_shaped_rewards": {"kl_coef": 0.04, "estimator": "k3"},
            "sampler_weights": {"level": "token", "high": 2.0, "outside": "clip"},
            "distillation_loss": {
                "divergence": "forward_kl",
                "temperature": 2.0,
                "rescale": True,
                "reduce": "token_mean",
            },
        },
    ),
    Preset(
        "mlx-lm-lora",
        "5.10.2",
        {
            "group_advantages": {"ddof": 0, "eps": 1e-4, "singleton": "zero"},
            "aggregate": {"reduce": "row_mean"},
            "policy_loss": _policy(RatioClip(1e-4), "row_mean", 0.1, "k3"),
            "reference_kl_penalty": {"estimator": "k3", "cap": None, "reduce": "row_mean"},
        },
    ),
)
PRESETS = {each.name: each for each in _ALL}
