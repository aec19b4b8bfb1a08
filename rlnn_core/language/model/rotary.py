"""Rotary position embeddings, with each way of stretching them that transformers has."""

import math
from typing import NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.model.architecture import Settings


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]
    """Radians for each position, for each pair of features that turns."""
    magnitude: float = 1.0
    """The features that turn are also multiplied by it."""


def rope_parameters(settings: Settings, layer_kind: str) -> Settings:
    rope = settings.get("rope_parameters") or {}
    own: Settings = rope.get(layer_kind) or rope
    return own


def rotation(settings: Settings, layer_kind: str, features: int) -> Rotation:
    """For sequences within `longest_sequence`, beyond which two kinds change their frequencies."""
    rope = rope_parameters(settings, layer_kind)
    kind = rope.get("rope_type", "default")
    plain = float(rope["rope_theta"]) ** -(np.arange(0, features, 2) / features)
    if kind in ("default", "dynamic"):
        return Rotation(tuple(plain.tolist()))
    trained = rope.get("original_max_position_embeddings") or settings["max_position_embeddings"]
    factor = rope.get("factor") or settings["max_position_embeddings"] / trained
    magnitude = 1.0
    if kind == "linear":
        frequencies = plain / factor
    elif kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((trained * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        frequencies = plain * (kept + (1 - kept) / factor)
    elif kind == "yarn":
        slowed = _yarn_ramp(rope, features, trained)
        frequencies = plain * (1 - slowed + slowed / factor)
        magnitude = rope.get("attention_factor") or _yarn_magnitude(rope, factor)
    elif kind == "longrope":
        frequencies = plain / np.array(rope["short_factor"])
        grown = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        magnitude = rope.get("attention_factor") or grown
    else:
        raise ModelError(f"rlnn has no rotary scaling of type {kind} on this backend; use Torch")
    return Rotation(tuple(frequencies.tolist()), magnitude)


def _yarn_ramp(rope: Settings, features: int, trained: int) -> HostArray:
    """0 for the pairs that turned many times within the trained length, and 1 for the slowest."""

    def pair_that_turns(times: float) -> float:
        return features / 2 * math.log(trained / (2 * math.pi * times), rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, features - 1)
    return np.clip((np.arange(features // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth))
    return 1 + growth
