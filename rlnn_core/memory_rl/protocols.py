"""What the memory trainer needs of a model, a critic and a tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from rlnn_core.arrays import Array
from rlnn_core.runtime.contract import Module

Parts: TypeAlias = Mapping[str, Module]

ACTOR_PARTS = (
    *("embedding", "encoder", "encoder_cross_attention"),
    *("memory_attention", "decoder_cross_attention", "decoder"),
)
CRITIC_PARTS = ("critic_encoder", "critic_head")


@runtime_checkable
class MemoryModel(Protocol):
    """Native modules, and pure methods that reach them only through their `parts` argument.

    Ids and masks are [batch, time] and padded on the right. A memory is
    [layers, batch, slots, features].

    Answers are sampled by decoding each longer text again. To use a KV cache instead, add
    `decode_prompt` and `decode_next`, as `CachedMemoryModel` describes them.
    """

    @property
    def parts(self) -> Parts:
        """Each weight in exactly one of `embedding`, `encoder`, `encoder_cross_attention`,
        `memory_attention`, `decoder_cross_attention` and `decoder`. Any may be left out."""

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """Layers, slots and features."""

    def embed(self, parts: Parts, ids: Array, /) -> Array:
        """[batch, time, features], for the reward's cosines."""

    def write(
        self, parts: Parts, memory: Array, ids: Array, mask: Array, training: bool, /
    ) -> Array:
        """The memory after one more turn. Running statistics may move only if `training`."""

    def decode(
        self, parts: Parts, memory: Array, ids: Array, mask: Array, /
    ) -> tuple[Array, Array]:
        """Causal hidden states, [batch, time, features], and a scalar auxiliary loss or None."""

    def head(self, parts: Parts, /) -> Array:
        """The weight that makes logits of hidden states, [vocabulary, features]."""


@runtime_checkable
class CachedMemoryModel(Protocol):
    """The cache is a tree of arrays, whose shapes `decode_next` keeps."""

    def decode_prompt(
        self, parts: Parts, memory: Array, ids: Array, mask: Array, room: int, /
    ) -> tuple[Array, Any]:
        """The hidden states of `decode`, and a cache. At most `room` tokens will follow."""

    def decode_next(self, parts: Parts, cache: Any, ids: Array, /) -> tuple[Array, Any]:
        """The same for the one token, [batch, 1], that follows each row's own last one."""


@runtime_checkable
class MemoryCritic(Protocol):
    """Memory RL's value function: native modules, and a pure method that is handed them."""

    @property
    def parts(self) -> Parts:
        """`critic_encoder` and `critic_head`. Either may be left out."""

    def values(self, parts: Parts, memory: Array, ids: Array, mask: Array, /) -> Array:
        """[batch], of the last turn and the new query. Only an aware critic gets a `memory`."""


class TurnMarkers(NamedTuple):
    """A query is begin, query, text. An answer is answer, text, end."""

    begin: int
    query: int
    answer: int
    end: int


@runtime_checkable
class TurnTokenizer(Protocol):
    """Between the text of a query or an answer and its token ids, for memory RL."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def markers(self) -> TurnMarkers: ...

    def encode(self, text: str, /) -> Sequence[int]:
        """Without any marker."""

    def decode(self, token_ids: Sequence[int], /) -> str: ...
