"""From prompts to episodes that are ready to be played: with stop strings, tools or both."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ArgumentTypeError, RewardError
from rlnn_core.language.agents.dialogue import Dialogue, as_content
from rlnn_core.language.agents.runner import Pending
from rlnn_core.language.agents.toolkit import ENVIRONMENT, Toolkit
from rlnn_core.language.data.examples import Example, Prompt
from rlnn_core.language.data.messages import text_of
from rlnn_core.language.episodes import TokenizedPrompt
from rlnn_core.language.model.tokenizer import HubTokenizer
from rlnn_core.language.prompts import opening_of, prompt_tokens
from rlnn_core.language.protocols import Sampling, Tokenizer
from rlnn_core.language.sampling.turns import Speech, TurnEnd

_log = logging.getLogger("rlnn")


class Agent:
    """Making one checks that the chat template can show the tools, their calls and the results."""

    def __init__(self, config: LanguageConfig, tokenizer: Tokenizer, toolkit: Toolkit) -> None:
        self._config, self._tokenizer, self._toolkit = config, tokenizer, toolkit
        self._round: object = None
        self._has_warned = False
        self._ends = TurnEnd(tokenizer.stop_ids, config.stop_strings, tokenizer.decode)
        if not toolkit:
            return
        if not isinstance(tokenizer, HubTokenizer):
            raise ArgumentTypeError("tools and environments need a Hugging Face tokenizer")
        self._turns = tokenizer.turns([x for own in toolkit.all_schemas() for x in own])
        # A model that writes what comes before a result would go on to make one up.
        strings = (*config.stop_strings, *self._turns.others_markers)
        self._ends = TurnEnd(tokenizer.stop_ids, strings, self._turns.spelt)

    @classmethod
    def if_needed(
        cls, config: LanguageConfig, tokenizer: Tokenizer, toolkit: Toolkit
    ) -> "Agent | None":
        return cls(config, tokenizer, toolkit) if toolkit or config.stop_strings else None

    def begin(self, round_: object) -> None:
        """Environments stay as their episodes left them, for the rewards, until another round.

        With overlap, the rewards may be `max_staleness` rounds behind.
        """
        if round_ != self._round:
            self._round = round_
            self._toolkit.take_back(sparing=getattr(self._config, "max_staleness", 0))

    def close(self) -> None:
        self._toolkit.close()

    def open(self, prompts: Sequence[TokenizedPrompt], sampling: Sampling) -> list[Speech]:
        toolkit, most = self._toolkit, sampling.max_new_tokens
        if not toolkit:
            return [Speech(prompt, self._ends, most) for prompt in prompts]
        environments = [
            toolkit.borrow(toolkit.name_for(x.example)) if toolkit.kinds else None for x in prompts
        ]
        resets = [self._reset(x, y.example) for x, y in zip(environments, prompts, strict=True)]
        speeches: list[Speech] = []
        for prompt, environment, reset in zip(prompts, environments, resets, strict=True):
            prompt = prompt if reset is None else self._observed(prompt, reset)
            opening = opening_of(prompt.example._replace(prompt="x"), self._tokenizer)
            parts = self._turns, toolkit, environment, opening
            speeches.append(Dialogue(prompt, self._ends, most, self._config.max_turns, *parts))
        return speeches

    def _reset(self, environment: Any, example: Example) -> Pending | None:
        """It is given the row's columns, as the file spells them, or those that it names."""
        if environment is None:
            return None
        row = {example.spellings.get(k, k): x for k, x in example.columns.items()}
        row = {k: x for k, x in row.items() if k != ENVIRONMENT or not self._toolkit.chooses}
        wanted = inspect.signature(environment.reset).parameters
        if not any(x.kind is x.VAR_KEYWORD for x in wanted.values()):
            row = {k: x for k, x in {**example.columns, **row}.items() if k in wanted}
        return self._toolkit.runner.start(partial(environment.reset, **row))

    def _observed(self, prompt: TokenizedPrompt, reset: Pending) -> TokenizedPrompt:
        example = prompt.example
        try:
            seen = reset()
        except Exception as error:
            raise RewardError(
                f"the environment's reset raised {error!r} on {example.place}"
            ) from error
        if (seen := seen[0] if isinstance(seen, tuple) else seen) is None:
            return prompt
        is_text = self._toolkit.kinds[self._toolkit.name_for(example)].is_text
        example = example._replace(
            prompt=_joined(example.prompt, as_content(seen), "\n\n" * is_text)
        )
        tokens, remarks = prompt_tokens(
            self._toolkit.shown_to(example), self._tokenizer, self._config
        )
        self._warn_of([x for x in remarks if "max_prompt_length" in x])
        return replace(prompt, token_ids=tokens, example=example)

    def _warn_of(self, remarks: list[str]) -> None:
        if remarks and not self._has_warned:
            self._has_warned = True
            _log.warning("with the environment's first observation, some prompts %s", remarks[0])


def _joined(prompt: Prompt, seen: str, gap: str) -> Prompt:
    """TRL puts nothing between the two."""
    said = prompt if isinstance(prompt, str) else text_of(prompt[-1])
    text = said + gap * bool(said) + seen
    return text if isinstance(prompt, str) else [*prompt[:-1], {**prompt[-1], "content": text}]
