"""Sampling and scoring for later updates while an earlier one trains.

With `max_staleness` η, update b trains on what the weights of update b − η sampled. That is
AReaL's bound, and since no round begins any sooner or later, no result depends on timing.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from rlnn_core.dataflow import Executor, Step
from rlnn_core.language.episodes import Episode, TokenizedPrompt
from rlnn_core.language.rewards.functions import TrainerState
from rlnn_core.language.rewards.logged import Logged
from rlnn_core.language.rewards.scorer import RewardScorer
from rlnn_core.ranks import Ranks

T = TypeVar("T")
SAMPLING, SCORING = DRAWING = "actorGen", "rewInf"


class _Lane:
    """A thread that works in order. Unlike a pool's, it cannot keep a finished program alive."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        Thread(target=self._work, name=f"rlnn-{name}", daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


@dataclass
class _Round:
    futures: list[Future[Any]]
    result: Callable[[], tuple[Step, Logged]]
    """On rank 0, where all of this work is done, since a thread must not wait for other ranks."""


class Overlap:
    def __init__(self, executor: Executor, ranks: Ranks, *, scores_here: bool) -> None:
        """A reward model `scores_here`, in the thread that uses the device."""
        self._executor, self._ranks, self._scores_here = executor, ranks, scores_here
        self._lanes = _Lane("sampling"), _Lane("scoring")
        self._rounds: dict[object, _Round] = {}
        self._logs: list[Logged] = []
        self._begun = 0
        self._sampling: Future[Any] | None = None

    def begin(
        self,
        key: object,
        prompts: Callable[[], Sequence[TokenizedPrompt]],
        context: Mapping[str, Any],
        state: TrainerState,
    ) -> None:
        """With the weights as they are now, unless this round has been begun.

        Its rewards are told the `state` of the update that it is for.
        """
        if key in self._rounds:
            return
        self._begun += 1
        own, context, futures = prompts(), {**context, "round": self._begun}, list[Future[Any]]()
        sample: Callable[[], tuple[list[Episode], float]]
        if (work := self._executor.ask("actor", "sample_later", own, context)) is None:
            step = self._executor._run([SAMPLING], {"prompt": own}, context)
            sample = lambda: (step.data["input_ids"], step.seconds[SAMPLING])  # noqa: E731
        elif self._ranks.rank == 0:
            futures.append(self._lanes[0].submit(partial(_after, self._sampling, work)))
            self._sampling = futures[0]
            sample = futures[0].result
        scorer = self._executor._model_of("rew")
        result: Callable[[], tuple[Step, Logged]] = cache(
            lambda: _scored(scorer, own, *sample(), state)
        )
        if self._ranks.rank == 0 and not self._scores_here:
            futures.append(self._lanes[1].submit(result))
            result = futures[-1].result
        self._rounds[key] = _Round(futures, result)

    def finish(self, key: object) -> Step:
        """Those that were begun earlier are finished too, which frees their environments."""
        keys = list(self._rounds)

        def wait() -> tuple[Step, Logged] | None:
            own = () if self._ranks.rank else keys[: keys.index(key) + 1]
            return [None, *(self._rounds[x].result() for x in own)][-1]

        step, logged = self._ranks.each_unless_stopped(wait)[0]  # type: ignore[misc]
        self._logs.append(logged)
        del self._rounds[key]
        return step

    def take_logs(self) -> list[Logged]:
        logs, self._logs = self._logs, []
        return logs

    def settle(self) -> None:
        """Before anything else uses the rewards or the environments."""
        for each in self._rounds.values() if self._ranks.rank == 0 else ():
            with suppress(Exception):  # Its own update reports it.
                each.result()

    def drop(self, *, wait: bool) -> None:
        futures = [x for each in self._rounds.values() for x in each.futures]
        running = [x for x in reversed(futures) if not x.cancel()]
        for future in running if wait else ():
            future.exception()
        self._sampling = None
        self._rounds.clear()
        self._logs.clear()

    def close(self) -> None:
        self.drop(wait=False)
        for lane in self._lanes:
            lane.close()


def _after(earlier: Future[Any] | None, work: Callable[[], T]) -> tuple[T, float]:
    """A server that has failed one round is not waited for all over again."""
    if earlier is not None:
        earlier.result()
    return _timed(work)


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _scored(
    scorer: RewardScorer,
    prompts: Sequence[TokenizedPrompt],
    episodes: list[Episode],
    sampling_seconds: float,
    state: TrainerState,
) -> tuple[Step, Logged]:
    scorer.take_logged()  # Of a round that failed.
    rewards, seconds = _timed(partial(scorer.score, episodes, state))
    data: dict[str, list[Any]] = {"prompt": list(prompts), "input_ids": episodes}
    data |= {"rew": rewards.totals.tolist(), "rew_parts": rewards.parts_by_row()}
    times = {SAMPLING: sampling_seconds, SCORING: seconds}
    return Step(data, {name: {} for name in DRAWING}, times), scorer.take_logged()
