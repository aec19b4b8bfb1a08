"""What PPO, SAC, TD3 and DQN share: an environment, and the loops that drive them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.control import EnvLearnerConfig
from rlnn_core.config.sources import merge
from rlnn_core.control.experience.rollout import Rollout, along_time
from rlnn_core.control.experience.validation import checked_observations, one_each
from rlnn_core.control.networks.network import Network, TrainingState
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, ShapeError, require_extra
from rlnn_core.learner import Callback, Counters, Learner, Notes, Record
from rlnn_core.memory_limit import require_memory
from rlnn_core.records import mean_numbers
from rlnn_core.runtime.default import start_runtime
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import RandomStream, Stateful, nested, part_of, require_layout

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv, EnvSource

C = TypeVar("C", bound=EnvLearnerConfig)
Metrics: TypeAlias = dict[str, Array]
"""One update's numbers, which stay on the device until they are reported, and its `step`."""


class EnvLearner(Learner[C]):
    """`env` is a Gymnasium id, a function that makes an environment, one environment, or a vector
    environment in any reset mode. Weights, noise and samples all come from `seed` through NumPy.
    """

    _structural: ClassVar[tuple[str, ...]] = ("activation", "network")
    _networks: dict[str, Network]
    _greedy: Callable[[HostArray], Array]
    _interval: int
    """Steps of each copy between updates."""
    _report_steps = 1
    _vital: tuple[str, ...] = ()
    """The metrics that must be finite, if not all."""

    def __init__(
        self,
        env: AnyEnv,
        seed: int,
        device: str | None,
        *,
        normalize_observations: bool = False,
        data_parallel: bool = False,
    ) -> None:
        require_extra("train", "gymnasium")
        from rlnn_core.control.envs.making import make_vector_env
        from rlnn_core.control.envs.sharded import ShardedEnvs
        from rlnn_core.control.experience.collector import Collector
        from rlnn_core.control.networks.default_modules import Modules, wants_images

        self.runtime = start_runtime(self.engine, device, data_parallel=data_parallel)
        self.updates = 0
        """Calls of `update` so far."""
        self._env, self._seed = env, checks.whole_number("seed", seed)
        # Separate streams, so that a wider network meets the same episodes and the same noise.
        self._rng, weights_rng, env_rng = np.random.default_rng(self._seed).spawn(3)
        env_seed, self._eval_seed = env_rng.integers(2**30, size=2).tolist()
        copies, ranks = self.config.num_envs, self.runtime.ranks
        envs = ShardedEnvs(env, copies, ranks) if ranks.size > 1 else make_vector_env(env, copies)
        self._collector = collector = Collector(
            envs,
            env_seed,
            images=wants_images(self.config.network, envs.single_observation_space),
            normalize=normalize_observations,
        )
        self._modules = Modules(self.runtime, self.config, collector.encode, weights_rng)
        self._explored: tuple[HostArray, HostArray, bool] | None = None
        self._observed: list[Rollout] = []
        self._source: object = None
        """Where the latest steps came from: the collector, or the user's loop and its width."""

    @classmethod
    def from_checkpoint(cls, path: Location, env: AnyEnv | None = None, **options: Any) -> Self:
        """A learner with a checkpoint's settings and state. `options` go to the constructor.

        `env` is needed unless it was given as an id, and so are any modules or losses of your own.
        """
        about = cls._opened(path).about
        if env is None and about.get("env") is None:
            raise ArgumentValueError(f"{path} does not name its environment; pass env=")
        if missing := [name for name in about.get("own", ()) if name not in options]:
            raise ArgumentValueError(
                f"{path} was made with your own {missing[0]}; pass {missing[0]}="
            )
        options.setdefault("config", merge(cls._config_type(), about.get("config", {}), nulls=True))
        options.setdefault("seed", about.get("seed", 0))
        learner = cls(about["env"] if env is None else env, **options)
        learner.load(path)
        return learner

    @property
    def steps(self) -> int:
        """Environment steps taken so far."""
        return self._collector.steps

    def learn(self, steps: int, *, callbacks: Sequence[Callback] = ()) -> Self:
        """Collect and update until `steps` in all, rounded up to a multiple of the copies.

        Schedules end at `steps`. A record holds `steps`, the mean of each metric since the last
        record, and the `episode_returns` since then. Each callback is given this learner and the
        record.
        """
        checks.whole_number("steps", steps)
        reported = self.steps
        window: list[Metrics] = []

        def advance() -> Record | None:
            nonlocal reported, window
            remaining = math.ceil((steps - self.steps) / self._collector.envs.num_envs)
            progress = self.steps / steps
            window += self._train_on(self.collect(length=min(self._interval, remaining)), progress)
            due = self.steps // self._report_steps > reported // self._report_steps
            if not (due or self.steps >= steps or self._stopping):
                return None
            returns = self._collector.take_episode_returns()
            record = {"steps": self.steps, **self._report(window), "episode_returns": returns}
            reported, window = self.steps, []
            return record

        self._learn(advance, lambda: self.steps >= steps, callbacks)
        self._report(window)  # A stop may leave updates that no record has checked.
        return self

    def step(self, *, progress: float = 0.0) -> dict[str, float]:
        """One turn of `learn`: collect, then train. `progress`, from 0 to 1, sets the schedules."""
        checks.number("progress", progress, checks.UNIT)
        metrics = self._report(self._train_on(self.collect(), progress))
        self._collector.take_episode_returns()
        return metrics

    def collect(self, *, length: int | None = None) -> Rollout:
        """Explore in every copy for `length` steps, by default as many as one update takes."""
        length = checks.whole_number(
            "length", self._interval if length is None else length, least=1
        )
        self._draw_from(self._collector, afresh=not self._collector.running)
        return self._collector.collect(self._explorer(), length)

    def explore(self, observations: ArrayLike) -> HostArray:
        """An exploring action for your own environment, or a batch of them. Then call `observe`."""
        if self.runtime.ranks.size > 1:
            raise ArgumentValueError("ranks must all see one rollout; use step() or collect()")
        encoded, single = checked_observations("observations", observations, self._collector)
        self._draw_from(len(encoded))
        inputs = self._collector.inputs(encoded, learning=True)
        self._explored = inputs, self._explore(inputs), single
        actions = self._collector.decode(self._explored[1])
        return actions[0] if single else actions

    def observe(
        self,
        rewards: ArrayLike,
        next_observations: ArrayLike,
        *,
        terminated: ArrayLike,
        truncated: ArrayLike,
        progress: float = 0.0,
    ) -> dict[str, float]:
        """Take in what came of the last `explore`, and train if it is time. Returns any metrics.

        At an episode's end, `next_observations` is its final observation.
        """
        if self._explored is None:
            raise ArgumentValueError("observe() completes an explore(); call that first")
        checks.number("progress", progress, checks.UNIT)
        inputs, actions, single = self._explored
        successors, _ = checked_observations(
            "next_observations", next_observations, self._collector
        )
        if len(successors) != len(inputs):
            raise ShapeError(f"next_observations has {len(successors)} rows, not {len(inputs)}")
        shape = () if single else (len(inputs),)
        step = Rollout(
            inputs,
            actions,
            one_each("rewards", rewards, shape).astype(np.float32),
            self._collector.inputs(successors),
            one_each("terminated", terminated, shape) != 0,
            one_each("truncated", truncated, shape) != 0,
        )
        self._explored = None
        self._collector.steps += len(inputs)
        self._observed.append(step)
        if len(self._observed) < self._interval:
            return {}
        rollout, self._observed = along_time(self._observed), []
        return self._report(self._train_on(rollout, progress))

    def act(self, observations: ArrayLike) -> HostArray:
        """The greedy action for one of the environment's observations, or for a batch of them."""
        encoded, single = checked_observations("observations", observations, self._collector)
        chosen = self.engine.to_numpy(self._greedy(self._collector.inputs(encoded)))
        actions = self._collector.decode(self._sane(chosen))
        return actions[0] if single else actions

    def evaluate(self, *, episodes: int = 20, env: EnvSource | None = None) -> float:
        """The greedy policy's mean return, on fresh environments and on the same seeds each time.

        `env` is needed if training was given environments that were already made.
        """
        from rlnn_core.control.envs.evaluation import mean_return

        source: Any = self._env if env is None else env
        if not (isinstance(source, str) or callable(source)):
            raise ArgumentTypeError("a made environment cannot be copied; call evaluate(env=ID)")
        checks.whole_number("episodes", episodes, least=1)
        return mean_return(source, self.act, episodes, self._eval_seed)

    def weights(self) -> dict[str, HostArray]:
        """A copy of every weight, and of any observation statistics, by name."""
        weights = {
            k: x for network in self._networks.values() for k, x in network.weights().items()
        }
        if (normalizer := self._collector.normalizer) is not None:
            weights |= nested({"observations": normalizer.as_arrays()})
        return weights

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        """Put back what `weights` gave, on any backend. If they do not fit, nothing changes."""
        require_layout(weights, self.weights(), "weights")
        for network in self._networks.values():
            network._trainable.set_weights(weights)
        if (normalizer := self._collector.normalizer) is not None:
            normalizer.restore(part_of(weights, "observations"))

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        """As for every learner. The environments then start new episodes."""
        notes = super().load(path, replay=replay)
        self._collector.running, self._source, self._explored = False, None, None
        return notes

    def close(self) -> None:
        """Close the training environments."""
        self._collector.envs.close()

    def _require_room_for(self, setting: str, rows: int) -> None:
        """For so many steps in one rollout or batch, each with its two observations."""
        needed = rows * 2 * 4 * math.prod(self._collector.encode.encoded_shape)
        require_memory(needed, setting)

    @abstractmethod
    def _explore(self, inputs: HostArray) -> HostArray: ...

    @abstractmethod
    def _train_on(self, rollout: Rollout, progress: float) -> list[Metrics]: ...

    @abstractmethod
    def _end_episodes(self) -> None:
        """The next steps will not follow from those so far."""

    def _report(self, updates: Sequence[Metrics]) -> dict[str, float]:
        """Their means. Only here does training wait for its device, and notice a bad loss."""
        read = self.engine.to_numpy
        numbers = [
            {k: float(x if checks.is_number(x) else read(x)) for k, x in each.items()}
            for each in updates
        ]
        for each in numbers:
            step = int(each.pop("step", self.steps))
            if not math.isfinite(sum(each.values())):
                self._require_finite({name: each[name] for name in self._vital or each}, step)
        return mean_numbers(numbers)

    def _explorer(self) -> Callable[[HostArray], HostArray]:
        """`_explore`, for a stretch in which the weights do not change."""
        return self._explore

    def _parts(self) -> dict[str, Stateful]:
        collector = self._collector
        return {
            **{name: TrainingState(network) for name, network in self._networks.items()},
            **({} if collector.normalizer is None else {"observations": collector.normalizer}),
            "counters": Counters(steps=collector, updates=self),
            "rng": RandomStream(self._rng),
        }

    def _about(self) -> dict[str, object]:
        env = self._env if isinstance(self._env, str) else None
        return {**super()._about(), "env": env, "seed": self._seed, "own": self._own}

    def _note_own(self, **parts: object) -> None:
        """What the user replaced, which a checkpoint cannot hold and so must ask for again."""
        self._own = [name for name, part in parts.items() if part is not None]

    def _draw_from(self, source: object, *, afresh: bool = False) -> None:
        if afresh or source != self._source:
            self._source, self._observed = source, []
            self._end_episodes()

    def _sane(self, chosen: HostArray) -> HostArray:
        """A policy's actions. Weights that have diverged give NaN, or −1 for a choice."""
        discrete = self._collector.decode.discrete
        if np.count_nonzero(chosen < 0 if discrete else ~np.isfinite(chosen)):
            self._require_finite({"the policy's output": math.nan})
        return chosen
