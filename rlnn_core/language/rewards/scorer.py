"""The role that gives rewards: functions, a reward model, or both."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LanguageConfig, LoRAConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.cutting import shortened
from rlnn_core.language.data.examples import Example
from rlnn_core.language.episodes import Episode
from rlnn_core.language.model import packing
from rlnn_core.language.model.folder import find_model, longest_sequence, read_config
from rlnn_core.language.model.tokenizer import HubTokenizer, reply_text
from rlnn_core.language.prompts import opening_of
from rlnn_core.language.protocols import LoadOptions, Tokenizer, has_static_cache
from rlnn_core.language.rewards.functions import Sample, TrainerState
from rlnn_core.language.rewards.logged import Logged
from rlnn_core.language.rewards.weighted import Rewards, Scored
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.storage.tensors import mapped

_SCORE = "score.weight"
_log = logging.getLogger("rlnn")


class RewardScorer:
    def __init__(
        self, runtime: Runtime, config: LanguageConfig, rewards: Rewards, tokenizer: Tokenizer
    ) -> None:
        self._rewards, self._tokenizer = rewards, tokenizer
        self._logged = Logged()
        if config.reward_model:
            rewards.model = RewardModel(runtime, config)

    def score(self, episodes: Sequence[Episode], state: TrainerState) -> Scored:
        examples, replies = [x.prompt.example for x in episodes], [x.token_ids for x in episodes]
        return self._rewards(self._samples(examples, replies), state, self._logged)

    def take_logged(self) -> Logged:
        """What the rewards have logged in training since this was last called."""
        logged, self._logged = self._logged, Logged()
        return logged

    def accuracy(
        self, examples: Sequence[Example], replies: Sequence[packing.Tokens], state: TrainerState
    ) -> float:
        return self._rewards.accuracy(self._samples(examples, replies), state)

    def _samples(
        self, examples: Sequence[Example], replies: Sequence[packing.Tokens]
    ) -> list[Sample]:
        distinct = {example.key: example for example in examples}
        openings = {key: opening_of(x, self._tokenizer) for key, x in distinct.items()}
        return [
            Sample(example, reply_text(self._tokenizer, ids), list(ids), openings[example.key])
            for example, ids in zip(examples, replies, strict=True)
        ]


class RewardModel:
    """A Hugging Face sequence classifier with one label, read at the last token that is not PAD."""

    def __init__(self, runtime: Runtime, config: LanguageConfig) -> None:
        folder = find_model(str(config.reward_model), setting="reward_model")
        self._runtime, self._weight = runtime, _score_weight(folder)
        self._tokenizer = HubTokenizer(folder, replace(config, use_chat_template=True))
        stored = read_config(folder)
        self._limit = longest_sequence(stored) or 2**31
        self._pad = (stored.get("text_config") or stored).get("pad_token_id")
        self._has_warned = False
        on_cpu = runtime.device.startswith("cpu")
        bfloat16 = config.dtype == "bfloat16" or (config.dtype == "auto" and not on_cpu)
        self._budget = config.micro_batch_tokens
        model = runtime.engine.language_model(
            folder, LoadOptions(LoRAConfig(), bfloat16, True), runtime.device
        )
        compiled = runtime.compiles and has_static_cache(model)
        self._shapes = packing.Shapes(compiled, self._limit, 1)
        self._last_hidden = runtime.stage(
            self._run, runtime.adopt(model, "reward_model"), compiled=compiled
        )

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        whole = [self._tokens(sample) for sample in samples]
        scores, nothing = np.zeros(len(whole)), [[0]] * len(whole)
        for part in packing.micro_batches(
            whole, nothing, range(len(whole)), self._budget, self._shapes
        ):
            packed = packing.pack([whole[row] for row in part], nothing[: len(part)], self._shapes)
            scores[part] = (
                self._runtime.engine.to_numpy(self._last_hidden(packed))[: len(part)] @ self._weight
            )
        return list(scores.tolist())

    def _tokens(self, sample: Sample) -> list[int]:
        example = sample.example
        encode = partial(
            self._tokenizer.encode_with_reply, reply=sample.text, **example.template_arguments
        )
        try:
            ids = encode(example.prompt)
        except Exception as error:
            raise ModelError(f"reward_model cannot read {example.place}: {error}") from error
        if len(ids) > self._limit:
            if not self._has_warned:
                _log.warning("reward_model reads %d tokens; a longer chat is cut", self._limit)
            self._has_warned = True
            span = self._tokenizer.users_text(example.prompt)
            ids = shortened(example.prompt, encode, self._limit, span) or ids[-self._limit :]
        # No token sees a later one, so to drop those after it is to read the one before them.
        while len(ids) > 1 and ids[-1] == self._pad:
            ids.pop()
        return ids

    def _run(self, model: Module, packed: packing.Packed) -> Array:
        engine = self._runtime.engine
        last = packing.prompt_states(engine, model, packed, 0)[0]
        return engine.xp.astype(last, engine.xp.float32)


def _score_weight(folder: Path) -> HostArray:
    for path in folder.glob("model*.safetensors"):
        _, stored = mapped(path, ModelError)
        if _SCORE in stored and len(weight := stored[_SCORE]) == 1 and "score.bias" not in stored:
            # NumPy has no bfloat16, which is the top half of a float32.
            wide = (weight.astype("<u4") << 16).view("<f4") if weight.dtype == np.uint16 else weight
            return np.array(wide[0], np.float32)
    raise ModelError(
        f"reward_model {folder} is not a sequence classifier with one label and no bias"
    )
