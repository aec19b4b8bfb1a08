"""One episode as it unfolds. Sampled tokens are kept as they are, and the rest are appended."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from rlnn_core.errors import RewardError
from rlnn_core.language.agents.runner import Pending, TooSlowError
from rlnn_core.language.agents.toolkit import Toolkit
from rlnn_core.language.chat.tool_calls import Call
from rlnn_core.language.chat.turns import Turns
from rlnn_core.language.data.messages import Message
from rlnn_core.language.episodes import Episode, FinishReason, Local, Outcome, TokenizedPrompt
from rlnn_core.language.sampling.turns import Speech, TurnEnd

_MOST_CALLS_A_TURN = 32
_MOST_CHARACTERS_A_TOKEN = 256


class Dialogue(Speech):
    def __init__(
        self,
        prompt: TokenizedPrompt,
        ends: TurnEnd,
        most_tokens: int,
        most_turns: int,
        turns: Turns,
        toolkit: Toolkit,
        environment: Any,
        opening: str,
    ) -> None:
        super().__init__(prompt, ends, most_tokens)
        self._turns, self._toolkit, self._environment = turns, toolkit, environment
        name = toolkit.name_for(prompt.example)
        self._tools, self._opening = toolkit.tools_of(name, environment), opening
        self._is_text = environment is not None and toolkit.kinds[name].is_text
        self._most_turns, self._taken, self._calls, self._errors = most_turns, 0, 0, 0
        self._messages: list[Message] = []
        self._awaited: list[tuple[str | None, Pending]] = []
        self._reward: float | None = 0.0 if self._is_text else None
        self._last_text = ""
        self._exception: str | None = None

    def end_turn(self, reason: FinishReason) -> None:
        """Start on the answer to it, if it needs one."""
        turn = self._turns.read(self.turn, self._opening, self._tools)
        self._messages.append(turn.message)
        self._last_text, self._taken, start = turn.text, self._taken + 1, self._toolkit.runner.start
        if reason == "length" or not (turn.calls or self._is_text):
            self.finish_reason = reason
        elif not turn.calls:
            self._awaited = [
                (None, start(partial(self._environment.step, turn.message["content"])))
            ]
        elif self._taken == self._most_turns:
            self.finish_reason = "turns"
        else:
            self._awaited = [(x.name, self._started(x)) for x in turn.calls[:_MOST_CALLS_A_TURN]]
            self._calls += len(self._awaited)

    def hear(self) -> None:
        answers = [self._answer(name, pending) for name, pending in self._awaited]
        if self.finish_reason is None and self._taken == self._most_turns:
            self.finish_reason = "turns"
        if self.finish_reason is not None:
            return
        stopped = self.token_ids[-1] in self.ends.stop_ids
        size = sum(len(str(answer["content"])) for answer in answers)
        fits = size <= _MOST_CHARACTERS_A_TOKEN * self.room  # Or it is not worth encoding.
        arguments = self._toolkit.shown_to(self.prompt.example).template_arguments
        between = self._turns.between(answers, arguments)[stopped:] if fits else []
        if not fits or len(between) >= self.room:
            self.finish_reason = "length"
            return
        self._messages += answers
        self.read(between)

    def episode(self, version: int, *, with_log_probs: bool) -> Episode:
        episode, own = super().episode(version, with_log_probs=with_log_probs), self._environment
        if (own_reward := getattr(own, "get_reward", None)) is not None:
            try:
                self._add_reward(self._toolkit.runner.start(own_reward)(), "get_reward")
            except RewardError:
                raise
            except Exception as error:
                raise RewardError(
                    f"the environment's get_reward raised {error!r} on {self.prompt.example.place}"
                ) from error
        counts = self._taken, self._calls, self._errors, self._exception
        outcome = Outcome(self._last_text, self._reward, Local(own), *counts)
        return episode.with_turns(self._messages, outcome)

    def _started(self, call: Call) -> Pending:
        if call.error or call.name not in self._tools:
            known = f"there is no tool {call.name}; there are {', '.join(self._tools)}"
            return partial(_fail, call.error or known)
        return self._toolkit.runner.start(partial(self._tools[call.name], **call.arguments))

    def _answer(self, tool: str | None, pending: Pending) -> Message:
        message = {"role": "user"} if tool is None else {"role": "tool", "name": tool}
        try:
            result = pending()
            if tool is not None:
                return {**message, "content": as_content(result)}
        except Exception as error:
            self._errors += 1
            if not isinstance(error, _BadCallError):
                self._exception = self._exception or f"{tool or 'step'} raised {error!r:.200}"
            if isinstance(error, TooSlowError):
                self._toolkit.discard(self._environment)
            return {**message, "content": as_content({"error": str(error) or type(error).__name__})}
        return {**message, "content": as_content(self._stepped(result))}

    def _stepped(self, result: object) -> object:
        """Takes in the reward and the end, and gives the observation."""
        if not (isinstance(result, tuple) and 3 <= len(result) <= 5):
            raise RewardError(
                f"the environment's step must return (observation, reward, done), got "
                f"{result!r:.60}; or give step type hints and a docstring, to make it a tool"
            )
        observation, reward, done, *rest = result
        self._add_reward(reward, "step")
        if done or (len(rest) == 2 and rest[0]):
            self.finish_reason = "stop"
        return observation

    def _add_reward(self, reward: Any, method: str) -> None:
        if reward is None:
            return
        reward = reward.item() if getattr(reward, "ndim", 1) == 0 else reward
        if not (isinstance(reward, Real) and abs(float(reward)) < 3e38):
            raise RewardError(
                f"the environment's {method} must give a finite reward or None, got "
                f"{reward!r:.60} on {self.prompt.example.place}"
            )
        self._reward = (self._reward or 0.0) + float(reward)


class _BadCallError(Exception):
    pass


def _fail(reason: str) -> None:
    raise _BadCallError(reason)


def as_content(result: object) -> str:
    """A list of text parts is joined, and anything else is printed."""
    parts: Sequence[Any] = result if isinstance(result, list) else ()
    if parts and all(isinstance(x, Mapping) and x.get("type") == "text" for x in parts):
        result = "".join(str(part.get("text", "")) for part in parts)
    return str(result).encode(errors="replace").decode()
