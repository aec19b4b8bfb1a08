"""The role that gives rewards: functions, a reward model, or both."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.cutting import shortened
from rlnn_core.language.data.examples import Example
from rlnn_core.language.episodes import Episode
from rlnn_core.language.model import packing
from rlnn_core.language.model.folder import longest_sequence, padding_id
from rlnn_core.language.model.loading import load_frozen
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.tokenizer import HubTokenizer, reply_text
from rlnn_core.language.prompts import opening_of
from rlnn_core.language.protocols import Tokenizer, has_static_cache
from rlnn_core.language.rewards.functions import Sample, TrainerState
from rlnn_core.language.rewards.logged import Logged
from rlnn_core.language.rewards.weighted import Rewards, Scored
from rlnn_core.runtime.contract import Module, Runtime

_log = logging.getLogger("rlnn")


class RewardScorer:
    def __init__(
        self, runtime: Runtime, config: LanguageConfig, rewards: Rewards, tokenizer: Tokenizer
    ) -> None:
        self._rewards, self._tokenizer = rewards, tokenizer
        self._logged = Logged()
        if config.reward_model:
            rewards.model = Classifier(runtime, config)

    def score(self, episodes: Sequence[Episode], state: TrainerState) -> Scored:
        scored = self._rewards(self._of_episodes(episodes), state, self._logged)
        self._logged.parts += scored.parts_by_row()
        return scored

    def judge(self, episodes: Sequence[Episode], state: TrainerState) -> HostArray:
        """Whether each answer is right, or without a judge its reward."""
        return self._rewards.judged(self._of_episodes(episodes), state)

    def take_logged(self) -> Logged:
        """What the rewards have logged in training since this was last called."""
        logged, self._logged = self._logged, Logged()
        return logged

    def accuracy(
        self, examples: Sequence[Example], replies: Sequence[packing.Tokens], state: TrainerState
    ) -> float:
        return self._rewards.accuracy(self._samples(examples, replies), state)

    def _of_episodes(self, episodes: Sequence[Episode]) -> list[Sample]:
        """The text of an episode of several turns is that of the model's last."""
        examples, replies = [x.prompt.example for x in episodes], [x.token_ids for x in episodes]
        samples = self._samples(examples, replies)
        for row, episode in enumerate(episodes):
            if outcome := getattr(episode, "outcome", None):
                samples[row] = samples[row]._replace(
                    text=outcome.last_text, messages=episode.messages, outcome=outcome
                )
        return samples

    def _samples(
        self, examples: Sequence[Example], replies: Sequence[packing.Tokens]
    ) -> list[Sample]:
        distinct = {example.key: example for example in examples}
        openings = {key: opening_of(x, self._tokenizer) for key, x in distinct.items()}
        return [
            Sample(example, reply_text(self._tokenizer, ids), list(ids), openings[example.key])
            for example, ids in zip(examples, replies, strict=True)
        ]


class Classifier:
    """A Hugging Face sequence classifier with one label, read at the last token that is not PAD."""

    def __init__(self, runtime: Runtime, config: LanguageConfig) -> None:
        origin = Origin.find(str(config.reward_model), setting="reward_model")
        if (head := origin.score()) is None:
            raise ModelError(
                f"reward_model {origin.adapter_folder or origin.folder} is not a sequence "
                "classifier with one label and no bias"
            )
        self._runtime, self._weight = runtime, head[0]
        own = replace(config, use_chat_template=True, chat_template=None)
        self._tokenizer = HubTokenizer(origin.tokenizer_folder, own)
        self._limit = longest_sequence(origin.config) or 2**31
        self._pad = padding_id(origin.config)
        self._has_warned, self._budget = False, config.micro_batch_tokens
        model = load_frozen(runtime, origin, config, headless=True)
        compiled = runtime.compiles and has_static_cache(model)
        self._shapes = packing.Shapes(compiled, self._limit, 1)
        self._last_hidden = runtime.stage(self._run, model, compiled=compiled)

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
            self._tokenizer.encode_with_reply,
            reply=sample.messages if len(sample.messages) > 1 else sample.text,
            **example.template_arguments,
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
        return without_padding(ids, self._pad)

    def _run(self, model: Module, packed: packing.Packed) -> Array:
        engine = self._runtime.engine
        last = packing.prompt_states(engine, model, packed, 0)[0]
        return engine.xp.astype(last, engine.xp.float32)


def without_padding(ids: Sequence[int], pad: int | None) -> list[int]:
    """No token sees a later one, so to drop those at the end is to read the one before them."""
    kept = list(ids)
    while len(kept) > 1 and kept[-1] == pad:
        kept.pop()
    return kept
