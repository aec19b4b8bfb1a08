"""What a language model, a sampler and a tokenizer must do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from rlnn_core.arrays import Array, HostArray

if TYPE_CHECKING:
    from rlnn_core.config.language import LoRAConfig


@runtime_checkable
class LanguageModel(Protocol):
    """A native module, whose logits are a linear layer on its hidden states.

    The cache is the model's own: a tree of arrays, which gradients flow through.

    It may also have `static_cache = True`, if its cache keeps one shape and so can be compiled;
    `frozen_head = True`; `logits(hidden)`, if that is quicker than `head`; `plain_logits(ids)`, to
    check the cache against; `quantized()`, a lighter copy to sample from; `logit_transform()`, if
    it scales or caps what that layer gives; `retract` with `can_retract`, to keep its cache
    between an episode's turns; `checkpoint_activations()`, for that setting; and, to sample
    faster, `extend_in_place`, `join` with `can_join`, and `packing()`.
    """

    def prefill(self, token_ids: Array, lengths: Array, room: int, /) -> tuple[Array, Any]:
        """Hidden states [rows, width, features] of right-padded prompts, and their cache.

        At most `room` tokens will follow.
        """

    def extend(self, token_ids: Array, cache: Any, /) -> tuple[Array, Any]:
        """The same for the tokens that follow each row's own last one."""

    def select(self, cache: Any, rows: Array, /) -> Any:
        """The cache of those rows, which may repeat."""

    def head(self) -> tuple[Array, Array | None]:
        """The last layer's weight, [vocabulary, features], and its bias."""


class LoadOptions(NamedTuple):
    lora: LoRAConfig
    bfloat16: bool
    headless: bool = False
    """Only hidden states are wanted, as of a classifier."""
    teacher: bool = False
    four_bit: bool = False
    """A model that is loaded so says it with `is_four_bit`."""

    @property
    def frozen(self) -> bool:
        """Whether the model's own weights never train."""
        return bool(self.lora.rank) or self.headless or self.teacher


@runtime_checkable
class HasStaticCache(Protocol):
    static_cache: bool


def has_static_cache(model: object) -> bool:
    return isinstance(model, HasStaticCache) and model.static_cache


@runtime_checkable
class HasFrozenHead(Protocol):
    frozen_head: bool


@runtime_checkable
class HasLogits(Protocol):
    def logits(self, hidden: Array, /) -> Array: ...


@runtime_checkable
class HasLogitTransform(Protocol):
    def logit_transform(self) -> tuple[float, float | None]:
        """A scale, and a cap or None. The head's output z becomes cap · tanh(scale · z / cap)."""


@runtime_checkable
class HasPlainLogits(Protocol):
    def plain_logits(self, token_ids: Array, /) -> Array: ...


@runtime_checkable
class Retracts(Protocol):
    def can_retract(self, slots: int, /) -> bool:
        """Whether a cache of so many slots may have gaps."""

    def retract(self, cache: Any, counts: Array, /) -> Any:
        """The cache as if each row had not been given its last `counts` tokens."""


@runtime_checkable
class ExtendsInPlace(Protocol):
    def extend_in_place(self, token_ids: Array, cache: Any, /) -> tuple[Array, Any]:
        """`extend`, for sampling. `cache` is spent, and the new one never goes to `extend`."""


@runtime_checkable
class JoinsCaches(Protocol):
    def can_join(self) -> bool: ...

    def join(self, cache: Any, other: Any, /) -> Any:
        """The rows of one and then of the other, which may have had different numbers of tokens."""


MOST_PACKED_BYTES = 2**31


@runtime_checkable
class PacksWeights(Protocol):
    def packing(self) -> AbstractContextManager[None]:
        """Meanwhile no weight changes, so a small model may keep them in a quicker layout too."""


@runtime_checkable
class FreezesPadding(Protocol):
    def freeze_padding(self, token: int, /) -> None:
        """Where this token is read, its embedding gets no gradient, as in transformers."""


@runtime_checkable
class Quantizable(Protocol):
    def quantized(self) -> LanguageModel: ...


@runtime_checkable
class CheckpointsActivations(Protocol):
    def checkpoint_activations(self) -> None:
        """From now on each layer runs again in the backward pass."""


@runtime_checkable
class Narrows(Protocol):
    def narrow(self) -> None:
        """For a copy that never trains: keep in bfloat16 what every pass would round to it."""


@runtime_checkable
class HasStoredNames(Protocol):
    """With `stores_separately = True`, both also take any one array, or a region of one."""

    def to_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """Arrays for trained weights, under Hugging Face's names, with `lora_A` and `lora_B`."""

    def from_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]: ...


@runtime_checkable
class Exportable(Protocol):
    def export(self, folder: Path) -> None:
        """Write float32 weights, with any adapters merged in, and their `config.json`."""


@runtime_checkable
class ExportsAs(Protocol):
    def export_as(self, folder: Path, dtype: str, more: Mapping[str, HostArray], /) -> None:
        """`export`, in float32 or bfloat16, with `more` weights in the same file."""


@runtime_checkable
class StreamsWeights(Protocol):
    def exported(self, dtype: str, /) -> Iterator[tuple[str, Array]]:
        """What `export_as` writes. Every rank of a sharded model must go through it."""


class PlainModel(NamedTuple):
    """A library's own model, wrapped as a `LanguageModel`."""

    model: Any
    name: str | None
    """Where its base was loaded from, if it says."""
    lora_scale: float | None
    """Of the adapters that it came with."""
    stop_ids: Sequence[int] = ()
    odd_setting: str | None = None
    """One that makes those adapters more than plain LoRA."""


@runtime_checkable
class PretrainedModel(LanguageModel, HasStoredNames, Exportable, Protocol):
    """What each backend's loader gives."""


class Sampling(NamedTuple):
    """How completions are to be drawn.

    Attributes:
        max_new_tokens: The longest completion.
        stop_ids: The tokens that end one.
        temperature: Logits are divided by it. 0 is greedy.
        top_k: Draw only from so many likeliest tokens, or from all if None.
        top_p: Draw only from the likeliest tokens that together have this probability.
    """

    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


class Completions(NamedTuple):
    """What a `Sampler` gives: one row for each prompt.

    Attributes:
        token_ids: Each row ends with its stop token, unless it reached the limit.
        log_probs: Of those tokens under the sampler. If given, its mismatch with the model is
            corrected.
    """

    token_ids: list[list[int]]
    log_probs: list[list[float]] | None = None


@runtime_checkable
class Sampler(Protocol):
    """Draws completions in place of the model that trains."""

    def __call__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        uniform: HostArray,
        /,
    ) -> Completions:
        """One completion of each prompt. The prompts of a group are neighbours.

        `model` is the module being trained. `uniform` is [prompts, max_new_tokens] from [0, 1).
        """


@runtime_checkable
class Tokenizer(Protocol):
    """Between text and token ids. `stop_ids` are the tokens that end a completion."""

    @property
    def stop_ids(self) -> tuple[int, ...]: ...

    def encode(self, prompt: str | list[dict[str, Any]], /) -> list[int]:
        """Plain text or chat messages, up to where the model goes on.

        A message may have other fields, and a list of text parts as its content. A last message
        from the assistant is a reply that the model continues.
        """

    def decode(self, token_ids: Sequence[int], /) -> str:
        """Without turn markers and padding, but with any tags that a reward must see."""


class HuggingFaceTokenizer(Protocol):
    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any: ...


AnyTokenizer: TypeAlias = Tokenizer | HuggingFaceTokenizer
