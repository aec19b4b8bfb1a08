"""What PPO, SAC, TD3 and DQN share: an environment, and the loops that drive them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.control import EnvLearnerConfig
from rlnn_core.config.sources import merge
from rlnn_core.control.deployment import Deployment
from rlnn_core.control.experience.own_loop import OwnLoop
from rlnn_core.control.experience.rollout import Rollout
from rlnn_core.control.experience.validation import checked_observations, checked_state, with_masks
from rlnn_core.control.networks.network import Network, TrainingState
from rlnn_core.errors import ArgumentValueError, require_extra
from rlnn_core.learner import Callback, Counters, Learner, Notes, Record
from rlnn_core.memory_limit import require_memory
from rlnn_core.records import mean_numbers
from rlnn_core.runtime.default import start_runtime
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import RandomStream, Stateful, nested, part_of, require_layout

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv
    from rlnn_core.control.experience.collector import Explorer

C = TypeVar("C", bound=EnvLearnerConfig)
Metrics: TypeAlias = dict[str, Array]
"""One update's numbers, which stay on the device until they are reported, and its `step`."""
Decision: TypeAlias = tuple[HostArray, Any]
"""Actions in the networks' units, and a recurrent policy's next state or else None."""
_MODULES = {"actor", "critic", "critics", "q"}
_OF_MODULES = ("hidden", "activation", "layer_norm", "convolutions")


class EnvLearner(Learner[C]):
    """`env` is an id, a function that makes an environment, one environment, a vector environment
    in any reset mode, or a `FunctionalEnv`. Weights, noise and samples come from `seed`, by NumPy.
    """

    _structural: ClassVar[tuple[str, ...]] = (
        *("activation", "network", "convolutions", "normalize_observations"),
        *("action_mask", "ignore_observations"),
    )
    _networks: dict[str, Network]
    _interval: int
    """Steps of each copy between updates."""
    _report_steps = 1
    _vital: tuple[str, ...] = ()
    """The metrics that must be finite, if not all."""
    _replays = False

    def __init__(
        self, env: AnyEnv, seed: int, device: str | None, *, data_parallel: bool = False
    ) -> None:
        require_extra("train", "gymnasium")
        from rlnn_core.control.environment import Environment
        from rlnn_core.control.experience.collector import Collector
        from rlnn_core.control.networks.default_modules import Modules

        self.runtime = start_runtime(self.engine, device, data_parallel=data_parallel)
        self.updates = 0
        """Calls of `update` so far."""
        self._env, self._seed = env, checks.whole_number("seed", seed)
        # Separate streams, so that a wider network meets the same episodes and the same noise.
        self._rng, weights_rng, env_rng, self._act_rng = np.random.default_rng(self._seed).spawn(4)
        env_seed, self._eval_seed = env_rng.integers(2**30, size=2).tolist()
        self._environment = Environment(env, self.config, self.runtime.ranks, env_seed)
        self._collector = collector = Collector(
            self._environment.stepper,
            env_seed,
            normalize=self.config.normalize_observations,
            normalize_later=self._replays,
        )
        self._modules = Modules(self.runtime, self.config, collector.encode, weights_rng)
        self._own_loop = OwnLoop(collector)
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
        record, the `episode_returns` since then, and `recent_return`, the mean of the last 20 or
        None. Each callback is given this learner and the record.
        """
        checks.whole_number("steps", steps)
        reported, collector = self.steps, self._collector
        window: list[Metrics] = []

        def advance() -> Record | None:
            nonlocal reported, window
            remaining = math.ceil((steps - self.steps) / collector.stepper.copies)
            progress = self.steps / steps
            window += self._train_on(self._collect(min(self._interval, remaining)), progress)
            due = self.steps // self._report_steps > reported // self._report_steps
            if not (due or self.steps >= steps or self._stopping):
                return None
            record: Record = {"steps": self.steps, **self._report(window)}
            record["episode_returns"] = collector.take_episode_returns()
            recent = collector.recent_returns
            record["recent_return"] = fmean(recent) if recent else None
            reported, window = self.steps, []
            return record

        self._learn(advance, lambda: self.steps >= steps, callbacks)
        self._report(window)  # A stop may leave updates that no record has checked.
        return self

    def step(self, *, progress: float = 0.0) -> dict[str, float]:
        """One turn of `learn`: collect, then train. `progress`, from 0 to 1, sets the schedules."""
        checks.number("progress", progress, checks.UNIT)
        metrics = self._report(self._train_on(self._collect(self._interval), progress))
        self._collector.take_episode_returns()
        return metrics

    def collect(self, *, length: int | None = None) -> Rollout:
        """Explore in every copy for `length` steps, by default as many as one update takes."""
        length = self._interval if length is None else length
        rollout = self._collect(checks.whole_number("length", length, least=1))
        return Rollout._make(map(self._on_host, rollout))

    def explore(self, observations: Any, *, action_mask: ArrayLike | None = None) -> HostArray:
        """An exploring action for your own environment, or a batch of them. Then call `observe`."""
        if self.runtime.ranks.size > 1:
            raise ArgumentValueError("ranks must all see one rollout; use step() or collect()")
        encoded, single = self._read(observations, action_mask)
        self._draw_from(len(encoded))
        return self._own_loop.explore(self._explore, encoded, single)

    def observe(
        self,
        rewards: ArrayLike,
        next_observations: Any,
        *,
        terminated: ArrayLike,
        truncated: ArrayLike,
        progress: float = 0.0,
        next_action_mask: ArrayLike | None = None,
    ) -> dict[str, float]:
        """Take in what came of the last `explore`, and train if it is time. Returns any metrics.

        At an episode's end, `next_observations` is its final observation. Only DQN needs
        `next_action_mask`, and only while the episode goes on.
        """
        checks.number("progress", progress, checks.UNIT)
        results = rewards, next_observations, terminated, truncated, next_action_mask
        self._own_loop.observe(*results, needs_masks=self._replays)
        rollout = self._own_loop.take_rollout(self._interval)
        return {} if rollout is None else self._report(self._train_on(rollout, progress))

    def act(
        self, observations: Any, *, action_mask: ArrayLike | None = None, sample: bool = False
    ) -> HostArray:
        """The greedy action for one of the environment's observations, or for a batch of them.

        With `sample`, it is a draw from the policy. `action_mask` is for a learner that obeys
        one, unless the observation holds it.
        """
        if self._collector.layout.memory:
            raise ArgumentValueError(
                "a recurrent policy needs its state: start each episode with state = None, and "
                "call action, state = agent.act_with_state(observation, state)"
            )
        return self.act_with_state(observations, None, action_mask=action_mask, sample=sample)[0]

    def act_with_state(
        self,
        observations: Any,
        state: ArrayLike | None,
        *,
        action_mask: ArrayLike | None = None,
        sample: bool = False,
    ) -> tuple[HostArray, HostArray | None]:
        """`act`, with the state to pass in at the next step. None or zeros start an episode."""
        collector, (encoded, single) = self._collector, self._read(observations, action_mask)
        inputs = collector.inputs(encoded, checked_state(state, len(encoded), single, collector))
        rng = self._act_rng if checks.switch("sample", sample) else None
        chosen, after = self._decide(inputs, rng)
        actions = collector.decode(chosen)
        return (actions[0], None if after is None else after[0]) if single else (actions, after)

    def evaluate(
        self,
        *,
        episodes: int = 20,
        env: AnyEnv | None = None,
        sample: bool = False,
        video: Location | None = None,
    ) -> float:
        """The greedy policy's mean return, on fresh environments and on the same seeds each time.

        With `sample`, the policy draws its actions. `video` is a .mp4 or .gif file for the first
        episode. `env` is needed if training was given one made environment. A made vector
        environment is borrowed, and training then starts new episodes.
        """
        checks.whole_number("episodes", episodes, least=1)
        rng = np.random.default_rng(self._eval_seed) if checks.switch("sample", sample) else None
        collector, state = self._collector, None

        def policy(encoded: HostArray, starts: HostArray) -> HostArray:
            nonlocal state
            state = (
                collector.blank_state(len(starts)) if state is None else state * ~starts[:, None]
            )
            collector.require_finite("observation", encoded)
            actions, state = self._decide(collector.inputs(encoded, state), rng)
            return actions

        if self._environment.evaluates_in_place(env):
            collector.running = False
        file = None if video is None else Path(video)
        return self._environment.score(policy, episodes, self._eval_seed, env, file)

    def export(self, path: Location) -> None:
        """Write the greedy policy as a `.onnx` or a `.pt2` file, which only Torch's learners can.

        It takes a batch of the environment's observations, and gives its actions, as `act` does.
        """
        self.engine.export_policy(
            Deployment(self._collector, self.runtime, *self._deployed()), Path(path)
        )
        if self.config.wrappers or self._environment.statistics():
            self._warn_once(
                "export",
                "the environment's wrappers are not inside the exported policy, so give it "
                "observations as they come out of those wrappers",
            )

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
        with self._flattening(not any("kernel" in name for name in weights)):
            require_layout(weights, self.weights(), "weights")
        for network in self._networks.values():
            network._trainable.set_weights(weights)
        if (normalizer := self._collector.normalizer) is not None:
            normalizer.restore(part_of(weights, "observations"))
        self._environment.restore(None)

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        """As for every learner. The environments then start new episodes."""
        about = self._opened(path).about
        with self._flattening(about.get("flattens_images", True)):
            notes = super().load(path, replay=replay)
        self._environment.restore(about.get("wrapper_statistics"))
        self._collector.running, self._source = False, None
        self._collector.recent_returns.clear()
        self._own_loop = OwnLoop(self._collector)
        return notes

    def close(self) -> None:
        """Close the training environments."""
        self._collector.stepper.envs.close()

    @abstractmethod
    def _decide(self, inputs: HostArray, rng: np.random.Generator | None) -> Decision:
        """The greedy decision, or with `rng` a draw from the policy."""

    @abstractmethod
    def _deployed(self) -> tuple[dict[str, Any], Callable[[Array], tuple[Array, Array]]]:
        """The acting modules, and the greedy decision as a function of native rows."""

    @abstractmethod
    def _train_on(self, rollout: Rollout, progress: float) -> list[Metrics]: ...

    @abstractmethod
    def _end_episodes(self) -> None:
        """The next steps will not follow from those so far."""

    def _explore(self, inputs: HostArray) -> Decision:
        return self._decide(inputs, self._rng)

    def _explorer(self) -> Explorer:
        """`_explore`, for a stretch in which the weights do not change."""
        return self._explore

    def _collect(self, length: int) -> Rollout:
        self._draw_from(self._collector, afresh=not self._collector.running)
        return self._collector.collect(self._explorer(), length)

    def _assemble(self, make_networks: Callable[[], None], **own: object) -> None:
        """`own` is what the user replaced, which a checkpoint cannot hold and so must ask for."""
        self._own = [name for name, part in own.items() if part is not None]
        self._make_networks = make_networks
        # Modules written for release 0.1.0 expect their image flat, and its checkpoints do too.
        self._modules.flattens = self._modules.may_flatten and bool(_MODULES & {*self._own})
        make_networks()
        idle = [x for x in _OF_MODULES if getattr(self.config, x) != getattr(self._config_type, x)]
        if idle and not self._modules.made_any:
            self._warn_once(
                "own modules", f"{idle[0]} has no effect, since every module is your own"
            )

    @contextmanager
    def _flattening(self, flattens: bool) -> Iterator[None]:
        """Remake the networks as stored ones were made, and go back if those do not fit either."""
        modules, before = self._modules, dict(vars(self))
        if not modules.may_flatten or flattens == modules.flattens:
            yield
            return
        try:
            modules.flattens = flattens
            self._make_networks()
            yield
        except BaseException:
            modules.flattens = not flattens
            vars(self).update(before)
            raise

    def _require_room_for(self, setting: str, rows: int) -> None:
        """For so many steps in one rollout or batch, each with its two observations."""
        require_memory(rows * 2 * 4 * math.prod(self._collector.layout.shape), setting)

    def _read(self, observations: object, masks: object) -> tuple[HostArray, bool]:
        collector = self._collector
        encoded, single = checked_observations("observations", observations, collector)
        return with_masks("action_mask", encoded, observations, masks, single, collector), single

    def _on_host(self, array: Array) -> Any:
        return self.engine.to_numpy(array) if self.engine.owns(array) else array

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

    def _parts(self) -> dict[str, Stateful]:
        collector = self._collector
        return {
            **{name: TrainingState(network) for name, network in self._networks.items()},
            **({} if collector.normalizer is None else {"observations": collector.normalizer}),
            "counters": Counters(steps=collector, updates=self),
            "rng": RandomStream(self._rng),
        }

    def _about(self) -> dict[str, object]:
        environment = self._environment
        return {
            **super()._about(),
            "env": self._env if isinstance(self._env, str) else None,
            "seed": self._seed,
            "own": self._own,
            "flattens_images": self._modules.flattens,
            "wrapper_statistics": environment.statistics(),
        }

    def _stored_config(self) -> dict[str, object]:
        return {**super()._stored_config(), "num_envs": self._collector.stepper.copies}

    def _draw_from(self, source: object, *, afresh: bool = False) -> None:
        if afresh or source != self._source:
            self._source = source
            self._own_loop.restart()
            self._end_episodes()

    def _sane(self, chosen: HostArray) -> HostArray:
        """A policy's actions. Weights that have diverged give NaN, or −1 for a choice."""
        chooses = self._collector.decode.choices
        if np.count_nonzero(chosen < 0 if chooses else ~np.isfinite(chosen)):
            self._require_finite({"the policy's output": math.nan})
        return chosen
