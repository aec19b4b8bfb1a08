"""Memory norms and the write to a memory, one slot at a time; and BLEU."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rlnn_conformance.oracle.tables import Index, Table, fill

Weights = Mapping[str, Table]


def bleu(
    token_ids: Table,
    reference_ids: Table,
    mask: Table | None = None,
    reference_mask: Table | None = None,
    weights: Sequence[float] = (0.5, 0.5),
    smooth: bool = False,
) -> Table:
    def score(at: Index) -> float:
        own = [x for t, x in enumerate(token_ids[at]) if mask is None or mask[at][t]]
        theirs = [
            x
            for t, x in enumerate(reference_ids[at])
            if reference_mask is None or reference_mask[at][t]
        ]
        if not set(own) & set(theirs):
            return 0.0
        product, misses = min(1.0, math.exp(1 - len(theirs) / len(own))), 0
        for n, weight in enumerate(weights, 1):
            share = sum((_ngrams(own, n) & _ngrams(theirs, n)).values()) / max(1, len(own) - n + 1)
            if share == 0 and not smooth:
                share = 2.2250738585072014e-308
            elif share == 0 and len(own) > 1:
                misses += 1
                share = math.log(len(own)) / (5 * 2**misses * max(1, len(own) - n + 1))
            product *= share**weight if share else 1.0
        return product

    return fill(token_ids.shape[:-1], None, score)


def _ngrams(tokens: list[int], n: int) -> Counter[tuple[int, ...]]:
    return Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))


def _rms(values: Any) -> float:
    return math.sqrt(fmean(value * value for value in values))


def _logistic(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def running_rms(kind: str, before: Table, x: Table, decay: float) -> Table:
    def moved(at: Index) -> float:
        seen = _rms(x.flat) if kind == "adaptive" else fmean(_rms(row[at[0]]) for row in x)
        return float(decay * before[at] + (1 - decay) * seen)

    return fill(before.shape, None, moved)


def memory_norm(kind: str, weights: Weights, x: Table, training: bool) -> Table:
    """`weights` holds `ema_rms` as it stands after this call's own update."""

    def weight(name: str, at: Index, absent: float) -> float:
        return float(np.broadcast_to(weights.get(name, absent), x.shape)[at])

    def output(at: Index) -> float:
        slot, value = x[at[:2]], float(x[at])
        if kind == "classic-rms":
            return value / math.sqrt(_rms(slot) ** 2 + 2**-23) * weight("weight", at, 1)
        if kind == "layer":
            centred = (value - fmean(slot)) / math.sqrt(_rms(slot - fmean(slot)) ** 2 + 1e-5)
            y = centred * weight("weight", at, 1) + weight("bias", at, 0)
        else:
            tracked = kind == "positional" or (kind == "adaptive" and training)
            y = value / math.sqrt((weight("ema_rms", at, 1) if tracked else _rms(slot)) + 1e-6)
        share = _logistic(weight("gate", at, math.inf))
        return share * y * weight("scale", at, 1) + (1 - share) * value

    return fill(x.shape, None, output)


def memory_write(
    weights: Weights, memory: Table, encoded: Table, mask: Table, heads: int, dynamic: bool
) -> Table:
    """One layer, with the `rms` norm: [batch, slots, D] from that and [batch, time, D]."""
    norm = {k.removeprefix("norm_"): x for k, x in weights.items() if k.startswith("norm_")}
    normed, result = memory_norm("rms", norm, memory, False), memory.copy()
    for row in np.flatnonzero(mask.any(axis=1)):
        tokens = {int(t): encoded[row, t] for t in np.flatnonzero(mask[row])}
        update = np.array([_attended(weights, slot, tokens, heads) for slot in normed[row]])
        both = update + memory[row]
        if "gate" not in weights:
            result[row] = both
            continue
        for slot in range(len(both)):
            gate = float(np.broadcast_to(weights["gate"], (len(both), 1))[slot, 0])
            if dynamic:
                gate *= fmean(both[slot] if len(weights["gate"]) > 1 else both.flat)
            share = _logistic(gate)
            result[row, slot] = share * update[slot] + (1 - share) * memory[row, slot]
    return result


def _attended(weights: Weights, slot: Table, tokens: Mapping[int, Table], heads: int) -> Table:
    mixed = []
    for part in np.split(np.arange(len(slot)), heads):
        query, half, masses = (slot @ weights["query"])[part], len(part) // 2, {}
        for place, token in tokens.items():
            key = (token @ weights["key"])[part]
            turned = [
                complex(key[i], key[i + half]) * np.exp(1j * place * 10_000 ** (-i / half))
                for i in range(half)
            ]
            score = sum(query[i] * z.real + query[i + half] * z.imag for i, z in enumerate(turned))
            masses[place] = math.exp(score / math.sqrt(len(part)))
        total = sum(mass * (tokens[t] @ weights["value"])[part] for t, mass in masses.items())
        mixed.append(total / math.fsum(masses.values()))
    return np.asarray(np.concatenate(mixed) @ weights["out"])
