"""A learner's environment: its copies for training, and fresh ones for evaluation."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from rlnn_core.config.control import EnvLearnerConfig
from rlnn_core.control.envs import evaluation, wrapper_statistics
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.making import AnyEnv, EnvMaker
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.envs.sharded import ShardedStepper, own_share
from rlnn_core.control.envs.stepping import Stepper
from rlnn_core.control.envs.vector import SyncEnvs, Vector
from rlnn_core.control.envs.video import recording, require_video
from rlnn_core.control.envs.wrapper_statistics import OBSERVATIONS, Statistics
from rlnn_core.errors import ArgumentTypeError, ConfigError
from rlnn_core.ranks import Ranks

_log = logging.getLogger("rlnn")


class Environment:
    def __init__(self, source: AnyEnv, config: EnvLearnerConfig, ranks: Ranks, seed: int) -> None:
        self._maker, self._config = EnvMaker(source, config), config
        copies, sharded = config.num_envs, ranks.size > 1
        envs = (
            own_share(self._maker, copies, ranks) if sharded else self._maker.vector(copies, seed)
        )
        with ExitStack() as on_error:
            if not self._maker.is_made:
                on_error.callback(envs.close)
            codecs = _codecs(envs, config)
            self.stepper = (
                ShardedStepper(envs, *codecs, ranks) if sharded else Stepper(envs, *codecs)
            )
            on_error.pop_all()
        self._ranks = ranks
        self._knows_statistics = True
        """False after loading what was stored without its wrappers' statistics."""
        self._shared: Statistics | None = None
        self._has_statistics = bool(self.statistics())

    def statistics(self) -> Statistics:
        return self._shared or wrapper_statistics.read_statistics(self.stepper.envs)

    def share_statistics(self) -> None:
        """After each rollout, so that one rank alone can evaluate or save with those of all."""
        if self._ranks.size > 1 and self._has_statistics:
            own = wrapper_statistics.read_statistics(self.stepper.envs), self.stepper.num_envs
            self._shared = wrapper_statistics.of_all_ranks(self._ranks.gather(own))

    def restore(self, statistics: Statistics | None) -> None:
        self._knows_statistics, self._shared = statistics is not None, None
        wrapper_statistics.write_statistics(self.stepper.envs, statistics or {})
        if OBSERVATIONS in (statistics or {}) and OBSERVATIONS not in self.statistics():
            _log.warning(
                "this policy was trained inside NormalizeObservation, which this environment "
                "lacks, so it now sees other inputs; add that wrapper"
            )

    def evaluates_in_place(self, other: AnyEnv | None) -> bool:
        """Whether evaluation must borrow the training copies, since no more can be made."""
        return self._maker.is_made and (other is None or other is self._maker.source)

    def score(
        self,
        policy: evaluation.Policy,
        episodes: int,
        seed: int,
        other: AnyEnv | None,
        video: Path | None,
    ) -> float:
        """The mean return on this environment or an `other`, normalised as it is in training."""
        if video is not None:
            require_video(video)
        of_training, stepper = self.statistics(), self.stepper
        with ExitStack() as stack:
            if self.evaluates_in_place(other):
                envs, is_lent = stepper.envs, True
                if other is None and isinstance(envs, SyncEnvs):
                    raise ArgumentTypeError(
                        "a made environment cannot be copied; call evaluate(env=ID)"
                    )
            else:
                maker = self._maker if other is None else self._maker_of(other)
                copies = min(episodes, evaluation.COPIES)
                envs, is_lent = maker.vector(copies, seed, rendered=bool(video)), maker.is_made
            if is_lent:
                own = wrapper_statistics.read_statistics(envs)
                stack.callback(wrapper_statistics.write_statistics, envs, own)
                stack.callback(setattr, envs, "resting", ())
            else:
                stack.enter_context(closing(envs))
            self._normalise_as_in_training(envs, of_training)
            watch = None if video is None else stack.enter_context(recording(envs, video))
            fresh = Stepper(envs, stepper.encode, stepper.decode, advises=False)
            return evaluation.mean_return(fresh, policy, episodes, seed, watch)

    def _maker_of(self, other: AnyEnv) -> EnvMaker:
        """One that is made is taken as it is. An id or a factory gets the learner's settings."""
        plain = replace(self._config, env_kwargs={}, wrappers=(), vectorization="sync")
        as_it_is = EnvMaker(other, plain)
        if as_it_is.is_made and self._config.wrappers:
            _log.warning(
                "evaluation takes a made environment as it is, without the wrappers setting"
            )
        return as_it_is if as_it_is.is_made else EnvMaker(other, self._config)

    def _normalise_as_in_training(self, envs: Vector, of_training: Statistics) -> None:
        known = self._knows_statistics or OBSERVATIONS not in of_training
        if not wrapper_statistics.freeze_for_evaluation(envs, of_training) or not known:
            _log.warning(
                "evaluation cannot use the statistics that NormalizeObservation had in training, "
                "so the policy may see other inputs and score too low; in a new run, set "
                "normalize_observations=true in place of that wrapper"
            )


def _codecs(envs: Vector, config: EnvLearnerConfig) -> tuple[ObservationEncoder, ActionDecoder]:
    decode = ActionDecoder(envs.single_action_space)
    if config.action_mask and not decode.choices:
        raise ConfigError(f"action_mask needs discrete actions, got {decode.space}; drop it")
    encode = ObservationEncoder(
        envs.single_observation_space,
        network=config.network,
        ignore=config.ignore_observations,
        choices=sum(decode.choices) if config.action_mask else 0,
    )
    return encode, decode
