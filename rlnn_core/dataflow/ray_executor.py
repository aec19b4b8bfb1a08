"""Running a graph on Ray."""

import math
import pickle
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlnn_core.arguments import checks
from rlnn_core.dataflow.calls import ModelCall, ModelName
from rlnn_core.dataflow.executor import Executor
from rlnn_core.dataflow.worker import Interface, Part, Setup, Worker
from rlnn_core.errors import RlnnError, WorkerError, require_extra
from rlnn_core.memory_limit import share_gpus

_RESTARTS = 2
_PLACEMENT_SECONDS = 300


class _Actor(Worker):
    """Built in its constructor, which is all that Ray runs again on a restart."""

    def __init__(self, setup: bytes) -> None:
        """The setup is still pickled, since a JAX model in it would start JAX."""
        share_gpus()
        self._setup = setup

    def placed(self) -> None:
        pass

    def do(self, method: str, *arguments: object) -> object:
        if self._setup:
            self.start(*pickle.loads(self._setup))
            self._setup = b""
        return getattr(self, method)(*arguments) if method else None


class RayExecutor(Executor):
    """Runs a graph with each replica as a Ray actor, so that independent calls overlap.

    A role's other replicas get its training replica's `weights()` before they next run. Ray
    restarts a replica whose weights never change; the death of any other is a `WorkerError`.

    Args:
        calls: The graph's `ModelCall`s.
        models: For each role, a function that makes its model. It is called in the actor.
        interfaces: What the calls run, as for `Executor`.
        address: A cluster to join. Without one, Ray is started for this machine alone, and a Ray
            that cannot be kept there is refused. A Ray that is already running is used as it is.
        cpus: CPUs for each replica.
        gpus: GPUs for each replica.
    """

    def __init__(
        self,
        calls: Iterable[ModelCall],
        models: Mapping[str, Callable[[], object]],
        *,
        interfaces: Mapping[str, Interface] | None = None,
        address: str | None = None,
        cpus: float = 1,
        gpus: float = 0,
    ) -> None:
        require_extra("ray", "ray")
        self._address, self._owns_ray = address, False
        self._needs = {
            "CPU": checks.number("cpus", cpus, checks.NON_NEGATIVE),
            "GPU": checks.number("gpus", gpus, checks.NON_NEGATIVE),
        }
        super().__init__(calls, models, interfaces=interfaces)

    def close(self) -> None:
        import ray

        for actor in self._workers.values() if ray.is_initialized() else ():
            ray.kill(actor)
        super().close()
        if self._owns_ray:
            self._owns_ray = False
            ray.shutdown()

    def _home(self, call: ModelCall) -> ModelName:
        home: ModelName = call.model_name
        return home

    def _start(self, setups: Mapping[ModelName, Setup]) -> None:
        try:
            self._connect(len(setups))
            self._place(setups)
            self._wait([self._submit(name, "") for name in setups])
        except BaseException:
            self.close()
            raise

    def _connect(self, replicas: int) -> None:
        import ray

        from rlnn_core.dataflow.local_ray import start_local

        totals = {kind: math.ceil(replicas * each) for kind, each in self._needs.items()}
        if not ray.is_initialized():
            self._owns_ray, on_term = True, signal.getsignal(signal.SIGTERM)
            try:
                if self._address is None:
                    start_local(totals["CPU"], totals["GPU"])
                else:
                    ray.init(self._address)
            except (ConnectionError, ValueError) as error:
                raise WorkerError(f"cannot start or join Ray: {error}") from error
            if signal.getsignal(signal.SIGTERM) is not on_term:
                signal.signal(signal.SIGTERM, on_term)

    def _place(self, setups: Mapping[ModelName, Setup]) -> None:
        import ray

        remote = ray.remote(_Actor)
        for name, setup in setups.items():
            restarts = 0 if name.role in self.changing else _RESTARTS
            self._workers[name] = remote.options(
                num_cpus=self._needs["CPU"],
                num_gpus=self._needs["GPU"],
                max_restarts=restarts,
                max_task_retries=restarts,
            ).remote(ray.cloudpickle.dumps(setup))
        placed = [actor.placed.remote() for actor in self._workers.values()]
        if ray.wait(placed, num_returns=len(placed), timeout=_PLACEMENT_SECONDS)[1]:
            raise WorkerError(
                f"Ray found no room in {_PLACEMENT_SECONDS} s for {len(placed)} replicas of "
                f"{self._needs} each; it has {ray.cluster_resources()}"
            )

    def _put(self, value: Part) -> object:
        import ray

        return ray.put(value)

    def _submit(self, name: ModelName, method: str, *arguments: object) -> object:
        return self._worker(name).do.remote(method, *arguments)

    def _restarting(self) -> set[ModelName]:
        """Only Ray's internals tell. Without them, a wait lasts as long as Ray's own would."""
        try:
            from ray.core.generated.gcs_pb2 import ActorTableData

            states = {name: actor._get_local_state() for name, actor in self._workers.items()}
            return {name for name, state in states.items() if state == ActorTableData.RESTARTING}
        except (ImportError, AttributeError, TypeError):
            return set()

    def _wait(self, results: list[object]) -> list[Any]:
        import ray

        try:
            stuck: set[ModelName] = set()
            while ray.wait(results, num_returns=len(results), timeout=_PLACEMENT_SECONDS)[1]:
                before, stuck = stuck, self._restarting()
                if names := before & stuck:
                    raise WorkerError(f"Ray has found no room to restart {min(names)}")
            return list(ray.get(results))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, RlnnError):
                raise cause from error
            if isinstance(cause, Exception) and not isinstance(cause, ray.exceptions.RayError):
                raise
            detail = " ".join(str(cause or error).split())
            raise WorkerError(f"a Ray worker died, and its state with it: {detail:.400}") from error
