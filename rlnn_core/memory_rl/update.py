"""Training on episodes: PPO over turns, and the supervised warm start."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.errors import ModelError
from rlnn_core.maths.advantages import gae
from rlnn_core.maths.policy_losses import entropy_bonus, policy_loss
from rlnn_core.maths.reductions import aggregate
from rlnn_core.maths.surrogates import RatioClip
from rlnn_core.maths.value_losses import squared_value_loss
from rlnn_core.maths.whitening import whiten
from rlnn_core.memory_rl.actor import Actor
from rlnn_core.memory_rl.batches import Answers, Padded, own_rows, with_mask
from rlnn_core.memory_rl.collection import Emit, MemoryEpisode
from rlnn_core.memory_rl.conversations import Dialogue
from rlnn_core.memory_rl.parts import TrainedParts
from rlnn_core.memory_rl.protocols import CRITIC_PARTS, MemoryCritic, Parts
from rlnn_core.memory_rl.stage_settings import StageSettings
from rlnn_core.records import Estimate, Loss, mean_numbers

Metrics = dict[str, float]


def estimate(
    rewards: HostArray, values: HostArray, gamma: float, lam: float
) -> Estimate[HostArray]:
    """GAE over [..., turns], where every row is one whole episode."""
    last = np.broadcast_to(np.arange(rewards.shape[-1]) == rewards.shape[-1] - 1, rewards.shape)
    return gae(rewards, values, np.roll(values, -1, -1), terminated=last, gamma=gamma, lam=lam)


class Updater:
    """Each loss is its rank's share of the whole batch's, so that the ranks' gradients add up."""

    def __init__(self, actor: Actor, critic: MemoryCritic) -> None:
        self._actor, self._critic, self._config = actor, critic, actor.config
        self._runtime, self._ranks = actor.runtime, actor.runtime.ranks
        self.critic = TrainedParts(
            actor.runtime, critic.parts, CRITIC_PARTS, actor.config.max_grad_norm
        )
        self._value = self.critic.staged(self._values)
        self._tracks = actor.parts.has_statistics()

    def targets(self, episodes: Sequence[MemoryEpisode]) -> tuple[HostArray, HostArray]:
        """Advantages, standardised over all ranks, and returns: each [episode, row, turn]."""
        host, config = self._runtime.engine.to_numpy, self._config
        rewards = np.array([np.stack([x.rewards for x in each.steps], 1) for each in episodes])
        values = np.array(
            [np.stack([host(self._value(x.memory, x.state)) for x in e.steps], 1) for e in episodes]
        )
        advantages, returns = estimate(rewards, values, config.gae_gamma, config.gae_lambda)
        standard = self._ranks.globally(
            lambda x: whiten(x, ddof=1, eps_on="std"), advantages, axis=1
        )
        return standard, returns

    def reinforce(
        self, episodes: Sequence[MemoryEpisode], settings: StageSettings, emit: Emit | None
    ) -> Metrics:
        """`emit` is None if nothing listens, and then no step waits for the device."""
        (advantages, returns), coef = self.targets(episodes), np.array(settings.entropy_coef, "f")
        counts = [[self._count(step.answers) for step in episode.steps] for episode in episodes]
        outcomes = []
        for update_epoch in range(settings.update_epochs):
            if emit:
                emit("update_epoch_start", update_epoch=update_epoch)
            for index, (start, was_reset, steps) in enumerate(episodes):
                inputs = [
                    (step.answers, step.log_probs, advantages[index, :, t], coef, counts[index][t])
                    for t, step in enumerate(steps)
                ]
                turns = [step.written for step in steps]
                replay = self._replay(self._actor_loss, start, was_reset, turns, inputs, settings)
                for t, (memory, outcome) in enumerate(replay):
                    target = returns[index, :, t]
                    fit = self.critic.step(self._critic_loss, memory, steps[t].state, target)
                    outcomes.append(outcome | {f"critic_{name}": x for name, x in fit.items()})
                    if emit:
                        emit("batch_updated", episode=index, step=t + 1, **self._means([outcome]))
                        emit("critic_updated", episode=index, step=t + 1, **self._means([fit]))
            if emit:
                emit("update_epoch_end", update_epoch=update_epoch)
        for start, _, steps in episodes:
            self._track(start, steps[0].written)
            for before, step in pairwise(steps):
                self._track(before.memory, step.written)
        return self._means(outcomes)

    def supervise(
        self, batch: Sequence[Dialogue], settings: StageSettings, rng: np.random.Generator
    ) -> float:
        """One step on each follow-up's own answer. Returns the mean cross-entropy."""
        actor, rows = self._actor, own_rows(self._ranks, len(batch))
        turns, inputs = list(zip(*batch[rows], strict=True)), []
        for wanted in turns[1:]:
            prompts = [(*turn.query, actor.markers.answer) for turn in wanted]
            answers = Answers.of(prompts, [turn.answer[1:] for turn in wanted])
            inputs.append((answers, self._count(answers)))
        written = [
            with_mask([x.joined(self._config.max_seq_len) for x in row]) for row in turns[:-1]
        ]
        start = actor.fresh(rng, len(batch))[:, rows]
        replay = self._replay(self._supervised_loss, start, True, written, inputs, settings)
        return self._means([outcome for _, outcome in replay])["loss"]

    def _replay(
        self,
        loss_fn: Callable[..., Loss[Array]],
        start: Array,
        was_reset: bool,
        turns: Sequence[Padded],
        inputs: Sequence[tuple[object, ...]],
        settings: StageSettings,
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        """One actor step for each turn, which makes the latest writes again with gradients."""
        memories = [self._actor.opened(start, turns[0], was_reset)]
        for step, own in enumerate(inputs, 1):
            first = max(0, step - settings.gradient_writes)
            outcome = self._actor.parts.step(loss_fn, memories[first], turns[first:step], *own)
            memories.append(outcome.pop("memory"))
            yield memories[-1], outcome

    def _rewritten(self, parts: Parts, memory: Array, turns: Sequence[Padded]) -> Array:
        for turn in turns:
            memory = self._actor.written(parts, memory, turn)
        return memory

    def _actor_loss(
        self,
        parts: Parts,
        memory: Array,
        turns: Sequence[Padded],
        answers: Answers,
        old_log_probs: Array,
        advantages: Array,
        entropy_coef: Array,
        tokens: Array,
    ) -> Loss[Array]:
        memory, mask = self._rewritten(parts, memory, turns), answers.own.mask
        scores, auxiliary = self._actor.scores(parts, memory, answers, as_sampled=True)
        clipped = policy_loss(
            scores.log_probs,
            old_log_probs,
            advantages,
            mask,
            surrogate=RatioClip(self._config.clip_eps),
            advantages_per="row",
            denominator=tokens,
        )
        share = clipped.metrics.pop("count") / tokens
        metrics = {name: x * share for name, x in clipped.metrics.items()}
        metrics["policy_loss"] = clipped.value
        metrics["entropy"] = aggregate(scores.entropy, mask, denominator=tokens)
        bonus = entropy_bonus(scores.entropy, mask, coef=entropy_coef, denominator=tokens)
        return self._with_auxiliary(clipped.value + bonus, auxiliary, {**metrics, "memory": memory})

    def _supervised_loss(
        self, parts: Parts, memory: Array, turns: Sequence[Padded], answers: Answers, tokens: Array
    ) -> Loss[Array]:
        memory = self._rewritten(parts, memory, turns)
        scores, auxiliary = self._actor.scores(parts, memory, answers)
        loss = -aggregate(scores.log_probs, answers.own.mask, denominator=tokens)
        return self._with_auxiliary(loss, auxiliary, {"memory": memory})

    def _with_auxiliary(
        self, loss: Array, auxiliary: Array, metrics: dict[str, Array]
    ) -> Loss[Array]:
        if not self._config.use_moe_aux_loss:
            return Loss(loss, metrics)
        share = auxiliary / self._ranks.size
        return Loss(loss + self._config.moe_aux_loss_scale * share, {**metrics, "aux_loss": share})

    def _values(self, parts: Parts, memory: Array, state: Padded) -> Array:
        seen = memory if self._config.memory_aware_critic else None
        values = self._critic.values(parts, seen, *self._runtime.split(state))
        if tuple(values.shape) != tuple(state.ids.shape[:1]):
            raise ModelError(
                f"the critic gave shape {tuple(values.shape)}, and not one value a row"
            )
        return values

    def _critic_loss(
        self, parts: Parts, memory: Array, state: Padded, returns: Array
    ) -> Loss[Array]:
        values, rows = self._values(parts, memory, state), self._config.batch_size
        return Loss(squared_value_loss(values, returns, scale=1.0, denominator=rows), {})

    def _track(self, memory: Array, turn: Padded) -> None:
        """Running statistics move only here, so that they cannot part a replay from its episode."""
        if self._tracks:
            rows = [list(ids[mask]) for ids, mask in zip(*turn, strict=True)]
            host = (
                memory if isinstance(memory, np.ndarray) else self._runtime.engine.to_numpy(memory)
            )
            memories, shares = zip(*self._ranks.gather((host, rows)), strict=True)
            self._actor.track(
                np.concatenate(memories, 1), with_mask([x for s in shares for x in s])
            )

    def _count(self, answers: Answers) -> HostArray:
        return np.array(sum(self._ranks.gather(int(answers.own.mask.sum()))), "f")

    def _means(self, outcomes: Sequence[dict[str, Array]]) -> Metrics:
        host = self._runtime.engine.to_numpy
        own = mean_numbers(
            [{name: float(host(x)) for name, x in each.items()} for each in outcomes]
        )
        shares = self._ranks.gather(own)
        return {
            k: x if k.endswith("grad_norm") else sum(s[k] for s in shares) for k, x in own.items()
        }
