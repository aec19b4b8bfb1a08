"""Gathers rollouts from an environment of the learner's own arrays, which never leave the device.

A functional environment is compiled with the policy, as one scan. Only rewards and flags come to
the host, once a rollout, so observation statistics move between rollouts and not between steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.envs.fields import MASK
from rlnn_core.control.envs.stepping import final_observations, is_per_copy, no_legal_action
from rlnn_core.control.envs.vector import Info, has_copies, layers
from rlnn_core.control.experience.collector import Collector
from rlnn_core.control.experience.normalizers import standardized
from rlnn_core.control.experience.rollout import Rollout
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.network import stage
from rlnn_core.errors import EnvError
from rlnn_core.runtime.contract import Runtime
from rlnn_core.trees import map_leaves


class _Carry(NamedTuple):
    env_state: Any
    observations: Array
    state: Array
    acts: Array
    """False for a copy whose next step only resets it."""


class NativeCollector:
    _carry: _Carry

    def __init__(self, collector: Collector, network: ActorCritic, runtime: Runtime) -> None:
        self._collector, self._runtime, self._engine = collector, runtime, runtime.engine
        self._envs, self._mode = collector.stepper.envs, collector.stepper.mode
        self._decode = collector.decode.native(self._engine.xp, runtime.asarray)
        self._staged = stage(self._unroll, network, only=list(network._trainable.modules))
        self._first: object = None
        self._has_finals = False

    @staticmethod
    def suits(collector: Collector, runtime: Runtime) -> bool:
        """Whether a started `collector` could leave its environment's arrays where they are."""
        stepper = collector.stepper
        if stepper.owner is None or stepper.owner.name != runtime.engine.name:
            return False
        *_, base = layers(stepper.envs)
        is_whole = stepper.copies == stepper.num_envs and not has_copies(base)
        masks_arrive = (
            not collector.layout.choices or collector.encode.has_mask or MASK in stepper.first[1]
        )
        can_stage = hasattr(stepper.envs, "advance") or not runtime.compiles
        return (
            is_whole and masks_arrive and can_stage and stepper.mode is not AutoresetMode.DISABLED
        )

    def collect(self, noise: HostArray) -> Rollout:
        """A step of every copy for each of `noise`'s first axis."""
        collector, normalizer = self._collector, self._collector.normalizer
        if self._first is not collector.stepper.first:
            self._start()
        collector.running = False  # An error leaves the copies in an unknown state.
        statistics = None if normalizer is None else normalizer.as_floats()
        self._carry, rollout, report = self._staged(self._carry, noise, statistics)
        collector.steps += rollout.rewards.shape[0] * rollout.rewards.shape[1]
        self._take_in(rollout, **map_leaves(self._engine.to_numpy, report))
        collector.running = True
        return rollout

    def _start(self) -> None:
        collector, place = self._collector, self._runtime.asarray
        self._first = raw, info = collector.stepper.first
        self._like = collector.encode.column(raw, collector.encode.fields[0].path)
        acts, state = (
            place(np.ones(self._envs.num_envs, bool)),
            collector.blank_state(self._envs.num_envs),
        )
        # Placed as a rollout will leave it, or the second rollout would compile again.
        own = vars(self._envs)["state"] if hasattr(self._envs, "advance") else None
        self._carry = _Carry(
            None if own is None else self._engine.to_device(own, self._runtime.device),
            self._encoded(raw, info, ~acts),
            None if state is None else place(state),
            acts,
        )
        self._sums = np.zeros(self._envs.num_envs)

    def _unroll(
        self, network: ActorCritic, carry: _Carry, noise: Array, statistics: Any
    ) -> tuple[_Carry, Rollout, dict[str, Array]]:
        xp, layout = self._engine.xp, self._collector.layout
        normalize = None if statistics is None else partial(standardized, xp, *statistics)
        carry, outputs = self._engine.scan(partial(self._step, network, normalize), carry, noise)
        rollout, encoded, stated = map_leaves(
            lambda x: None if x is None else xp.moveaxis(x, 0, 1), outputs
        )
        rows = xp.reshape(encoded, (-1, *encoded.shape[2:]))
        # x − x is 0, unless x is not finite.
        spoilt = xp.reshape(encoded - encoded, (encoded.shape[0], -1))
        report = {"stated": stated, "spoilt": xp.sum(spoilt, axis=1)}
        if layout.choices:
            report["masks"] = layout.action_mask(rows)
        if normalize is not None:
            observed = layout.observed(rows)
            acts = xp.ones_like(rollout.terminated) if rollout.mask is None else rollout.mask
            weights = xp.astype(xp.reshape(acts, (-1, *[1] * (observed.ndim - 1))), xp.float32)
            report["count"] = xp.sum(weights)
            weights = weights / xp.clip(report["count"], 1.0, None)
            report["mean"] = mean = xp.sum(observed * weights, axis=0)
            report["variance"] = xp.sum(xp.square(observed - mean) * weights, axis=0)
        return carry, rollout, report

    def _step(
        self,
        network: ActorCritic,
        normalize: Callable[[Array], Array] | None,
        carry: _Carry,
        noise: Array,
    ) -> tuple[_Carry, tuple[Rollout, Array, Array]]:
        xp, layout = self._engine.xp, self._collector.layout
        inputs = layout.rows(xp, carry.observations, normalize, carry.state)
        actions, state = network._decide(inputs, noise)
        env_state, (raw, rewards, ends, cuts, info) = self._advance(carry.env_state, actions)
        ends, cuts = (xp.astype(self._here(x), xp.bool) for x in (ends, cuts))
        ended, resets = xp.logical_or(ends, cuts), self._mode is AutoresetMode.SAME_STEP
        observations = self._encoded(raw, info, xp.zeros_like(ended) if resets else ended)
        successors = self._finals(info, observations, ended) if resets else observations
        rewards = xp.astype(self._here(rewards), xp.float32)
        successors = layout.rows(xp, successors, normalize, state)
        step = Rollout(
            inputs, actions, rewards, successors, ends, cuts, None if resets else carry.acts
        )
        if state is not None:
            state = xp.where(xp.logical_and(~ended, carry.acts)[:, None], state, 0.0)
        following = _Carry(env_state, observations, state, carry.acts if resets else ~ended)
        return following, (step, carry.observations, self._stated_returns(info, rewards))

    def _advance(self, env_state: object, actions: Array) -> tuple[Any, Any]:
        xp = self._engine.xp
        if self._collector.decode.choices:  # An empty mask's −1 is reported after the rollout.
            actions = xp.where(actions < 0, 0, actions)
        if hasattr(self._envs, "advance"):
            return self._envs.advance(env_state, self._decode(actions))  # type: ignore[no-any-return]
        return None, self._envs.step(self._engine.beside(self._decode(actions), self._like))

    def _encoded(self, raw: object, info: Info, over: Array) -> Array:
        xp, encode = self._engine.xp, self._collector.encode
        encoded = self._here(encode.native(self._engine, raw))
        if not encode.layout.choices:
            return encoded
        mask = self._here(encode.column(raw, (MASK,)) if encode.has_mask else info[MASK])
        return self._joined(
            encoded, xp.logical_or(xp.reshape(mask != 0, (len(over), -1)), over[:, None])
        )

    def _joined(self, encoded: Array, legal: Array) -> Array:
        xp = self._engine.xp
        flat = xp.reshape(encoded, (legal.shape[0], -1))
        return xp.concat([flat, xp.astype(legal, xp.float32)], axis=1)

    def _finals(self, info: Info, fresh: Array, ended: Array) -> Array:
        xp, collector = self._engine.xp, self._collector
        if (finals := final_observations(info)) is None:
            return fresh
        if is_per_copy(finals):
            raise EnvError(
                "an environment that keeps its arrays on a device must give info['final_obs'] as "
                "one batch like its observations, and not as an array of objects"
            )
        encoded = self._here(collector.encode.native(self._engine, finals))
        if collector.layout.choices:  # Only a critic reads these, and it reads no mask.
            encoded = self._joined(encoded, collector.layout.action_mask(fresh))
        self._has_finals = True
        return xp.where(xp.reshape(ended, (-1, *[1] * (fresh.ndim - 1))), encoded, fresh)

    def _stated_returns(self, info: Info, like: Array) -> Array:
        """`info["episode"]`'s, and NaN where there is none."""
        xp, info = self._engine.xp, {**info, **info.get("final_info", {})}
        if not (isinstance(stated := info.get("episode"), dict) and "r" in stated):
            return xp.zeros_like(like) + math.nan
        returns = xp.astype(self._here(stated["r"]), xp.float32)
        there = info.get("_episode")
        return returns if there is None else xp.where(self._here(there), returns, math.nan)

    def _here(self, array: Array) -> Array:
        if not self._engine.owns(array):
            return self._runtime.asarray(array) if isinstance(array, np.ndarray) else array
        concrete = self._engine.is_concrete(array)
        return self._engine.to_device(array, self._runtime.device) if concrete else array

    def _take_in(self, rollout: Rollout, stated: HostArray, spoilt: HostArray, **rest: Any) -> None:
        collector, read = self._collector, self._engine.to_numpy
        collector.require_finite("observation", spoilt)
        rewards = collector.require_finite("reward", read(rollout.rewards))
        if "masks" in rest and (stuck := collector.decode.are_stuck(rest["masks"])).any():
            raise no_legal_action(int(np.argmax(stuck)) // rewards.shape[1])
        truncated = read(rollout.truncated)
        if self._mode is AutoresetMode.SAME_STEP and truncated.any() and not self._has_finals:
            collector.stepper.tell_of_missing_finals()
        if collector.normalizer is not None:
            collector.normalizer.merge(int(rest["count"]), rest["mean"], rest["variance"])
        if rollout.mask is not None:
            rewards = np.where(read(rollout.mask), rewards, 0)
        totals = self._sums[:, None] + np.cumsum(rewards, axis=1, dtype=float)
        copies, times = np.nonzero(read(rollout.terminated) | truncated)
        reached, is_first = totals[copies, times], np.diff(copies, prepend=-1) > 0
        own, told = reached - np.where(is_first, 0, np.roll(reached, 1)), stated[copies, times]
        is_last = np.roll(is_first, -1)
        self._sums = totals[:, -1].copy()
        self._sums[copies[is_last]] -= reached[is_last]
        in_time = np.argsort(times, kind="stable")
        collector.note_returns(np.where(np.isnan(told), own, told)[in_time].tolist())
