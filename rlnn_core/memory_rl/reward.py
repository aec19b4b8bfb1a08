"""The reward of memory RL: BLEU and cosines against the reference and what should be remembered."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeAlias

from rlnn_core.arguments.call import Call, family_of
from rlnn_core.arrays import A, Array
from rlnn_core.config.memory_reward import MemoryRewardConfig
from rlnn_core.engine.namespace import Namespace
from rlnn_core.engine.registry import engine_of
from rlnn_core.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ShapeError,
    TracingError,
    suggestion,
)
from rlnn_core.maths import kinks
from rlnn_core.maths.bleu import bleu
from rlnn_core.maths.magnitudes import row_gains
from rlnn_core.maths.reductions import never_zero
from rlnn_core.tensor_data import TensorData
from rlnn_core.trees import map_leaves

Text: TypeAlias = Mapping[str, A] | tuple[A, A]
"""`input_ids` and `attention_mask`, each [batch, time], by name or as a pair."""


class RewardMode(IntEnum):
    """How an answer should relate to the turn that was saved in memory.

    Attributes:
        STANDARD: The topic goes on, so likeness to the saved turn earns reward.
        NEGATIVE: The topic has changed, so likeness to the saved turn costs reward.
        LONG_RANGE: An old topic is back, so likeness to the turns between costs reward.
    """

    STANDARD = 1
    NEGATIVE = 2
    LONG_RANGE = 3


class RewardTerms(NamedTuple, Generic[A]):
    """The `rewards`, and their terms `bleu`, `cosine` and `length`, each [batch].

    `running_mean` is the embedding of the earlier turns, [batch, features].
    """

    rewards: A
    bleu: A
    cosine: A
    length: A | None
    running_mean: A | None


class MemoryReward:
    """Scores answers on any backend, with no gradient.

    `embedding` is a [vocabulary, features] table, or a function from ids to their vectors.
    `config` is a `MemoryRewardConfig`, which weighs the terms.

    >>> import numpy as np
    >>> answer = np.array([[1, 2]]), np.array([[1, 1]])
    >>> MemoryReward(np.eye(3))(answer, answer, answer).round(4)
    array([1.])
    """

    def __init__(
        self, embedding: Array | Callable[[Array], Array], config: MemoryRewardConfig | None = None
    ) -> None:
        if not isinstance(config, MemoryRewardConfig | None):
            raise ArgumentTypeError(f"config must be a MemoryRewardConfig, got {config!r:.60}")
        if not callable(embedding) and (family_of(embedding) is None or embedding.ndim != 2):
            raise ArgumentTypeError(
                "embedding must be an array of [vocabulary, features], or a function of token ids"
            )
        self.embedding, self.config = embedding, config or MemoryRewardConfig()
        self.running_mean: Array = None

    def __repr__(self) -> str:
        table = "a function" if callable(self.embedding) else tuple(self.embedding.shape)
        return f"<MemoryReward with embedding {table}>"

    def __call__(
        self,
        generated: Text[A],
        reference: Text[A],
        saved_data: Text[A],
        prev_data: Text[A] | None = None,
        *,
        mode: RewardMode | str = RewardMode.STANDARD,
    ) -> A:
        """Each row's reward. `prev_data` first enters the running mean, which this object keeps."""
        texts = (generated, reference, saved_data, prev_data)
        terms = self.terms(*texts, mode=mode, running_mean=self.running_mean)
        engine = engine_of(terms.rewards)
        if prev_data is not None or self.config.debug_mode:
            if engine is not None and not engine.is_concrete(terms.rewards):
                raise TracingError(
                    "a compiler would freeze the running mean; there, call terms() and carry it"
                )
            self.running_mean = terms.running_mean
        if self.config.debug_mode:
            self._show(terms, _pair("generated", generated)[1])
        return terms.rewards

    def reset_running_mean(self) -> None:
        self.running_mean = None

    def terms(
        self,
        generated: Text[A],
        reference: Text[A],
        saved_data: Text[A],
        prev_data: Text[A] | None = None,
        *,
        mode: RewardMode | str = RewardMode.STANDARD,
        running_mean: A | None = None,
    ) -> RewardTerms[A]:
        """The same as a pure function: pass in the running mean that the last call returned."""
        texts = {"generated": generated, "reference": reference, "saved_data": saved_data}
        texts |= {} if prev_data is None else {"prev_data": prev_data}
        arrays: dict[str, Array] = {}
        for name, text in texts.items():
            arrays[name], arrays[f"{name}'s mask"] = _pair(name, text)
        table = None if callable(self.embedding) else self.embedding
        call = Call(**arrays, embedding=table, running_mean=running_mean)
        read = {name: self._read(call, name) for name in texts}
        mean = None
        if running_mean is not None:
            call.has_shape("running_mean", read["generated"].vector.shape, fix="reset it")
            mean = call.constant("running_mean")
        if prev_data is not None:
            newest, decay = read["prev_data"].vector, self.config.running_mean_decay
            mean = newest if mean is None else (1 - decay) * newest + decay * mean
        in_use = mean if prev_data is not None and self.config.use_running_mean else None
        scores = _Scores(call.xp, self.config, _as_mode(mode), *list(read.values())[:3])
        terms = RewardTerms(*scores.total(in_use), mean)
        result: RewardTerms[A] = map_leaves(lambda x: x if x is None else call.result(x), terms)
        return result

    def _read(self, call: Call[Any], name: str) -> _Read:
        xp = call.xp
        shape = call.with_last_axis(name, "time", call.without_last_axis("time"))
        call.has_shape(f"{name}'s mask", shape)
        counted = call.flags(f"{name}'s mask")
        if callable(self.embedding):
            ids = call.integers(name, counted)
            call.add("embedding", self.embedding(call.result(ids)))
            call.with_last_axis("embedding", "its features", shape)
            vectors = call.constant("embedding")
        else:
            table, size = call.constant("embedding"), call.shape_of("embedding")[0]
            ids = call.integers(name, counted, below=size)
            inside = xp.logical_and(ids >= 0, ids < size)
            rows = xp.take(table, xp.reshape(xp.where(inside, ids, 0), (-1,)), axis=0)
            vectors = xp.reshape(rows, (*shape, table.shape[1]))
            vectors = xp.where(inside[..., None], vectors, float("nan"))
        length = xp.sum(xp.astype(counted, vectors.dtype), axis=-1)
        total = xp.sum(xp.where(counted[..., None], vectors, 0.0), axis=-2)
        return _Read(ids, counted, length, total / never_zero(xp, length)[..., None])

    def _show(self, terms: RewardTerms[Array], mask: Array) -> None:
        host = {k: TensorData(x).numpy() for k, x in terms._asdict().items() if x is not None}
        print(", ".join(f"{k} {x.mean():.4f}" for k, x in host.items() if k != "running_mean"))
        if self.config.debug_mode > 1:
            print(f"bleu {host['bleu']}, lengths {TensorData(mask).numpy().sum(-1)}")


class _Read(NamedTuple):
    ids: Array
    counted: Array
    length: Array
    vector: Array
    """The mean embedding of the counted tokens."""


class _Scores(NamedTuple):
    xp: Namespace
    config: MemoryRewardConfig
    mode: RewardMode
    generated: _Read
    reference: _Read
    saved: _Read

    def total(self, running_mean: Array) -> tuple[Array, Array, Array, Array]:
        config, ngrams, cosine, length = self.config, self._bleu(), self._cosine(running_mean), None
        rewards = self._factor("bleu") * ngrams + self._factor("cos") * cosine
        if config.reward_len:
            length = self._length()
            rewards = rewards + config._factor("len_factor") * length
        rewards = 2 * rewards - 1 if config.tanh_reward_scale else rewards
        return rewards * config.rewards_scale, ngrams, cosine, length

    def _factor(self, name: str) -> float:
        return self.config._factor(f"{'neg_' * (self.mode == RewardMode.NEGATIVE)}{name}_factor")

    def _mixed(self, term: str, to_reference: Array, to_saved: Array) -> Array:
        to_saved = 1 - to_saved if self.mode == RewardMode.NEGATIVE else to_saved
        return self._factor(f"{term}_ref") * to_reference + self._factor(f"{term}_saved") * to_saved

    def _bleu(self) -> Array:
        config, own = self.config, self.generated
        smooth = config.bleu_with_saved_data if config.smooth_bleu is None else config.smooth_bleu

        def against(other: _Read, weights: tuple[float, ...]) -> Array:
            masks = own.counted, other.counted
            return bleu(own.ids, other.ids, *masks, weights=weights, smooth=smooth)

        score = against(self.reference, config.bleu_ref_weights)
        if not config.bleu_with_saved_data:
            return score
        return self._mixed("bleu", score, against(self.saved, config.bleu_saved_weights))

    def _cosine(self, running_mean: Array) -> Array:
        to_reference, to_saved = (self._likeness(x.vector) for x in (self.reference, self.saved))
        if running_mean is None or self.mode == RewardMode.NEGATIVE:
            return self._mixed("cos", to_reference, to_saved)
        to_mean = self._likeness(running_mean)
        to_mean = 1 - to_mean if self.mode == RewardMode.LONG_RANGE else to_mean
        mixed = self._mixed("multi_cos", to_reference, to_saved)
        return mixed + self._factor("multi_cos_running_mean") * to_mean

    def _likeness(self, other: Array) -> Array:
        xp = self.xp
        own, other = (x * row_gains(xp, x) for x in (self.generated.vector, other))
        sizes = xp.sqrt(xp.sum(own * own, axis=-1)) * xp.sqrt(xp.sum(other * other, axis=-1))
        return kinks.at_least(xp, xp.sum(own * other, axis=-1) / never_zero(xp, sizes), 0.0)

    def _length(self) -> Array:
        xp, config, own = self.xp, self.config, self.generated.length
        fixed = xp.zeros_like(own) + (config.max_rewarded_len or 0)
        target = self.reference.length if config.target_len_as_ref else fixed
        beyond = xp.where(own > target, target / never_zero(xp, own), 1.0)
        enough = beyond if config.neg_reward_len else xp.ones_like(own)
        return xp.where(own < target, own / never_zero(xp, target), enough)


def _pair(name: str, text: object) -> tuple[Array, Array]:
    if isinstance(text, Mapping) and {"input_ids", "attention_mask"} <= text.keys():
        return text["input_ids"], text["attention_mask"]
    if isinstance(text, tuple | list) and len(text) == 2:
        return text[0], text[1]
    raise ShapeError(f"{name} must hold input_ids and attention_mask, by name or as a pair")


def _as_mode(mode: object) -> RewardMode:
    names = [each.name.lower() for each in RewardMode]
    if isinstance(mode, str) and mode.lower() in names:
        return RewardMode[mode.upper()]
    if isinstance(mode, int) and not isinstance(mode, bool) and mode in list(RewardMode):
        return RewardMode(mode)
    raise ArgumentValueError(f"mode cannot be {mode!r}; {suggestion(str(mode), names)}")
