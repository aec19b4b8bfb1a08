"""Running a graph. The order of work is fixed here, so every executor gives the same result."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from rlnn_core.config.references import find_function
from rlnn_core.dataflow.calls import Hook, ModelCall, ModelName, ParamReallocHook, as_model_name
from rlnn_core.dataflow.graph import build_graph
from rlnn_core.dataflow.worker import Interface, Part, Setup, Worker, detached, merged
from rlnn_core.errors import GraphError, suggestion
from rlnn_core.ranks import ALONE, Ranks

_log = logging.getLogger("rlnn")


class Step(NamedTuple):
    """What one run of a graph gives.

    Attributes:
        data: The dataset's keys and every call's outputs, each with a value for each sequence.
        stats: For each call, the numbers that it returned, as their mean over its repeats.
        seconds: For each call, how long it ran.
    """

    data: dict[str, list[Any]]
    stats: dict[str, dict[str, float]]
    seconds: dict[str, float]


class Executor:
    """Runs a graph in this process, where all replicas of a role are one object.

    Args:
        calls: The graph's `ModelCall`s.
        models: For each role, a function that makes its model. Hooks need a model's `weights` and
            `set_weights`, or its `offload` and `onload`.
        interfaces: What the calls run, by the `type_` of their `interface_impl`. A `type_` of the
            form `module:function` needs no entry.
        ranks: The processes over which calls that do not train are split.
    """

    def __init__(
        self,
        calls: Iterable[ModelCall],
        models: Mapping[str, Callable[[], object]],
        *,
        interfaces: Mapping[str, Interface] | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        from networkx import lexicographical_topological_sort

        calls = list(calls)
        self.graph = graph = build_graph(calls)
        # Training goes last where it may, so that a role's other calls see one set of weights.
        turn = {call.name: (bool(call.is_train), index) for index, call in enumerate(calls)}
        order = lexicographical_topological_sort(graph, key=turn.__getitem__)
        self._calls: list[ModelCall] = [graph.nodes[name]["object"] for name in order]
        self._primary: dict[str, ModelName] = {
            call.role: call.model_name for call in reversed(calls)
        }
        self._primary |= {call.role: call.model_name for call in reversed(calls) if call.is_train}
        self.changing = self._check(models, ranks)
        """The roles whose weights a training call or a hook changes."""
        self._checked_hooks = self._all_hooks()
        self._stale: set[ModelName] = set()
        self._workers: dict[ModelName, Any] = {}
        own: dict[ModelName, list[tuple[ModelCall, Interface]]] = {
            name: [] for name in self._primary.values()
        }
        for call in calls:
            entry = detached(call), _interface(call, interfaces or {})
            own.setdefault(self._home(call), []).append(entry)
        self._start({name: Setup(models[name.role], its, ranks) for name, its in own.items()})

    def __repr__(self) -> str:
        if "_workers" not in vars(self):  # Its constructor has raised.
            return object.__repr__(self)
        calls, roles = ", ".join(call.name for call in self._calls), ", ".join(self._primary)
        closed = "closed " * bool(self._calls and not self._workers)
        return f"<{closed}{type(self).__name__} of {calls}; roles: {roles}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, data: Mapping[str, Sequence[object]], **context: object) -> Step:
        """One step. Each call takes all of `data`'s sequences, `n_seqs` at a time and in order."""
        self._require_fit(data)
        return self._run([call.name for call in self._calls], data, context)

    def _run(
        self,
        names: Collection[str],
        data: Mapping[str, Sequence[object]],
        context: Mapping[str, object],
    ) -> Step:
        """Only those calls. `data` must hold what they would take from the others."""
        if self._all_hooks() != self._checked_hooks:
            raise GraphError("a hook was added after the executor was made; add it before")
        rows = range(max(map(len, data.values())))
        given = Part(rows, {key: list(x) for key, x in data.items()}, {}, 0.0)
        dataset, chores = self._put(given), list[object]()
        parts: dict[str, list[tuple[range, object]]] = {}
        for call in (call for call in self._calls if call.name in names):
            home, parts[call.name] = self._home(call), []
            for start in given.rows[:: call.n_seqs]:
                rows = given.rows[start : start + call.n_seqs]
                made = (entry for parent in call.parents for entry in parts.get(parent.name, ()))
                needed = [x for span, x in made if _meet(span, rows)]
                chores += self._hooks(call, call._pre_hooks) + self._refresh(home)
                result = self._submit(home, "run", call.name, rows, context, dataset, *needed)
                parts[call.name].append((rows, result))
                if call.is_train:
                    self._changed(call.role)
                chores += self._hooks(call, call._post_hooks)
        done = iter(self._wait([*(x for own in parts.values() for _, x in own), *chores]))
        return self._summary(
            given, {name: [next(done) for _ in own] for name, own in parts.items()}
        )

    def ask(self, role: str, method: str, *arguments: object, changes: bool = False) -> Any:
        """Call a method of the role's training replica. Say if that `changes` its weights."""
        if role not in self._primary:
            raise GraphError(f"no call uses the role {role!r}; {suggestion(role, self._primary)}")
        if changes:
            self._changed(role)
        return self._wait([self._submit(self._primary[role], "invoke", method, *arguments)])[0]

    def require(self, role: str, *methods: str) -> None:
        """Refuse now, and not hours in, a model that lacks a method that will be asked for."""
        if missing := self._lacks(role, *methods):
            raise GraphError(f"the model of {role!r} needs the method {missing[0]}()")

    def close(self) -> None:
        self._workers.clear()

    def _model_of(self, role: str) -> Any:
        """Only where the workers are in this process."""
        return self._worker(self._primary[role]).model

    def _lacks(self, role: str, *methods: str) -> list[str]:
        return list(self._wait([self._submit(self._primary[role], "lacks", *methods)])[0])

    def _home(self, call: ModelCall) -> ModelName:
        return self._primary[call.role]

    def _start(self, setups: Mapping[ModelName, Setup]) -> None:
        for name, setup in setups.items():
            self._workers[name] = Worker()
            self._workers[name].start(*setup)

    def _put(self, value: Part) -> object:
        return value

    def _submit(self, name: ModelName, method: str, *arguments: object) -> object:
        """The result, or what stands for it as an argument until `_wait`."""
        return getattr(self._worker(name), method)(*arguments)

    def _wait(self, results: list[object]) -> list[Any]:
        return results

    def _worker(self, name: ModelName) -> Any:
        if name not in self._workers:
            raise GraphError("this executor is closed")
        return self._workers[name]

    def _check(self, models: Mapping[str, object], ranks: Ranks) -> list[str]:
        changing = [call.role for call in self._calls if call.is_train]
        for call in self._calls:
            if call.is_train and call.model_name != self._primary[call.role]:
                raise GraphError(
                    f"{call.name} trains {call.model_name}, but {self._primary[call.role]} "
                    "trains too"
                )
            least = call.min_n_seqs_per_pass * call.mb_spec.n_mbs * ranks.size
            if call.n_seqs < least:
                raise GraphError(
                    f"{call.name} has n_seqs={call.n_seqs}, but its passes and ranks need {least:g}"
                )
            roles = [call.role]
            for hook in (*call._pre_hooks, *call._post_hooks):
                if isinstance(hook, ParamReallocHook):
                    roles += (sides := _sides(call, hook))
                    changing.append(sides[1])
                    if sides[0] == sides[1] and hook.eta != 1:
                        raise GraphError(
                            f"a hook of {call.name} blends replicas of one role, which are kept "
                            "equal; give the average a role of its own"
                        )
            for role in roles:
                if role not in models:
                    raise GraphError(
                        f"{call.name} needs a model for {role!r}; {suggestion(role, models)}"
                    )
                self._primary.setdefault(role, ModelName(role))
        return list(dict.fromkeys(changing))

    def _all_hooks(self) -> list[list[Hook]]:
        return [[*call._pre_hooks, *call._post_hooks] for call in self._calls]

    def _require_fit(self, data: Mapping[str, Sequence[object]]) -> None:
        for key in self.graph.graph["dataset_keys"]:
            if key not in data:
                users = ", ".join(call.name for call in self._calls if key in call.input_keys)
                raise GraphError(
                    f"no call gives {key!r} to {users}, and the data has only {list(data)}"
                )
        if doubled := [key for key in data if key in self.graph.graph["data_producers"]]:
            raise GraphError(f"the data has {doubled[0]!r}, which a call gives too")
        lengths = {key: len(values) for key, values in data.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise GraphError(
                f"the data needs one value for each sequence under each key, got {lengths}"
            )

    def _hooks(self, call: ModelCall, hooks: Sequence[Hook]) -> list[object]:
        chores = []
        for hook in hooks:
            if not isinstance(hook, ParamReallocHook):
                chores.append(self._submit(self._home(call), "offload"))
                continue
            source, target = _sides(call, hook)
            if source != target:  # Replicas of one role are kept equal anyway.
                chores.append(self._send(source, self._primary[target], hook.eta))
                self._changed(target)
        return chores

    def _send(self, role: str, target: ModelName, eta: float) -> object:
        weights = self._submit(self._primary[role], "invoke", "weights")
        return self._submit(target, "take_weights", weights, eta)

    def _changed(self, role: str) -> None:
        self._stale |= {name for name in self._workers if name.role == role} - {self._primary[role]}

    def _refresh(self, name: ModelName) -> list[object]:
        if name not in self._stale:
            return []
        self._stale.remove(name)
        return [self._send(name.role, name, 1.0)]

    def _summary(self, given: Part, parts: Mapping[str, list[Part]]) -> Step:
        step = Step(given.values, {}, {})
        for call in (call for call in self._calls if call.name in parts):
            _, values, step.stats[call.name], step.seconds[call.name] = merged(parts[call.name])
            step.data.update(values)
            if call.log_return_value:
                _log.warning("%s returned %s", call.name, step.stats[call.name])
        return step


def _interface(call: ModelCall, interfaces: Mapping[str, Interface]) -> Interface:
    name = call.interface_impl.type_
    if name in interfaces:
        return interfaces[name]
    if ":" not in name:
        hint = suggestion(name, [*interfaces, "module:function"])
        raise GraphError(f"{call.name} has the unknown interface {name!r}; {hint}")
    return find_function(f"the interface of {call.name}", name)


def _sides(call: ModelCall, hook: ParamReallocHook) -> list[str]:
    return [as_model_name(side or call.model_name).role for side in (hook.source, hook.target)]


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
