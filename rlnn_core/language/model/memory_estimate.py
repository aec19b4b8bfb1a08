"""The memory that training will need on one device, from a model's files, before it is loaded."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.config.language import LanguageConfig, LoRAConfig
from rlnn_core.errors import RlnnError, is_out_of_memory
from rlnn_core.language.model.folder import is_quantized
from rlnn_core.language.model.loading import RANK_IF_QUANTIZED, is_narrow, lora_for
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.weight_files import weights_on_disk
from rlnn_core.language.protocols import MOST_PACKED_BYTES
from rlnn_core.memory_limit import memory_limit
from rlnn_core.runtime.contract import Runtime
from rlnn_core.runtime.large import HasCapacity, Sharded

LOG = logging.getLogger("rlnn.memory")
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_FOUR_BIT_BYTES = 0.5625
"""With a scale for each 64 weights."""
_FRAMEWORK_BYTES = 0.7e9
_BYTES_A_SCORE = {"jax": 11, "mlx": 4}
"""They keep attention's scores for its gradient. These figures are measured."""
_SAFE_SHARE = 0.9


class Sizes(NamedTuple):
    """A model's, as counts of numbers."""

    weights: int
    matrices: list[tuple[str, tuple[int, ...]]]
    """Those in its blocks, each with the last part of its layer's name."""
    quantized_bytes: int | None
    depth: int
    features: int
    inner: int
    heads: int
    keys: int
    vocabulary: int

    @classmethod
    def of(cls, origin: Origin) -> "Sizes":
        stored = weights_on_disk(origin.folder)
        on_file = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in stored.values())
        sizes = cls.of_shapes({name: x.shape for name, x in stored.items()}, origin.config)
        return sizes._replace(quantized_bytes=on_file) if is_quantized(origin.config) else sizes

    @classmethod
    def of_shapes(cls, shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> "Sizes":
        config = config.get("text_config") or config

        def setting(*names: str, usual: int = 0) -> int:
            return next((x for name in names if isinstance(x := config.get(name), int)), usual)

        features = setting("hidden_size", "n_embd", "d_model")
        heads = setting("num_attention_heads", "n_head", "n_heads", usual=1)
        head = setting("head_dim", usual=features // heads)
        inner = setting("moe_intermediate_size", "intermediate_size", usual=4 * features)
        return cls(
            sum(map(math.prod, shapes.values())),
            [
                (name.split(".")[-2], shape)
                for name, shape in shapes.items()
                if len(shape) > 1 and _IN_A_BLOCK.search(f".{name}")
            ],
            None,
            setting("num_hidden_layers", "n_layer", "n_layers", usual=1),
            features,
            inner * setting("num_experts_per_tok", usual=1),
            heads,
            head * setting("num_key_value_heads", usual=heads),
            setting("vocab_size"),
        )

    @property
    def in_blocks(self) -> int:
        return sum(math.prod(shape) for _, shape in self.matrices)

    def adapters(self, lora: LoRAConfig) -> int:
        named = [shape for layer, shape in self.matrices if layer in lora.targets]
        return lora.rank * sum(sum(x[-2:]) for x in named or [x for _, x in self.matrices])

    def frozen_bytes(self, each: int, four_bit: bool = False) -> float:
        saved = self.in_blocks * (each - _FOUR_BIT_BYTES) if four_bit else 0
        return self.quantized_bytes or self.weights * each - saved


class Work(NamedTuple):
    """What an update asks of the model."""

    prompt: int
    completion: int
    """The longest, in tokens, as is `prompt`."""
    rows: int
    samples: bool = False
    reference: bool = False
    critic: bool = False
    frozen: Sequence[Origin] = ()
    """A teacher, or a reward model."""
    keeps_logits: bool = False


@dataclass(frozen=True)
class Footprint:
    model: Sizes
    frozen: Sequence[Sizes]
    work: Work
    config: LanguageConfig
    backend: str
    narrow: bool
    shards: int
    capacity: int

    def parts(self) -> dict[str, float]:
        """In bytes. An update's activations and its sampling cache never exist together."""
        model, config, work, each = self.model, self.config, self.work, 2 if self.narrow else 4
        trained = model.adapters(config.lora) or model.weights
        base = model.frozen_bytes(each, config.load_in_4bit) if config.lora.rank else 0
        # JAX and MLX hold a micro-batch's gradient beside the sum of the earlier ones.
        moments = trained * (12 if self.backend == "torch" else 16)
        narrowed = 0 if config.lora.rank or self.backend == "mlx" else model.in_blocks * (4 - each)
        own_base = base if self.shards > 1 or config.executor == "ray" else 0
        copies = work.reference * (4 * trained - narrowed + own_base)
        copies += work.critic * (4 * trained + moments + own_base)
        sampling = self._sampling_bytes(each) + (self.shards > 1) * (base + 4 * trained)
        packs = self.backend == "torch" and not self.narrow and not config.load_in_4bit
        sampling += 4 * model.weights if packs and 4 * model.weights <= MOST_PACKED_BYTES else 0
        return {
            "weights": (base + 4 * trained) / self.shards,
            "gradients and moments": moments / self.shards,
            "other models": copies / self.shards + sum(x.frozen_bytes(each) for x in self.frozen),
            "activations": self._activation_bytes(each),
            "sampling": sampling if work.samples else 0,
            "the framework": _FRAMEWORK_BYTES,
        }

    @property
    def peak(self) -> float:
        parts = self.parts()
        return sum(parts.values()) - min(parts["activations"], parts["sampling"])

    def describe(self) -> str:
        parts = ", ".join(f"{k} {x / 1e9:,.1f}" for k, x in self.parts().items() if x >= 5e7)
        return (
            f"this needs about {self.peak / 1e9:,.1f} GB of the device's "
            f"{self.capacity / 1e9:,.1f} GB ({parts})"
        )

    def advice(self) -> str:
        """The settings that would make it fit or, if it should have fitted, that would help."""
        savings = self._savings()
        for name in reversed(list(savings)) if self.peak > self.capacity else ():
            fewer = {k: x for k, x in savings.items() if k != name}
            savings = fewer if self._with(fewer).peak <= _SAFE_SHARE * self.capacity else savings
        more = "shard=true over more devices" if self.backend != "mlx" else "a smaller model"
        if not savings:
            return f"use shorter rows, or {more}"
        peak = self._with(savings).peak
        rest = f", so also use shorter rows, or {more}" if peak > self.capacity else ""
        return f"with {' '.join(savings)} it would need about {peak / 1e9:,.1f} GB{rest}"

    def _savings(self) -> dict[str, dict[str, Any]]:
        """Those that change no result come first."""
        config, work = self.config, self.work
        row = work.prompt + work.completion
        wanted: dict[str, dict[str, Any]] = {
            "activation_checkpointing=true": {"activation_checkpointing": True},
            f"micro_batch_tokens={row}": {"micro_batch_tokens": row},
            "sample_batch_size=8": {"sample_batch_size": 8},
            "dtype=bfloat16": {"dtype": "bfloat16"},
        }
        if not config.lora.rank:
            wanted["lora.rank=16"] = {"lora": replace(config.lora, rank=16)}
        if self.backend != "jax" and not config.shard:
            wanted["load_in_4bit=true"] = {"load_in_4bit": True}
        savings: dict[str, dict[str, Any]] = {}
        for name, change in wanted.items():
            before, after = self._with(savings), self._with({**savings, name: change})
            if sum(after.parts().values()) < 0.99 * sum(before.parts().values()):
                savings[name] = change
        return savings

    def _with(self, savings: dict[str, dict[str, Any]]) -> "Footprint":
        changes = {k: x for change in savings.values() for k, x in change.items()}
        config = replace(self.config, **changes)
        if config.load_in_4bit and not config.lora.rank:
            config = replace(config, lora=replace(config.lora, rank=RANK_IF_QUANTIZED))
        return replace(self, config=config, narrow=self.narrow or "dtype" in changes)

    def _activation_bytes(self, each: int) -> float:
        model, config, work = self.model, self.config, self.work
        row = work.prompt + work.completion
        whole = row * math.ceil(work.rows / self.shards)
        if work.samples:  # A group's prompt is run once.
            whole -= work.prompt * int(work.rows / self.shards * (1 - 1 / config.num_generations))
        tokens = min(whole, max(config.micro_batch_tokens, row))
        layer = each * (8 * model.features + 4 * model.inner) + 16 * model.features
        layer += _BYTES_A_SCORE.get(self.backend, 0) * model.heads * row
        kept = model.depth * layer
        if config.activation_checkpointing:
            kept = model.depth * (4 * model.features + 4 * each * model.keys) + 2 * layer
        # Each pass, over prompts and over completions, keeps its casts of the weights that train.
        keeps_casts = self.narrow and not (config.lora.rank or config.activation_checkpointing)
        casts = 4 * model.in_blocks * (keeps_casts and self.backend != "mlx")
        return casts + tokens * (kept + work.keeps_logits * 24 * model.vocabulary)

    def _sampling_bytes(self, each: int) -> float:
        """The logits, and the cache twice, since it is copied as rows come and go."""
        model, work = self.model, self.work
        cache = (work.prompt + work.completion) * model.depth * 2 * model.keys * each
        return min(work.rows, self.config.sample_batch_size) * (2 * cache + 16 * model.vocabulary)


def estimate(
    runtime: Runtime, origin: Origin | None, config: LanguageConfig, work: Work
) -> Footprint | None:
    """Logs it too. There is none for a model that is not loaded from files."""
    if origin is None:
        return None
    try:
        sizes = [Sizes.of(x) for x in (origin, *work.frozen)]
    except RlnnError:  # The load will say what is wrong.
        return None
    own = runtime.capacity() if isinstance(runtime, HasCapacity) else None
    footprint = Footprint(
        sizes[0],
        sizes[1:],
        work,
        replace(config, lora=lora_for(origin, config)),
        runtime.engine.name,
        is_narrow(runtime, config),
        runtime.shards if isinstance(runtime, Sharded) else 1,
        own or memory_limit(),
    )
    if runtime.ranks.rank == 0 and footprint.peak > footprint.capacity:
        LOG.warning("%s; %s", footprint.describe(), footprint.advice())
    elif runtime.ranks.rank == 0:
        LOG.info("%s", footprint.describe())
    return footprint


@contextmanager
def advising(footprint: Footprint | None) -> Iterator[None]:
    """The framework's error keeps its type, and gains a note."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            usual = "lower micro_batch_tokens or sample_batch_size, or set activation_checkpointing"
            error.add_note(f"{footprint.describe()}; {footprint.advice()}" if footprint else usual)
        raise
