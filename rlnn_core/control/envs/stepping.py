"""Any vector environment as encoded transitions, the same under each of its reset modes."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.fields import MASK, PerCopy
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.envs.vector import Info, Vector, has_copies, layers, reset_mode
from rlnn_core.control.envs.wrappers import GAME_GOES_ON, changes_rewards
from rlnn_core.engine import BaseEngine, numpy_engine
from rlnn_core.engine.registry import engine_of
from rlnn_core.errors import EnvError
from rlnn_core.trees import map_leaves

FINAL_KEYS = ("final_obs", "final_observation")
_WANTED = ("final_info", "episode", "r", MASK, GAME_GOES_ON)
_log = logging.getLogger("rlnn")


class Step(NamedTuple):
    observations: HostArray
    """What each copy acts on next."""
    rewards: HostArray
    successors: HostArray
    """What the action led to: at an episode's end, its final observation."""
    terminated: HostArray
    truncated: HostArray
    real: HostArray | None
    """In next-step mode, the step after an episode's end only resets."""
    returns: dict[int, float]
    """Of the episodes that have just ended, by copy."""


class Stepper:
    def __init__(
        self,
        envs: Vector,
        encode: ObservationEncoder,
        decode: ActionDecoder,
        *,
        advises: bool = True,
    ) -> None:
        self.envs, self.encode, self.decode = envs, encode, decode
        self.num_envs, self.mode = envs.num_envs, reset_mode(envs)
        self.owner: BaseEngine | None = None
        """The backend whose arrays the environment gives, if they are not NumPy's."""
        self._masked, self._advises, self._told = bool(encode.layout.choices), advises, set[str]()
        self._changes_rewards = changes_rewards(envs)

    @property
    def copies(self) -> int:
        """On all ranks."""
        return self.num_envs

    def reset(self, seed: int) -> HostArray:
        self.first = raw, info = self.envs.reset(seed=seed)
        self._like = self.encode.column(raw, self.encode.fields[0].path)
        owner = engine_of(self._like)
        self.owner = None if owner is numpy_engine.ENGINE else owner
        self._ended, self.sums = np.zeros(self.num_envs, bool), np.zeros(self.num_envs)
        if self.decode.choices and not self._masked and (self.encode.has_mask or MASK in info):
            self._tell("the environment gives an action mask; set action_mask=true to obey it")
        raw, info = self._on_host((raw, info))
        return self._encoded(raw, info, self._ended)

    def step(self, actions: HostArray) -> Step:
        real = ~self._ended if self.mode is AutoresetMode.NEXT_STEP else None
        stepped = self.envs.step(self._for_the_env(self.decode(actions)))
        raw, rewards, terminated, truncated, info = self._on_host(stepped)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        self._ended = ended = terminated | truncated
        self.sums += rewards if real is None else np.where(real, rewards, 0)
        resets = self.mode is AutoresetMode.SAME_STEP
        observations = successors = self._encoded(raw, info, None if resets else ended)
        returns = {}
        if np.count_nonzero(ended):
            copies = np.flatnonzero(ended).tolist()
            if self._changes_rewards or any(key in info for key in _WANTED):
                infos = {copy: _of_copy(info, copy) for copy in copies}
                returns = self._returns(infos)
            else:  # A batched simulator may end hundreds of episodes in a step.
                infos = {copy: {} for copy in copies}
                returns = dict(zip(copies, self.sums[ended].tolist(), strict=True))
                self.sums[ended] = 0
            if resets:
                successors = successors.copy()
                successors[ended] = self._finals(info, infos, observations[ended], truncated)
            elif self.mode is AutoresetMode.DISABLED:
                raw, info = self._on_host(self.envs.reset(options=self._resetting(ended)))
                observations = np.where(
                    _rows(ended, successors), self._encoded(raw, info, ~ended), successors
                )
        rewards = np.array(rewards, np.float32)
        return Step(observations, rewards, successors, terminated, truncated, real, returns)

    def tell_of_missing_finals(self) -> None:
        self._tell(
            "the environment resets without giving info['final_obs'], so an episode that is cut "
            "short bootstraps from the next one's first observation"
        )

    def _resetting(self, ended: HostArray) -> dict[str, Any]:
        records = any(type(x).__name__ == "RecordEpisodeStatistics" for x in layers(self.envs))
        return (_Kept if records else dict)(reset_mask=ended)

    def _returns(self, infos: Mapping[int, Info]) -> dict[int, float]:
        """`info["episode"]` knows the rewards from beneath any wrapper that changes them."""
        returns = {}
        for copy, info in infos.items():
            info = {**info, **(info.get("final_info") or {})}
            stated = info.get("episode")
            if isinstance(stated, Mapping) and "r" in stated:
                returns[copy] = float(np.asarray(stated["r"]).item())
            elif info.get(GAME_GOES_ON):
                continue
            else:
                returns[copy] = float(self.sums[copy])
                if self._changes_rewards:
                    self._tell(
                        "logged returns are of the rewards as a wrapper has changed them; for the "
                        "environment's own, put RecordEpisodeStatistics inside that wrapper"
                    )
            self.sums[copy] = 0
        return returns

    def _finals(
        self, info: Info, infos: Mapping[int, Info], fresh: HostArray, truncated: HostArray
    ) -> HostArray:
        copies = list(infos)
        if (finals := final_observations(info)) is None:
            if truncated.any():
                self.tell_of_missing_finals()
            return fresh
        if is_per_copy(finals):
            raw: Any = PerCopy(self._on_host(finals[copy]) for copy in copies)
        else:
            raw = map_leaves(lambda x: x[copies], finals)
        masks = [(each.get("final_info") or {}).get(MASK) for each in infos.values()]
        return self._with_masks(
            self.encode(raw, len(copies)), raw, masks, np.ones(len(copies), bool)
        )

    def _encoded(self, raw: object, info: Info, over: HostArray | None) -> HostArray:
        encoded = self.encode(raw, self.num_envs)
        if not self._masked:
            return encoded
        masks = None if self.encode.has_mask else self._masks_beside(info)
        return self._with_masks(
            encoded, raw, masks, np.zeros(self.num_envs, bool) if over is None else over
        )

    def _masks_beside(self, info: Info) -> Any:
        if MASK in info:
            present = info.get(f"_{MASK}", np.ones(self.num_envs, bool))
            return [x if there else None for x, there in zip(info[MASK], present, strict=True)]
        for layer in layers(self.envs):
            if hasattr(layer, "action_masks"):
                return self._on_host(layer.action_masks())
        if has_copies(layer) and all(layer.call("has_wrapper_attr", "action_masks")):  # type: ignore[attr-defined]
            return layer.call("action_masks")  # type: ignore[attr-defined]
        return [None] * self.num_envs

    def _with_masks(
        self, encoded: HostArray, raw: object, masks: Any, over: HostArray
    ) -> HostArray:
        """Where an episode is `over`, a mask may be missing or empty, and then allows all."""
        if not self._masked:
            return encoded
        if self.encode.has_mask:
            masks = self.encode.column(raw, (MASK,))
            # Gymnasium batches a mask of several arrays part by part.
            masks = list(zip(*masks, strict=True)) if isinstance(masks, tuple) else masks
        legal = np.ones((len(encoded), self.encode.layout.choices), bool)
        given = np.array([mask is not None for mask in masks])
        if not (given | over).all():
            raise EnvError(
                "action_mask is set, but the environment gave no mask; give one as "
                "info['action_mask'], as the observation's 'action_mask', or from action_masks()"
            )
        if given.any():
            legal[given] = self.decode.masks([x for x in masks if x is not None], "an action mask")
        if (stuck := self.decode.are_stuck(legal)).any():
            if (stuck & ~over).any():
                raise no_legal_action(int(np.argmax(stuck & ~over)))
            legal[stuck] = True
        return np.concatenate([encoded.reshape(len(encoded), -1), legal], axis=1, dtype=np.float32)

    def _on_host(self, tree: Any) -> Any:
        if (owner := self.owner) is None:
            return tree
        return map_leaves(lambda x: owner.to_numpy(x) if owner.owns(x) else x, tree)

    def _for_the_env(self, actions: HostArray) -> Array:
        if (owner := self.owner) is None:
            return actions
        return owner.beside(owner.from_numpy(actions), self._like)

    def _tell(self, message: str) -> None:
        if self._advises and message not in self._told:
            self._told.add(message)
            _log.warning("%s", message)


class _Kept(dict[str, Any]):
    """Gymnasium 1.4 pops `reset_mask`, and its recorder then clears the sums of every copy."""

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)


def no_legal_action(copy: int) -> EnvError:
    return EnvError(
        f"the action mask of copy {copy} of the environment leaves no legal action, though its "
        "episode goes on; end the episode there, or allow an action that does nothing"
    )


def final_observations(info: Info) -> Any:
    return next((info[key] for key in FINAL_KEYS if key in info), None)


def is_per_copy(finals: object) -> bool:
    """Gymnasium gives an array of objects. Batched simulators give a whole batch."""
    return isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object)


def _rows(flags: HostArray, like: HostArray) -> HostArray:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def _of_copy(info: Info, copy: int) -> Info:
    """What rlnn reads of one copy's info, from Gymnasium's arrays of them."""
    return {
        key: _of_copy(info[key], copy) if isinstance(info[key], dict) else info[key][copy]
        for key in _WANTED
        if key in info and (f"_{key}" not in info or info[f"_{key}"][copy])
    }
