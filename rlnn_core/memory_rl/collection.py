"""Playing conversations through the memory, and scoring the answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.memory_rl.actor import Actor
from rlnn_core.memory_rl.batches import Answers, Padded, own_rows, with_mask
from rlnn_core.memory_rl.conversations import Dialogue, Turn
from rlnn_core.memory_rl.curriculum import Stage
from rlnn_core.memory_rl.reward import MemoryReward, RewardMode

Emit: TypeAlias = Callable[..., None]
"""Tells the listeners of an event: `emit(name, **details)`."""


class TurnRecord(NamedTuple):
    written: Padded
    """The turn before, which this step writes to the memory."""
    memory: Array
    """After that write."""
    state: Padded
    """What the critic sees: that turn and the new query."""
    answers: Answers
    log_probs: HostArray
    rewards: HostArray
    exact: HostArray


class MemoryEpisode(NamedTuple):
    """One batch of conversations. Its starting memory is kept, so that a replay is the same."""

    start: Array
    was_reset: bool
    steps: list[TurnRecord]


class MemoryScore(NamedTuple):
    reward: float
    """The mean over all follow-ups."""
    exact: float
    """The share of last answers that equal their reference, token for token."""


def scoring(strategy: str, step: int, steps: int) -> tuple[RewardMode, int, int | None]:
    """For follow-up `step`, from 1: the mode, the saved turn, and the one for the running mean."""
    if strategy != "long_range":
        return RewardMode.STANDARD, step - 1, step - 2 if step >= 2 else None
    previous = step - 2 if step >= 3 else None
    if step == 1:
        return RewardMode.NEGATIVE, 0, previous
    if step == steps:
        return RewardMode.LONG_RANGE, 0, previous
    return RewardMode.STANDARD, step - 1, previous


@dataclass(frozen=True)
class ConversationPlayer:
    """Each rank plays its rows of a batch. Noise is drawn for all rows, so ranks change nothing."""

    actor: Actor
    stage: Stage
    embeddings: HostArray
    emit: Emit

    def episodes(self, rng: np.random.Generator, epoch: int) -> list[MemoryEpisode]:
        settings = self.stage.settings
        episodes: list[MemoryEpisode] = []
        carries = settings.random_resets and epoch >= settings.random_resets_from
        for batch in self.shuffled(rng):
            keeps = carries and rng.random() >= settings.random_resets_ratio and episodes != []
            episodes.append(self.play(batch, rng, episodes[-1].steps[-1].memory if keeps else None))
            self.emit("episode_collected", episode=len(episodes) - 1, **_means(episodes[-1]))
        return episodes

    def shuffled(self, rng: np.random.Generator) -> Iterator[list[Dialogue]]:
        """Whole batches only."""
        size, order = self.actor.config.batch_size, rng.permutation(len(self.stage.train))
        for start in range(0, len(order) - size + 1, size):
            yield [self.stage.train[index] for index in order[start : start + size]]

    def evaluate(self, rng: np.random.Generator, *, greedy: bool, wipe: bool) -> MemoryScore:
        held_out, size, table = self.stage.held_out, self.actor.config.batch_size, []
        for start in range(0, len(held_out), size):
            batch = held_out[start : start + size]
            filled = batch + batch[:1] * (size - len(batch))
            steps = self.play(filled, rng, greedy=greedy, wipe=wipe, training=False).steps
            own = np.stack([np.mean([x.rewards for x in steps], axis=0), steps[-1].exact], axis=1)
            table.append(np.concatenate(self.actor.runtime.ranks.gather(own))[: len(batch)])
            self.emit("eval_episode_end", reward=float(table[-1][:, 0].mean()))
        return MemoryScore(*map(float, np.concatenate(table).mean(axis=0)))

    def play(
        self,
        batch: Sequence[Dialogue],
        rng: np.random.Generator,
        carried: Array = None,
        *,
        greedy: bool = False,
        wipe: bool = False,
        training: bool = True,
    ) -> MemoryEpisode:
        actor, settings, config = self.actor, self.stage.settings, self.actor.config
        rows, limit = own_rows(actor.runtime.ranks, len(batch)), config.max_seq_len
        fresh = actor.fresh(rng, len(batch))[:, rows]
        uniform = rng.random((settings.steps, len(batch), self.stage.max_new_tokens), "f")[:, rows]
        reward = MemoryReward(self.embeddings, settings.reward)
        first, *later = zip(*batch[rows], strict=True)
        history = [with_mask([x.joined(limit) for x in first])]
        start = fresh if carried is None else carried
        memory, before, steps = actor.opened(start, history[0], carried is None), first, []
        for step, wanted in enumerate(later, 1):
            memory = fresh if wipe and step == settings.steps else actor.write(memory, history[-1])
            prompts = [(*turn.query, actor.markers.answer) for turn in wanted]
            tokens, log_probs = actor.answer(memory, prompts, uniform[step - 1], greedy=greedy)
            given = tuple(
                Turn(x.query, (actor.markers.answer, *y))
                for x, y in zip(wanted, tokens, strict=True)
            )
            mode, saved, previous = scoring(settings.strategy, step, settings.steps)
            texts = [with_mask([turn.answer for turn in turns]) for turns in (given, wanted)]
            earlier = None if previous is None else history[previous]
            rewards = reward(texts[0], texts[1], history[saved], earlier, mode=mode)
            self.emit(
                "reward", step=step, mode=mode, rewards=rewards, answers=tokens, training=training
            )
            states = [(*x.joined(limit), *y.query) for x, y in zip(before, wanted, strict=True)]
            steps.append(
                TurnRecord(
                    history[-1],
                    memory,
                    with_mask([state[: config.critic_max_len] for state in states]),
                    Answers.of(prompts, tokens, log_probs.shape[1]),
                    log_probs,
                    rewards.astype("f"),
                    np.array([x == y for x, y in zip(given, wanted, strict=True)]),
                )
            )
            before = wanted if settings.teacher_forcing else given
            history.append(with_mask([turn.joined(limit) for turn in before]))
        return MemoryEpisode(start, carried is None, steps)


def _means(episode: MemoryEpisode) -> dict[str, object]:
    reward = float(np.mean([step.rewards for step in episode.steps]))
    return {"reward": reward, "was_reset": episode.was_reset}
