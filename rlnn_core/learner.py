"""What every learner can do: learn until it is done or stopped, and save and load its state."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arguments.binding import Bound
from rlnn_core.arrays import HostArray
from rlnn_core.config.settings import Settings
from rlnn_core.errors import ArgumentTypeError, CheckpointError, DivergedError
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.runtime.contract import Runtime
from rlnn_core.runtime.large import Sharded
from rlnn_core.storage.checkpoint import Checkpoint, open_checkpoint, write_checkpoint
from rlnn_core.storage.files import Location
from rlnn_core.storage.pieces import Deferred
from rlnn_core.storage.state import State, Stateful, nested, part_of, require_layout, state_in_place

C = TypeVar("C", bound=Settings)
Record: TypeAlias = dict[str, Any]
Notes: TypeAlias = dict[str, Any]
"""A user's own JSON values in a checkpoint."""
Callback: TypeAlias = Callable[[Any, Record], object]
"""Called with the learner and its latest record. It may call the learner's `stop`."""

_log = logging.getLogger("rlnn")
_REPLAY = "replay"
_OF_REPLAY = ("buffer_size", "prioritized")


class Learner(Bound, ABC, Generic[C]):
    """An algorithm whose settings are a `C`."""

    algorithm: ClassVar[str]
    _config_type: type[C]
    _structural: ClassVar[tuple[str, ...]] = ()
    """The settings that give stored arrays their meaning, and so may not change on loading."""
    _adjustable: ClassVar[tuple[str, ...]] = ()
    """The settings that are read afresh at each step, and so follow a reassigned `config`."""
    _traced: tuple[str, ...] = ()
    """Those that are too, until a compiler has traced the step."""
    _of_runs: ClassVar[tuple[str, ...]] = ()
    """The settings that only `rlnn train` acts on."""
    runtime: Runtime
    updates: int
    _stopping = False
    _in_a_run = False
    _warned: frozenset[str] = frozenset()

    @property
    def config(self) -> C:
        """The settings. Assign others to change, say, the learning rate; what cannot is named."""
        config: C = vars(self)["config"]
        return config

    @config.setter
    def config(self, config: C) -> None:
        if "updates" in vars(self):
            self._require_config(config)
            traced = () if self.runtime.compiles and self.updates else self._traced
            before, free = self.config, {*self._adjustable, *traced}
            fixed = {
                x.name: getattr(before, x.name)
                for x in fields(self._config_type)
                if x.name not in free and getattr(config, x.name) != getattr(before, x.name)
            }
            if fixed:
                _log.warning(
                    "%s cannot change once a learner is made, so this one keeps what it had; "
                    "make a new learner, and load this one's checkpoint into it",
                    ", ".join(fixed),
                )
                config = replace(config, **fixed)
        vars(self)["config"] = config

    def __repr__(self) -> str:
        if "runtime" not in vars(self):  # Its constructor has raised.
            return object.__repr__(self)
        place = f"{self.engine.name} ({self.runtime.device})"
        return f"<{type(self).__name__} on {place}, after {self.steps:,} steps>"

    @property
    @abstractmethod
    def steps(self) -> int: ...

    def stop(self) -> None:
        """Have `learn` return after the current step. A callback or signal handler may call it."""
        self._stopping = True

    def save(self, path: Location, *, notes: Mapping[str, object] | None = None) -> None:
        """Write a checkpoint into the folder `path`. One that is there stays whole until then.

        `notes` are any JSON values, which `load` gives back.
        """
        self._save(path, notes)

    def _save(
        self, path: Location, notes: Mapping[str, object] | None, *, replay: bool = True
    ) -> None:
        about = {**self._about(), "notes": dict(notes or {})}
        if not replay:
            about["without_replay"] = True
        try:
            json.dumps(about)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"notes must hold only JSON values: {error}") from None

        def write(ranks: Ranks) -> None:
            write_checkpoint(path, about, _state_of(self._parts_with(replay)), ranks)

        if isinstance(self.runtime, Sharded):
            write(self.runtime.ranks)
        else:
            self.runtime.ranks.first(lambda: write(ALONE))

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        """Go on from a checkpoint, and return its notes. If it does not fit, nothing changes.

        Without `replay`, a stored replay buffer is not read.
        """
        checkpoint = self._opened(path)
        replay = replay and not checkpoint.about.get("without_replay")
        parts = self._parts_with(replay)
        settings, usual = self._stored_config(), self._as_stored(self._config_type())
        for name in self._structural:
            # A setting that came after the checkpoint was at its default.
            theirs = checkpoint.about.get("config", {}).get(name, usual[name])
            ours = settings[name]
            if theirs != ours and (replay or name not in _OF_REPLAY):
                raise CheckpointError(f"{path} was made with {name}={theirs!r}, and not {ours!r}")
        own = _state_of(parts)
        unread = {name for name, x in own.items() if isinstance(x, Deferred)}
        stored = self._migrated(
            checkpoint.state(without="\0" if replay else _REPLAY, unread=unread)
        )
        require_layout(stored, own, path, growing=f"{_REPLAY}.")
        for name, part in parts.items():
            part.restore(part_of(stored, name))
        return dict(checkpoint.about.get("notes", {}))

    def _learn(
        self,
        advance: Callable[[], Record | None],
        is_finished: Callable[[], bool],
        callbacks: Sequence[Callback],
    ) -> None:
        """The loop behind every `learn`. `advance` trains a little, and may give a record."""
        self._name_idle_settings()
        # If one rank is asked to stop, all do.
        while not is_finished() and not any(self.runtime.ranks.gather(self._stopping)):
            if (record := advance()) is not None:
                for callback in callbacks:
                    callback(self, record)
        self._stopping = False

    @abstractmethod
    def _parts(self) -> dict[str, Stateful]: ...

    def _parts_with(self, replay: bool) -> dict[str, Stateful]:
        return {k: x for k, x in self._parts().items() if replay or not k.startswith(_REPLAY)}

    def _state(self) -> State:
        return nested({name: part.state() for name, part in self._parts().items()})

    def _migrated(self, stored: State) -> State:
        """What an earlier release stored, as this one lays it out."""
        return stored

    def _about(self) -> dict[str, object]:
        config = self._stored_config()
        return {"algorithm": self.algorithm, "backend": self.engine.name, "config": config}

    def _stored_config(self) -> dict[str, object]:
        return self._as_stored(self.config)

    def _as_stored(self, settings: C) -> dict[str, object]:
        own = {setting.name for setting in fields(self._config_type)}
        config = {name: x for name, x in asdict(settings).items() if name in own}
        return dict(json.loads(json.dumps(config, default=repr)))  # A setting may be a function.

    @classmethod
    def _opened(cls, path: Location) -> Checkpoint:
        checkpoint = open_checkpoint(path)
        if (theirs := checkpoint.about.get("algorithm")) != cls.algorithm:
            raise CheckpointError(f"{path} is a checkpoint of {theirs}, and not of {cls.algorithm}")
        return checkpoint

    def _configure(self, config: C | None) -> None:
        vars(self)["config"] = self._config_type() if config is None else config
        self._require_config(self.config)

    def _require_config(self, config: object) -> None:
        if not isinstance(config, self._config_type):
            wanted = self._config_type.__name__
            raise ArgumentTypeError(f"config must be a {wanted}, got {type(config).__name__}")

    def _name_idle_settings(self) -> None:
        if self._in_a_run or not self._of_runs:
            return
        config = self.config
        usual = {x.name: [x.default] for x in fields(config)}
        usual["backend"].append(self.engine.name)
        usual["device"] += [self.runtime.device, self.runtime.device.partition(":")[0]]
        if idle := [name for name in self._of_runs if getattr(config, name) not in usual[name]]:
            self._warn_once(
                "idle settings",
                f"only `rlnn train` acts on {', '.join(idle)}; from Python, pass device= and "
                "learn(callbacks=...), and call save() and evaluate() yourself",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned |= {topic}
            _log.warning("%s", message)

    def _require_finite(
        self, values: Mapping[str, float | HostArray], step: int | None = None
    ) -> None:
        for name, value in values.items():
            if not np.isfinite(value).all():
                raise DivergedError(
                    f"training diverged at step {step or self.steps}: {name} is not finite; "
                    "lower learning_rate"
                )


def _state_of(parts: Mapping[str, Stateful]) -> State:
    return nested({name: state_in_place(part) for name, part in parts.items()})


class Counters:
    """Plain attributes of any objects, as one part of a checkpoint."""

    def __init__(self, **owners: object) -> None:
        self._owners = owners

    def state(self) -> State:
        return {name: getattr(owner, name) for name, owner in self._owners.items()}

    def restore(self, state: State) -> None:
        for name, owner in self._owners.items():
            setattr(owner, name, state[name])
