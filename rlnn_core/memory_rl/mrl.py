"""Memory RL: PPO over the turns of conversations that the model sees only through its memory."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import ClassVar, Self

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import HostArray
from rlnn_core.config.mrl import MemoryModelConfig, MRLConfig
from rlnn_core.config.run import RUN_SETTINGS
from rlnn_core.errors import ArgumentTypeError, CheckpointError, ConfigError
from rlnn_core.language import provenance
from rlnn_core.language.data.tables import Source
from rlnn_core.learner import Callback, Counters, Learner, Notes, Record
from rlnn_core.memory_limit import require_room_to_train
from rlnn_core.memory_rl.actor import Actor
from rlnn_core.memory_rl.batches import with_mask
from rlnn_core.memory_rl.collection import ConversationPlayer, MemoryScore
from rlnn_core.memory_rl.conversations import Conversation, tokenized, turns_of
from rlnn_core.memory_rl.curriculum import Curriculum, Listener, Progress, Stage
from rlnn_core.memory_rl.freezing import Phase, actor_rates, critic_rates, phase_at
from rlnn_core.memory_rl.protocols import ACTOR_PARTS, MemoryCritic, MemoryModel, TurnTokenizer
from rlnn_core.memory_rl.reference_model import ReferenceCritic, ReferenceModel
from rlnn_core.memory_rl.update import Updater
from rlnn_core.runtime.default import start_runtime
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import Stateful, require_layout

_COLLECTING, _EVALUATING, _WARMING = 2, 3, 4
"""Each has a random stream of its own."""


class MRL(Learner[MRLConfig]):
    """Memory RL: trains a model to write and read a memory, through a curriculum of stages.

    One step is one epoch: collect, update and evaluate.

    Args:
        config: An `MRLConfig`.
        datasets: Rows, under names that the settings `data` and `eval_data` may then use.
        model: A `MemoryModel`, in place of rlnn's small transformer.
        critic: A `MemoryCritic`, in place of rlnn's own.
        tokenizer: A `TurnTokenizer`, in place of the one that `config` describes.
        listeners: Functions that are called with the learner, an event's name and its details.
        device: Where to train. By default, the best device present.
    """

    algorithm: ClassVar[str] = "mrl"
    _config_type = MRLConfig
    _structural: ClassVar[tuple[str, ...]] = ("model", "memory_aware_critic")
    _adjustable = ("steps", "warm_start_epochs", "warm_start_lr")
    _of_runs = (*RUN_SETTINGS, "save_steps")

    def __init__(
        self,
        config: MRLConfig | None = None,
        *,
        datasets: Mapping[str, Source] | Curriculum | None = None,
        model: MemoryModel | None = None,
        critic: MemoryCritic | None = None,
        tokenizer: TurnTokenizer | None = None,
        listeners: Sequence[Listener] = (),
        device: str | None = None,
    ) -> None:
        self._configure(config)
        config = self.config
        for name, given, kind in (("model", model, MemoryModel), ("critic", critic, MemoryCritic)):
            if given is not None and not isinstance(given, kind):
                raise ArgumentTypeError(f"{name} must have all the members of {kind.__name__}")
        if not isinstance(listeners, list | tuple) or not all(map(callable, listeners)):
            raise ArgumentTypeError("listeners must be a list of functions")
        if not isinstance(datasets, Curriculum):
            datasets = Curriculum(config, datasets, tokenizer)
        self._curriculum, self.tokenizer, self._listeners = datasets, datasets.tokenizer, listeners
        self.runtime = start_runtime(self.engine, device, data_parallel=config.data_parallel)
        if config.batch_size < self.runtime.ranks.size:
            raise ConfigError(f"batch_size={config.batch_size} must give every rank a row")
        if model is None or critic is None:
            _require_room(config.model)
        sizes = self.runtime, config.model, self.tokenizer.vocab_size, config.seed
        self.model = model or ReferenceModel(*sizes)
        self.critic = critic or ReferenceCritic(*sizes, aware=config.memory_aware_critic)
        if critic is None and config.memory_aware_critic:
            layers, _, dim = self.model.memory_shape
            if (layers, dim) != (config.model.num_layers, config.model.dim):
                raise ConfigError(
                    f"to read this memory, set model.num_layers={layers} and model.dim={dim}"
                )
        self._actor = Actor(self.runtime, self.model, self.tokenizer, config)
        self._updater = Updater(self._actor, self.critic)
        # A copy, since an embedding that trained could raise the reward by making all words alike.
        self.reward_embeddings = self._actor.embeddings()
        self.updates = 0
        self.warm_start_report: dict[str, float] = {}
        self._progress, self._ends_stage = Progress(), False

    @property
    def steps(self) -> int:
        """Epochs so far, over all stages."""
        return self.updates

    def learn(self, steps: int | None = None, *, callbacks: Sequence[Callback] = ()) -> Self:
        """Train to the curriculum's end, or until `steps` epochs in all: the last stage goes on."""
        steps = self.config.steps if steps is None else checks.whole_number("steps", steps)
        self.warm_start()
        is_finished = self._is_finished if steps is None else lambda: self.updates >= steps
        self._learn(self.step, is_finished, callbacks)
        return self

    def end_stage(self) -> None:
        """End the stage after this epoch, or between epochs after the next. A stage that has not
        begun is left alone. A listener may call it.
        """
        self._ends_stage = True

    def warm_start(self) -> dict[str, float]:
        """The supervised epochs, once and before any RL. Returns their loss, score and time."""
        config, start = self.config, time.perf_counter()
        if config.warm_start_epochs and not self.warm_start_report and not self.updates:
            rng = self._rng(_WARMING)
            for stage in self._curriculum.stages:
                rates = dict.fromkeys(ACTOR_PARTS, config.warm_start_lr)
                rates["embedding"] *= not stage.settings.freeze_embeddings
                self._actor.parts.use(rates, stage.settings.weight_decay)
                for _ in range(config.warm_start_epochs):
                    batches = self._collector(stage).shuffled(rng)
                    loss = fmean(self._updater.supervise(x, stage.settings, rng) for x in batches)
                    self._require_finite({"the warm start's loss": loss})
            self._actor.parts.use({}, 0.0)
            self.reward_embeddings, seconds = self._actor.embeddings(), time.perf_counter() - start
            self.warm_start_report = {"loss": loss, "seconds": seconds, **self.evaluate()._asdict()}
        return self.warm_start_report

    def step(self) -> Record:
        """One epoch of the current stage. Returns its record."""
        self._name_idle_settings()
        self.warm_start()
        progress = self._progress
        self._ends_stage &= progress.epoch > 0
        stage = self._curriculum.stages[progress.stage]
        settings, collector = stage.settings, self._collector(stage)
        phase = phase_at(settings.unfreeze_epoch, progress.epoch, Phase(*progress.phase))
        self._actor.parts.use(actor_rates(settings, phase), settings.weight_decay)
        self._updater.critic.use(critic_rates(settings), settings.critic_weight_decay)
        where = {"stage": progress.stage + 1, "epoch": progress.epoch, "phase": phase.name}
        emit, progress.phase = collector.emit, list(phase)
        emit("epoch_start", **where)
        episodes = collector.episodes(self._rng(_COLLECTING, self.updates), progress.epoch)
        listened_to = bool(self._listeners or stage.listeners)
        metrics = self._updater.reinforce(episodes, settings, emit if listened_to else None)
        own = np.concatenate([step.rewards for episode in episodes for step in episode.steps])
        metrics["reward_mean"] = float(np.concatenate(self.runtime.ranks.gather(own)).mean())
        self.updates += 1
        self._require_finite(metrics)
        emit("epoch_end", **where, **metrics)
        score = collector.evaluate(self._rng(_EVALUATING), greedy=False, wipe=False)
        emit("eval_end", **where, **score._asdict())
        stalls = progress.stalls(settings, score.reward)
        ends, self._ends_stage = any(self.runtime.ranks.gather(self._ends_stage)) or stalls, False
        if ends or progress.epoch + 1 == settings.epochs:
            emit("stage_end", **where)
        progress.advance(settings.epochs, len(self._curriculum.stages), early=ends)
        scores = {"eval_reward": score.reward, "eval_exact": score.exact}
        return {"steps": self.updates, **where, **metrics, **scores, "stopped_early": ends}

    def evaluate(self, *, wipe_memory: bool = False) -> MemoryScore:
        """The greedy policy on the last stage's held-out conversations.

        `wipe_memory` resets the memory before the last question, which shows what it was worth.
        """
        stage = self._curriculum.stages[-1]
        collector = ConversationPlayer(
            self._actor, stage, self.reward_embeddings, lambda *_, **__: None
        )
        return collector.evaluate(self._rng(_EVALUATING), greedy=True, wipe=wipe_memory)

    def reply(self, history: Sequence[tuple[str, str]], query: str) -> str:
        """The greedy answer, after each (query, answer) of `history` is written to the memory."""
        actor, limit = self._actor, self.config.max_seq_len
        if not isinstance(history, list | tuple):
            raise ArgumentTypeError(f"history must be a list of (query, answer), got {history!r}")
        whole = Conversation(turns_of([*history, (query, "-")]), "history")
        *past, last = tokenized([whole], self.tokenizer, len(whole.turns), limit)[0]
        memory = actor.fresh(self._rng(_EVALUATING), 1)
        for index, turn in enumerate(with_mask([x.joined(limit)]) for x in past):
            memory = actor.write(actor.opened(memory, turn, index == 0), turn)
        unused = np.zeros((1, self._curriculum.stages[-1].max_new_tokens), "f")
        answers, _ = actor.answer(
            memory, [(*last.query, actor.markers.answer)], unused, greedy=True
        )
        return self.tokenizer.decode(answers[0])

    def weights(self) -> dict[str, HostArray]:
        """A copy of the model's, as `part.weight`."""
        return self._actor.parts.named_weights()

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        """Put back what `weights` gave, on any backend. If they do not fit, nothing changes."""
        require_layout(weights, self.weights(), "weights")
        self._actor.parts.set_weights(weights)

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        about, stages = self._opened(path).about, len(self._curriculum.stages)
        if about.get("vocabulary") != self._curriculum.vocabulary_fingerprint():
            raise CheckpointError(f"{path} was made with another vocabulary: its data or tokenizer")
        if about.get("stage", 1) > stages:
            raise CheckpointError(f"{path} is in stage {about['stage']}, and there are {stages}")
        curriculum, config = self._curriculum, self.config
        before = provenance.held_out_before(about, config.seed, config.eval_fraction)
        notes = super().load(path, replay=replay)
        if before:
            curriculum.hold_out(before)
        if about.get("data") not in (None, curriculum.data_fingerprint()):
            provenance.report_changed_data(path, before or None, curriculum.held_out)
        return notes

    def close(self) -> None:
        """It holds nothing that needs closing."""

    def _parts(self) -> dict[str, Stateful]:
        return {
            "actor": self._actor.parts,
            "critic": self._updater.critic,
            "progress": self._progress,
            "counters": Counters(updates=self, reward_embeddings=self, warm_start_report=self),
        }

    def _about(self) -> dict[str, object]:
        return {
            **super()._about(),
            "vocabulary": self._curriculum.vocabulary_fingerprint(),
            "stage": self._progress.stage + 1,
            "data": self._curriculum.data_fingerprint(),
            "held_out": self._curriculum.held_out,
        }

    def _is_finished(self) -> bool:
        return self._progress.is_finished([x.settings.epochs for x in self._curriculum.stages])

    def _collector(self, stage: Stage) -> ConversationPlayer:
        def emit(event: str, **details: object) -> None:
            for listener in (*self._listeners, *stage.listeners):
                listener(self, event, details)

        return ConversationPlayer(self._actor, stage, self.reward_embeddings, emit)

    def _rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, *purpose])


def _require_room(model: MemoryModelConfig) -> None:
    wide = model.feed_forward * model.num_experts
    each_layer = model.dim * (4 * model.dim + 2 * wide + model.num_slots)
    sizes = ("dim", "num_layers", "feed_forward", "num_experts", "num_slots")
    shown = ", ".join(f"{name}={getattr(model, name)}" for name in sizes)
    require_room_to_train(model.num_layers * each_layer, f"a model with {shown}")
