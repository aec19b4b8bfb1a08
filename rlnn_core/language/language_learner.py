"""What the learners of language models from rewards share: episodes, and scores on them."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.language import provenance
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.agents.toolkit import Factories, Tool, Toolkit
from rlnn_core.language.data.examples import Example, Prompt
from rlnn_core.language.data.tables import Source
from rlnn_core.language.data.task import Task
from rlnn_core.language.episodes import Episode, TokenizedPrompt, copies_of
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.model_learner import ModelLearner
from rlnn_core.language.prompts import require_room, tokenized
from rlnn_core.language.rewards.functions import RewardFunction, TrainerState
from rlnn_core.language.rewards.weighted import mean_scored
from rlnn_core.learner import Notes, Record
from rlnn_core.memory_limit import require_memory
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.files import Location

C = TypeVar("C", bound=LanguageConfig)
_MANY_CUT_IN_TRAINING, _MANY_CUT_IN_EVALUATION = 0.5, 0.1
_LENGTHS = ("max_new_tokens", "max_completion_length")
_BYTES_A_SEQUENCE = 500
"""Its prompt's and its episode's own Python objects, at the least."""
_log = logging.getLogger("rlnn")


class LanguageLearner(ModelLearner[C, Task]):
    """`data`, `eval_data`, `rewards`, `tools` and `environment_factory` replace those settings."""

    _adjustable = (
        *ModelLearner._adjustable,
        *("eval_subset_size", "eval_max_new_tokens", "eval_generations"),
    )
    _of_runs = (*ModelLearner._of_runs, "eval_every_updates", "log_samples")

    def __init__(
        self,
        config: C | None,
        device: str | None,
        *,
        data: Source | Task | None,
        eval_data: Source | None,
        rewards: Sequence[RewardFunction | str] | None,
        tools: Sequence[Tool] | None,
        environment_factory: Factories | None,
        model: Module | None,
        tokenizer: object,
    ) -> None:
        """All that can be wrong with the data is found here, before a model is loaded."""
        own = {"rewards": rewards, "tools": tools, "environment_factory": environment_factory}
        super().__init__(
            config, device, data=data, eval_data=eval_data, model=model, tokenizer=tokenizer, **own
        )
        config = self.config
        if not isinstance(data, Task):
            toolkit = Toolkit(config, tools, environment_factory)
            data = Task.read(config, data, eval_data, rewards, toolkit=toolkit)
        self._task = data
        self._open(model, tokenizer)
        self._agent = Agent.if_needed(config, self.tokenizer, data.toolkit)
        self._tokens = self._tokenized(data.train + data.held_out)
        require_room(self._tokens, self._start.longest_row, config)
        self._require_room_to_sample()
        self.samples: list[Record] = []
        """The latest update's completions, each with its prompt and its rewards."""
        is_set = {x: getattr(config, x) != getattr(LanguageConfig, x) for x in _LENGTHS}
        if is_set["max_completion_length"] and not is_set["max_new_tokens"]:
            _log.warning(
                "max_completion_length=%d only limits the loss, and completions stop at "
                "max_new_tokens=%d; TRL's max_completion_length is max_new_tokens here",
                *(config.max_completion_length, config.max_new_tokens),
            )

    def evaluate(self) -> float:
        """Accuracy on the first `eval_samples` of one shuffle of the held-out examples.

        If no reward compares answers, it is the mean reward instead. Replies are greedy, unless
        `eval_generations` is set.
        """
        if k := self.config.eval_generations:
            return self.evaluate_sampled(k)[f"mean@{k}"]
        return self._accuracy(self._some(self._task.held_out, self.config.eval_samples, 0))

    def evaluate_sampled(self, k: int) -> dict[str, float]:
        """`mean@k` and `pass@k`, of `k` replies to each of those prompts, sampled as in training.

        `pass@k` is the share of prompts with a reply that is right, or whose reward is at least 1.
        """
        checks.whole_number("k", k, least=1)
        examples = self._some(self._task.held_out, self.config.eval_samples, 0)
        scores = self._scores(examples, k, greedy=False).reshape(-1, k)
        passed = float((scores >= 1).any(axis=1).mean())
        return {f"mean@{k}": mean_scored(scores) or 0.0, f"pass@{k}": passed}

    def evaluate_on_training(self) -> tuple[int, float]:
        """How many training examples were drawn, afresh at each update, and their accuracy."""
        examples = self._some(self._task.train, self.config.eval_subset_size, self.updates)
        return len(examples), self._accuracy(examples)

    def reply(self, prompts: Sequence[Prompt]) -> list[str]:
        """The greedy reply to each prompt. A chat's last message is dropped if it is a reply.

        With tools, it is the model's last turn.
        """
        examples = self._prompts(prompts)
        if self._agent is None:
            return self._texts(self._greedy(self._tokens_of(examples)))
        episodes = self._episodes(examples, self._tokenized(examples), 1, greedy=True)
        texts = self._texts([episode.token_ids for episode in episodes])
        return [
            x.outcome.last_text if x.outcome else y for x, y in zip(episodes, texts, strict=True)
        ]

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        notes = super().load(path, replay=replay)
        if reward := provenance.reward_before(self._opened(path).about, self._task):
            now = self._task.rewards.automatic
            _log.warning(
                "%s was judged by %s, and not %s; set rewards to keep it", path, reward, now
            )
        return notes

    def close(self) -> None:
        self._task.toolkit.close()

    @abstractmethod
    def _round(self, examples: Sequence[Example], rate: float) -> Record: ...

    @abstractmethod
    def _greedy(self, prompts: Sequence[Tokens]) -> list[list[int]]: ...

    @abstractmethod
    def _play(self, prompts: Sequence[TokenizedPrompt], greedy: bool) -> list[Episode]: ...

    @abstractmethod
    def _judged(self, examples: Sequence[Example], replies: Sequence[Tokens]) -> float: ...

    @abstractmethod
    def _judge(self, episodes: Sequence[Episode]) -> HostArray: ...

    def _update(self, examples: Sequence[Example], rate: float) -> Record:
        metrics = self._round(examples, rate)
        if metrics.get("unscored") == len(examples) * self.config.num_generations:
            _log.warning("no reward scored any completion of update %d", self.updates + 1)
        if (cut := metrics.get("truncated_fraction", 0)) >= _MANY_CUT_IN_TRAINING:
            self._warn_of_cuts(cut, f"completions of update {self.updates + 1}", "max_new_tokens")
        return metrics

    def _tokenized(self, examples: Sequence[Example]) -> dict[str, tuple[int, ...]]:
        shown = list(map(self._task.toolkit.shown_to, examples)) if self._task.toolkit else examples
        return tokenized(shown, self.tokenizer, self.config)

    def _about(self) -> dict[str, object]:
        return {**super()._about(), "judge": self._task.rewards.judge}

    def _keeps_reference(self) -> bool:
        return bool(self.config.kl_coeff)

    def _trainer_state(self) -> TrainerState:
        return TrainerState(self.updates, self._total)

    def _accuracy(self, examples: Sequence[Example]) -> float:
        # Like lengths share a batch, and so less padding.
        examples = sorted(examples, key=lambda example: len(self._tokens[example.key]))
        if self._agent is not None:
            return mean_scored(self._scores(examples, 1, greedy=True)) or 0.0
        replies = self._greedy([self._tokens[example.key] for example in examples])
        self._note_cuts(fmean(map(self._is_cut, replies)))
        return self._judged(examples, replies)

    def _scores(self, examples: Sequence[Example], copies: int, *, greedy: bool) -> HostArray:
        """A batch at a time, since each episode holds an environment until it is judged."""
        size, scores, cut = max(1, self.config.sample_batch_size // copies), [], []
        for first in range(0, len(examples), size):
            episodes = self._episodes(
                examples[first : first + size], self._tokens, copies, first, greedy=greedy
            )
            cut += [x.finish_reason == "length" for x in episodes]
            scores.append(self._judge(episodes))
        self._note_cuts(fmean(cut))
        return np.concatenate(scores)

    def _episodes(
        self,
        examples: Sequence[Example],
        tokens: dict[str, tuple[int, ...]],
        copies: int,
        first: int = 0,
        *,
        greedy: bool,
    ) -> list[Episode]:
        seed, shape = self.config.seed, (copies, self.config.eval_max_new_tokens)
        streams = (np.random.default_rng([seed, 6, first + at]) for at in range(len(examples)))
        uniform = np.concatenate([rng.random(shape, np.float32) for rng in streams])
        return self._play(copies_of(examples, tokens, uniform), greedy)

    def _is_cut(self, reply: Tokens) -> bool:
        return len(reply) > 0 and reply[-1] not in self.tokenizer.stop_ids

    def _note_cuts(self, share: float) -> None:
        if share >= _MANY_CUT_IN_EVALUATION:
            self._warn_of_cuts(share, "replies in evaluation", "eval_max_new_tokens")

    def _warn_of_cuts(self, share: float, what: str, setting: str) -> None:
        limit = f"{setting}={getattr(self.config, setting)}"
        self._warn_once(
            setting, f"{share:.0%} of the {what} were cut at {limit}, and scored unfinished"
        )

    def _require_room_to_sample(self) -> None:
        config = self.config
        prompts = min(len(self._task.train), config.batch_size * config.gradient_accumulation_steps)
        require_memory(
            prompts * config.num_generations * (_BYTES_A_SEQUENCE + 4 * config.max_new_tokens),
            f"num_generations={config.num_generations} with max_new_tokens="
            f"{config.max_new_tokens}, for an update's {prompts} prompts,",
        )
