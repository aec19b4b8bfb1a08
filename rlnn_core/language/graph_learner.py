"""A learner of language models whose update is one step of a dataflow graph."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.dataflow import Executor, ModelCall, ParamReallocHook, RayExecutor, Step
from rlnn_core.dataflow.worker import Interface
from rlnn_core.errors import ArgumentValueError, ConfigError, GraphError
from rlnn_core.language import diagnostics
from rlnn_core.language import interfaces as usual
from rlnn_core.language.agents.toolkit import Factories, Tool
from rlnn_core.language.data.examples import Example
from rlnn_core.language.data.tables import Source
from rlnn_core.language.episodes import (
    Episode,
    TokenizedPrompt,
    copies_of,
    sampling_noise,
)
from rlnn_core.language.language_learner import LanguageLearner
from rlnn_core.language.model.memory_estimate import Work, advising
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.model_makers import ModelMakers
from rlnn_core.language.overlap import Overlap
from rlnn_core.language.protocols import AnyTokenizer, Sampler
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.language.rewards.logged import Logged, with_logged
from rlnn_core.language.rewards.weighted import Scored
from rlnn_core.language.serving.client import find_server
from rlnn_core.language.serving.gguf_file import require_convertible
from rlnn_core.language.serving.llama_cpp import LlamaCppServer
from rlnn_core.language.serving.server import Server
from rlnn_core.language.serving.source import ServerSource
from rlnn_core.learner import Notes, Record
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import State, Stateful

_USUAL: dict[str, Interface] = {
    "generate": usual.generate,
    "reward": usual.reward,
    "score": usual.score,
}
_log = logging.getLogger("rlnn")


class GraphLearner(LanguageLearner[LanguageConfig]):
    """Your own algorithm for language models, given as a graph of model calls.

    The dataset's one key is `prompt`. The roles `actor`, `ref`, `critic` and `rew` are ready made.

    Args:
        calls: The `ModelCall`s of one update.
        config: A `LanguageConfig`, for the model, data, rewards and schedule.
        interfaces: Functions that the calls name, beside `generate`, `reward` and `score`.
        models: For each role of your own, a function that makes its model.
        data, eval_data, rewards, tools, environment_factory: As for `GRPO`.
        model, tokenizer, sampler, device: As for `GRPO`.
    """

    algorithm = "graph"
    _config_type = LanguageConfig
    _overlap: Overlap | None = None

    def __init__(
        self,
        calls: Sequence[ModelCall],
        config: LanguageConfig | None = None,
        *,
        interfaces: Mapping[str, Interface] | None = None,
        models: Mapping[str, Callable[[], object]] | None = None,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Sequence[RewardFunction | str] | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: Factories | None = None,
        model: Module | None = None,
        tokenizer: AnyTokenizer | None = None,
        sampler: Sampler | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(
            config,
            device,
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            tools=tools,
            environment_factory=environment_factory,
            model=model,
            tokenizer=tokenizer,
        )
        config, ranks = self.config, self.runtime.ranks
        self._calls, self._loads, self._rounds, self._idle_updates = list(calls), 0, 0, 0
        self._has_usual_scorer = "rew" not in (models or {})
        if missing := sorted({"actor", "rew"} - {call.role for call in calls}):
            raise GraphError(f"the graph needs a call on the role {missing[0]!r}")
        if config.use_compile and not self.runtime.compiles:
            _log.warning("use_compile does not apply on %s, which runs eagerly", self.engine.name)
        device = self.runtime.device
        if config.executor == "ray":  # An actor numbers the GPUs that it is given from 0.
            device = None if config.ray_gpus else device.partition(":")[0]
        trained = {call.role for call in calls if call.is_train}
        hooks = [x for call in calls for x in (*call._pre_hooks, *call._post_hooks)]
        usual_models = ModelMakers(
            self.engine.name,
            device,
            config,
            self._start.origin,
            self.tokenizer,
            self._start.model,
            self._task.rewards,
            sampler,
            self._agent,
            reference_changes="ref" in trained
            or any(isinstance(x, ParamReallocHook) for x in hooks),
        )
        makers, known = (
            {**usual_models.makers(), **(models or {})},
            {**_USUAL, **(interfaces or {})},
        )
        server = self._find_server(sampler, models)
        with self._loading(self._work()):
            if config.executor == "local":
                self.executor = Executor(calls, makers, interfaces=known, ranks=ranks)
                usual_models.finish()
            else:
                self.executor = RayExecutor(
                    calls,
                    makers,
                    interfaces=known,
                    address=config.ray_address,
                    cpus=config.ray_cpus,
                    gpus=self._gpus_each(),
                )
        for role in self.executor.changing:
            self.executor.require(role, "state", "restore")
        self._served = None
        if server is not None:
            actor, prompts = self.executor._model_of("actor"), list(self._tokens.values())
            self._served = ServerSource(server, self._start, prompts, actor, self._agent)
            actor.source = self._served

    @property
    def model(self) -> Module:
        """The actor's native module."""
        if self.config.executor != "local":
            raise ArgumentValueError("the model lives in a Ray worker; use weights() or export()")
        return self.executor.ask("actor", "module")

    def step(self) -> Record:
        """One update on the next prompts: sample, score and train. Returns its record."""
        try:
            record = super().step()
        except Exception:
            self._forget_rounds_ahead()
            raise
        if not self._has_usual_scorer:
            return record
        logs = self._take_logs()
        parts = [row for log in logs for row in log.parts]
        for sample, row in zip(self.samples, parts, strict=False):  # A graph need not give them.
            if len(parts) == len(self.samples) and not sample["rewards"]:
                sample["rewards"] = {name: float(score) for name, score in row.items()}
        return with_logged(record, logs)

    def weights(self) -> dict[str, HostArray]:
        """A copy of the actor's weights that train, under the same names on every backend."""
        return dict(self.executor.ask("actor", "weights"))

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        self._loads += 1
        self._forget_rounds_ahead()
        return super().load(path, replay=replay)

    def close(self) -> None:
        if self._overlap is not None:
            self._overlap.close()
        if self._served is not None:
            self._served.close()
        self.executor.close()
        super().close()

    def _find_server(
        self, sampler: Sampler | None, models: Mapping[str, object] | None
    ) -> Server | None:
        config, origin, stop_ids = self.config, self._start.origin, self.tokenizer.stop_ids
        if config.sampler_url is None:
            return None
        if sampler is not None or "actor" in (models or {}):
            raise ArgumentValueError("sampler_url cannot serve your own sampler or actor; drop one")
        server = self.runtime.ranks.first(lambda: find_server(config, stop_ids))
        if origin is not None and isinstance(server, LlamaCppServer):
            require_convertible(origin.folder, stop_ids)
        return server

    def _take_logs(self) -> list[Logged]:
        if self._overlap is not None:
            return self._overlap.take_logs()
        return self.runtime.ranks.gather(self.executor.ask("rew", "take_logged"))

    def _forget_rounds_ahead(self) -> None:
        """Their prompts follow from their updates' numbers, and so are sampled again."""
        if self._overlap is not None:
            self._overlap.drop(wait=True)

    def _ask_in_turn(self, role: str, method: str, *arguments: object) -> Any:
        """Rewards and environments serve one thread at a time."""
        if self._overlap is not None:
            self._overlap.settle()
        with advising(self._footprint):
            return self.executor.ask(role, method, *arguments)

    def _work(self) -> Work:
        config, roles = self.config, {call.role for call in self._calls}
        judge = config.reward_model
        return Work(
            max(map(len, self._tokens.values())),
            config.max_new_tokens,
            config.sequences_per_update,
            samples=True,
            reference="ref" in roles,
            critic="critic" in roles,
            frozen=[Origin.find(judge, setting="reward_model")] if judge else [],
        )

    def _gpus_each(self) -> float:
        """Local Ray believes whatever it is told, so the count is checked here."""
        config, replicas = self.config, len({call.model_name for call in self._calls})
        present = sum(name.startswith(("cuda:", "gpu:")) for name in self.engine.devices())
        if config.ray_address is not None:
            return config.ray_gpus
        if config.ray_gpus * replicas > present:
            raise ConfigError(
                f"ray_gpus={config.ray_gpus:g} for each of {replicas} replicas is more than the "
                f"{present} GPUs here"
            )
        on_gpu = present and not self.runtime.device.startswith("cpu")
        return config.ray_gpus or (100 // math.ceil(replicas / present) / 100 if on_gpu else 0.0)

    def _round(self, examples: Sequence[Example], rate: float) -> Record:
        self._rounds += 1
        context = {"trainer_state": self._trainer_state(), "batch_step": self.batch_steps}
        context |= {"learning_rate": rate, "loads": self._loads, "round": self._rounds}
        step = self._run_graph(examples, context)
        record: Record = {}
        for call in self._calls:
            prefix = "" if call.role == "actor" else f"{call.role}_"
            record |= {prefix + name: x for name, x in step.stats[call.name].items()}
        seconds = {f"seconds/{name}": x for name, x in step.seconds.items()}
        return {**self._reward_metrics(step, record), **seconds}

    def _run_graph(self, examples: Sequence[Example], context: Mapping[str, object]) -> Step:
        uniform = sampling_noise(self.config, len(examples), self.updates)
        return self.executor.run({"prompt": copies_of(examples, self._tokens, uniform)}, **context)

    def _reward_metrics(self, step: Step, record: Record) -> Record:
        """`record`, with those of the last call in the list that gives rewards."""
        for call in reversed(self._calls):
            key, parts = (call.output_key_remap.get(name, name) for name in ("rew", "rew_parts"))
            if call.interface_impl.type_ == "reward" and key in call.output_keys:
                rows = step.data[parts] if parts in call.output_keys else []
                by_name = {name: np.array([x[name] for x in rows]) for name in next(iter(rows), ())}
                (replies,) = (
                    k for k in call.input_keys if call.input_key_remap.get(k, k) == "input_ids"
                )
                scored = Scored(np.array(step.data[key]), by_name).metrics()
                return {
                    **self._observed(step.data[replies], step.data[key], rows),
                    **record,
                    **scored,
                }
        return record

    def _observed(self, replies: list[Any], rewards: list[float], parts: list[Any]) -> Record:
        """A user's interface may give any objects with `token_ids`, in place of episodes."""
        if not all(isinstance(reply, Episode) for reply in replies):
            tokens = [reply.token_ids for reply in replies]
            cut = fmean(map(self._is_cut, tokens))
            return {"completion_length": fmean(map(len, tokens)), "truncated_fraction": cut}
        self.samples = diagnostics.samples(replies, self.tokenizer, rewards, parts)
        self._watch_signal(replies, rewards)
        if error := next(
            filter(None, (x.outcome and x.outcome.first_exception for x in replies)), ""
        ):
            self._warn_once("tool", f"{error}. The model is told of such errors, and goes on")
        return diagnostics.statistics(replies)

    def _watch_signal(self, episodes: Sequence[Episode], rewards: Sequence[float]) -> None:
        self._idle_updates = 0 if self._has_signal(episodes, rewards) else self._idle_updates + 1
        if self._idle_updates == diagnostics.UPDATES_WITHOUT_SIGNAL:
            cause = diagnostics.why_no_signal(episodes, rewards)
            self._warn_once(
                cause,
                f"the last {self._idle_updates} updates had no rewards to compare, and so nothing "
                f"to learn from; likely because {cause}. Read the completions with rlnn samples, "
                "or in this learner's samples",
            )

    def _has_signal(self, episodes: Sequence[Episode], rewards: Sequence[float]) -> bool:
        return len({reward for reward in rewards if not math.isnan(reward)}) > 1

    def _play(self, prompts: Sequence[TokenizedPrompt], greedy: bool) -> list[Episode]:
        most = self.config.eval_max_new_tokens
        return list(self._ask_in_turn("actor", "play", prompts, most, greedy))

    def _judge(self, episodes: Sequence[Episode]) -> HostArray:
        return np.asarray(self._ask_in_turn("rew", "judge", episodes, self._trainer_state()))

    def _greedy(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        return list(
            self._ask_in_turn("actor", "complete", prompts, self.config.eval_max_new_tokens)
        )

    def _judged(self, examples: Sequence[Example], replies: Sequence[Tokens]) -> float:
        return float(self._ask_in_turn("rew", "accuracy", examples, replies, self._trainer_state()))

    def _export_model(self, folder: Path) -> None:
        narrow = [self.config.export_dtype] * (self.config.export_dtype != "float32")
        if self.runtime.ranks.rank == 0 or self.config.shard:
            self.executor.ask("actor", "export", folder, *narrow)

    def _parts(self) -> dict[str, Stateful]:
        trained = {call.role for call in self._calls if call.is_train}
        roles = {
            role: _RoleState(self.executor, role, role in trained)
            for role in self.executor.changing
        }
        return {**super()._parts(), **roles}


class _RoleState:
    def __init__(self, executor: Executor, role: str, trains: bool) -> None:
        self._executor, self._role, self._trains = executor, role, trains

    def state(self) -> State:
        return dict(self._executor.ask(self._role, "state", self._trains))

    def deferred_state(self) -> State:
        """A worker in another process can only send a copy."""
        executor, role = self._executor, self._role
        if isinstance(executor, RayExecutor) or executor._lacks(role, "deferred_state"):
            return self.state()
        return dict(executor.ask(role, "deferred_state", self._trains))

    def restore(self, state: State) -> None:
        self._executor.ask(self._role, "restore", state, changes=True)
