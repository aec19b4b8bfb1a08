"""From an id, a factory or a made environment, with its settings, to a vector environment."""

import inspect
import os
import pkgutil
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rlnn_core.config.control import EnvLearnerConfig
from rlnn_core.config.references import find_function, is_importable, look_in_working_folder
from rlnn_core.config.wrapper_names import NamedWrapper
from rlnn_core.control.envs.functional import FunctionalEnv
from rlnn_core.control.envs.vector import Env, SyncEnvs, Vector
from rlnn_core.control.envs.wrappers import finished, wrapped_in
from rlnn_core.errors import ArgumentTypeError, ConfigError, EnvError, RlnnError, require_extra

EnvSource: TypeAlias = str | Callable[..., Any] | FunctionalEnv
"""An id, a factory or its `module:name`, or a functional environment. Each gives fresh copies."""

AnyEnv: TypeAlias = EnvSource | Env | Vector

MOST_COPIES = 2**16
"""Copies are stepped one by one in Python, and making this many already takes some seconds."""
MOST_PROCESSES = 256
GYMNAX, ENVPOOL = "gymnax/", "envpool/"
# These environments are JAX's, whichever backend learns from them.
_FUNCTIONAL_ENVS = "rlnn_jax.functional_envs:FunctionalEnvs"
_GYMNAX_ENV = "rlnn_jax.gymnax_envs:GymnaxEnv"
_REGISTERED_BY = {
    r"ALE/|\w+NoFrameskip-": "ale_py",
    r"MiniGrid-|BabyAI-": "minigrid",
    r"popgym-": "popgym",
}


class EnvMaker:
    def __init__(self, source: AnyEnv, config: EnvLearnerConfig | None = None) -> None:
        self.source, self._config = source, config or EnvLearnerConfig()
        self._wrappers = [NamedWrapper.read(text) for text in self._config.wrappers]
        self.is_made = isinstance(source, (gym.Env, VectorEnv))
        """Whether the source is itself an environment, of which no more can be made."""
        self._factory: Callable[..., Any] | None = None
        if isinstance(source, str):
            self._factory = factory_named(source)
        elif self.is_made or _is_functional(source):
            if self._config.env_kwargs:
                raise ConfigError("env_kwargs cannot reach an environment that is already made")
        elif callable(source):
            self._factory = source
        else:
            raise ArgumentTypeError(
                "env must be a Gymnasium id, a function that makes an environment, an environment "
                f"or a FunctionalEnv, got {source!r:.80}"
            )

    def vector(self, copies: int, seed: int = 0, *, rendered: bool = False) -> Vector:
        """A made vector environment keeps its own number of copies. Only EnvPool takes `seed`."""
        how = self._config.vectorization
        first = self._bare(copies, seed, rendered)
        if _is_functional(first):
            if self._wrappers and not self._wrappers[0].name.endswith("JaxToNumpy"):
                raise ConfigError(
                    "Gymnasium's wrappers need NumPy arrays, and this environment gives JAX's; put "
                    "JaxToNumpy first in wrappers, which keeps it out of the compiled update"
                )
            first = pkgutil.resolve_name(_FUNCTIONAL_ENVS)(first, copies)
        if isinstance(first, VectorEnv):
            if how == "subprocess":
                raise ConfigError("this environment is batched already; drop vectorization")
            return self._wrapped(first)
        if how == "batched" or (how == "subprocess" and self.is_made):
            needed = "an id" if how == "batched" else "an id or a function that makes one"
            raise ConfigError(f"vectorization={how!r} needs env as {needed}")
        first, copies = self._finished(first), 1 if self.is_made else copies
        if copies > (most := MOST_PROCESSES if how == "subprocess" else MOST_COPIES):
            raise ConfigError(
                f"num_envs={copies} is over the {most:,} copies that rlnn makes with "
                f"vectorization={how!r}; lower it, or use a batched environment"
            )
        if how == "subprocess" and not rendered:
            first.close()
            return self._in_subprocesses(copies)
        envs = [first, *(self._one(rendered) for _ in range(copies - 1))]
        if len({id(env.unwrapped) for env in envs}) < copies:
            raise EnvError("env returned the same environment twice; it must make a new one")
        return SyncEnvs(envs)

    def _bare(self, copies: int, seed: int, rendered: bool) -> Any:
        source, options = self.source, dict(self._config.env_kwargs)
        shown: dict[str, Any] = {"render_mode": "rgb_array"} if rendered else {}
        if self._factory is not None:
            return _call_factory(self._factory, options, {"num_envs": copies, **shown})
        if not isinstance(source, str):
            return source
        with _explained(source):
            if source.startswith(GYMNAX):
                require_extra("gymnax", "gymnax")
                return pkgutil.resolve_name(_GYMNAX_ENV)(source.removeprefix(GYMNAX), options)
            if source.startswith(ENVPOOL):
                return _pool(source.removeprefix(ENVPOOL), copies, seed, options | shown)
            if self._config.vectorization == "batched":
                return gym.make_vec(source, copies, "vector_entry_point", **options | shown)
            return gym.make(source, **options | shown)

    def _one(self, rendered: bool = False) -> Env:
        return self._finished(self._bare(1, 0, rendered))

    def _finished(self, env: Env) -> Env:
        return finished(env, self._wrappers, masks=self._config.action_mask)

    def _wrapped(self, env: Vector) -> Vector:
        for wrapper in self._wrappers:
            env = wrapped_in(wrapper, env)
        return env

    def _in_subprocesses(self, copies: int) -> Vector:
        make = partial(_in_a_worker, self.source, self._config, os.getpid())
        return AsyncVectorEnv(
            [make] * copies,
            shared_memory=False,  # It cannot hold text, which an ignored field may be.
            context="spawn",  # A fork of a process with a framework's threads can hang.
            autoreset_mode=AutoresetMode.SAME_STEP,
        )


def _in_a_worker(source: AnyEnv, config: EnvLearnerConfig, parent: int) -> Env:
    if os.getpid() != parent:  # Ctrl-C reaches the whole group, and the run must finish its step.
        for name in ("SIGINT", "SIGHUP"):
            with suppress(AttributeError):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
    return EnvMaker(source, config)._one()


def _is_functional(env: object) -> bool:
    if isinstance(env, (gym.Env, VectorEnv, type)) or not isinstance(env, FunctionalEnv):
        return False
    try:
        inspect.signature(env.step).bind("key", "state", "action")
    except TypeError:
        raise EnvError(
            f"{type(env).__name__} is neither a Gymnasium environment nor a FunctionalEnv, whose "
            "step takes (key, state, action); subclass gymnasium.Env, or pass the id"
        ) from None
    return True


def factory_named(name: str) -> Callable[..., Any] | None:
    """None if `name` is an id, whose module has then been imported."""
    module, _, last = name.rpartition(":")
    if not module:
        for pattern, package in _REGISTERED_BY.items():
            if re.match(pattern, name) and name not in gym.registry:
                with _explained(name):
                    import_module(package)
        return None
    if not module.endswith(".py"):
        if not is_importable(module):
            look_in_working_folder()
        with _explained(name):
            import_module(module)
        if not last.isidentifier() or any(spec.name == last for spec in gym.registry.values()):
            return None
    return find_function("env", name)


def _call_factory(
    factory: Callable[..., Any], options: dict[str, Any], offers: dict[str, Any]
) -> Any:
    """It is given those `offers` that it has a parameter for."""
    name = getattr(factory, "__name__", repr(factory))
    signature = None
    with suppress(ValueError):  # A built-in has none.
        signature = inspect.signature(factory)
    if signature is not None:
        options = {k: x for k, x in offers.items() if k in signature.parameters} | options
        try:
            signature.bind(**options)
        except TypeError as error:
            raise ConfigError(f"env_kwargs do not fit {name}{signature}: {error}") from None
    env = factory(**options)
    if not (isinstance(env, (gym.Env, VectorEnv)) or _is_functional(env)):
        raise EnvError(f"{name} must return an environment, got {env!r:.80}")
    return env


def _pool(name: str, copies: int, seed: int, options: dict[str, Any]) -> Vector:
    require_extra("envpool", "envpool")
    from rlnn_core.control.envs.pool import Pool

    return Pool(name, copies, seed, options)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except RlnnError:
        raise
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise EnvError(f"environment {name!r} needs a missing package: {error}") from error
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise EnvError(
            f"cannot make environment {name!r}: {error} Use a registered id such as "
            "CartPole-v1, module:id to import the module that registers it, or module:function"
        ) from error
    except Exception as error:
        raise EnvError(f"cannot make environment {name!r}: {error}") from error
