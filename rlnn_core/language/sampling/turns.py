"""Sampling episodes side by side, a turn at a time, over one KV cache."""

from collections.abc import Callable, Collection, Sequence
from statistics import fmean

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.batching import padded, width_bucket
from rlnn_core.language.episodes import Episode, FinishReason, TokenizedPrompt
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Completions, Sampling
from rlnn_core.language.sampling.generation import Generator, on_host

_NARROWEST = 8


class TurnEnd:
    def __init__(
        self, stop_ids: Collection[int], strings: Sequence[str], spelt: Callable[[Tokens], str]
    ) -> None:
        self.stop_ids, self._strings, self._spelt = stop_ids, strings, spelt
        # A token is at least a byte. One more keeps a tokenizer from dropping a first space.
        self._reach = 1 + max((len(text.encode()) for text in strings), default=0)

    def is_at(self, turn: Tokens) -> bool:
        if turn[-1] in self.stop_ids or not self._strings:
            return turn[-1] in self.stop_ids
        tail = self._spelt(turn[-self._reach :])
        return any(text in tail for text in self._strings)


class Speech:
    """An episode of one turn. A subclass may answer each turn, so that there is another."""

    def __init__(self, prompt: TokenizedPrompt, ends: TurnEnd, most_tokens: int) -> None:
        self.prompt, self.ends, self._most = prompt, ends, most_tokens
        self.token_ids: list[int] = []
        self.turn: list[int] = []
        """The tokens of the model's present turn."""
        self.unread: list[int] = []
        """Those that the model must take in before its next turn."""
        self.finish_reason: FinishReason | None = None
        self._chosen: list[bool] = []
        self._log_probs: list[float] = []

    @property
    def room(self) -> int:
        return self._most - len(self.token_ids)

    @property
    def noise(self) -> HostArray:
        """For the tokens to come. It goes by position, so no way of batching changes an episode."""
        return self.prompt.uniform[min(len(self.token_ids), self._most - 1) :]

    def say(self, token: int, log_prob: float) -> bool:
        """Whether the turn goes on after this token."""
        self.token_ids.append(token)
        self.turn.append(token)
        self._chosen.append(True)
        self._log_probs.append(log_prob)
        if (ended := self.ends.is_at(self.turn)) or not self.room:
            self.end_turn("stop" if ended else "length")
        return not ended and self.room > 0

    def end_turn(self, reason: FinishReason) -> None:
        self.finish_reason = reason

    def hear(self) -> None:
        """Wait for the answer to a turn that did not finish the episode, and `read` it."""

    def read(self, token_ids: Tokens) -> None:
        self.unread, self.turn = [self.token_ids[-1], *token_ids], []
        self.token_ids += token_ids
        self._chosen += [False] * len(token_ids)
        self._log_probs += [0.0] * len(token_ids)

    def episode(self, version: int, *, with_log_probs: bool) -> Episode:
        own = [x for x, chosen in zip(self._log_probs, self._chosen, strict=True) if chosen]
        return Episode(
            self.prompt,
            self.token_ids,
            loss_mask=None if all(self._chosen) else self._chosen,
            sampler_log_probs=self._log_probs if with_log_probs else None,
            policy_version=version,
            finish_reason=self.finish_reason or "length",
            mean_log_prob=fmean(own),
        )


def play(generator: Generator, speeches: Sequence[Speech], sampling: Sampling) -> None:
    """A row that has ended its turn rides along until all have, and then takes back those steps.

    That leaves gaps in the cache. Where a model cannot have gaps, or they have used up the room,
    the episodes so far are read afresh.
    """
    while live := [x for x in speeches if x.finish_reason is None]:
        prompts = [(*x.prompt.token_ids, *x.token_ids) for x in live]
        room = sampling.max_new_tokens * (1 if type(live[0]) is Speech else 2)
        keeps = generator.can_retract(max(map(len, prompts)), room)
        room = room if keeps else sampling.max_new_tokens
        drawn, state = generator.start(
            prompts, sampling._replace(max_new_tokens=room), _noise(live)
        )
        rows = live + live[:1] * (drawn[0].shape[0] - len(live))
        real, idle = np.arange(len(rows)) < len(live), np.zeros(len(rows), np.int32)
        speaks = real.copy()
        while real.any():
            tokens, log_probs = on_host(generator.engine, drawn, speaks)
            for row in np.flatnonzero(speaks):
                speaks[row] = rows[row].say(int(tokens[row]), float(log_probs[row]))
            for row in () if speaks.any() else np.flatnonzero(real):
                if rows[row].finish_reason is None:
                    rows[row].hear()
            real &= [x.finish_reason is None for x in rows]
            if real.any() and (shrunk := generator.shrink_now(state, real)):
                state, kept = shrunk
                real = np.arange(len(kept)) < real.sum()
                rows, tokens = [rows[row] for row in kept], tokens[kept]
                idle, speaks = idle[kept], speaks[kept] & real
            if speaks.any():
                following = tokens.astype(np.int32)[:, None]
                drawn, state = generator.advance(following, state, sampling, _noise(rows))
                idle, room = idle + ~speaks, room - 1
            elif real.any():
                unread = [x.unread if y else [0] for x, y in zip(rows, real, strict=True)]
                width = width_bucket(max(map(len, unread)), _NARROWEST)
                room -= width
                if not keeps or room < max(rows[row].room for row in np.flatnonzero(real)):
                    break
                chunk = padded(unread, (len(rows), width), np.int32)
                lengths = np.array(list(map(len, unread)), np.int32)
                drawn, state = generator.resume(chunk, lengths, idle, state, sampling, _noise(rows))
                idle, speaks = np.zeros_like(idle), real.copy()


def play_by_turns(
    complete: Callable[[Sequence[Tokens], Sampling, HostArray], Completions],
    speeches: Sequence[Speech],
    sampling: Sampling,
) -> bool:
    """For a user's sampler, which is asked for each turn. Says whether it gave log-probs."""
    scored = True
    while live := [x for x in speeches if x.finish_reason is None]:
        most = max(x.room for x in live)
        uniform = padded([x.noise[:most] for x in live], (len(live), most), np.float32)
        prompts = [(*x.prompt.token_ids, *x.token_ids) for x in live]
        turns, log_probs = complete(prompts, sampling._replace(max_new_tokens=most), uniform)
        scored &= log_probs is not None
        for row, (speech, turn) in enumerate(zip(live, turns, strict=True)):
            if all(map(speech.say, turn, log_probs[row] if log_probs else [np.nan] * len(turn))):
                speech.end_turn("length")
        for speech in live:
            if speech.finish_reason is None:
                speech.hear()
    return scored


def _noise(rows: Sequence[Speech]) -> HostArray:
    return np.array([speech.noise[0] for speech in rows], np.float32)
