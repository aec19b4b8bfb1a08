"""One call on one model, and its place in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from rlnn_core.arguments import checks
from rlnn_core.errors import GraphError

if TYPE_CHECKING:
    from networkx import DiGraph


@dataclass(frozen=True, order=True)
class ModelName:
    """Names one copy of a model.

    Args:
        role: What the model is for, such as "actor". An executor's `models` makes one for each.
        replica_id: Which copy it is. Replicas of one role are kept at the same weights.
    """

    role: str
    replica_id: int = 0

    def __str__(self) -> str:
        return f"{self.role}/{self.replica_id}"


class ModelInterfaceType(Enum):
    """What a call does: GENERATE, INFERENCE, TRAIN_STEP or EVALUATE. Only TRAIN_STEP trains."""

    GENERATE = "generate"
    INFERENCE = "inference"
    TRAIN_STEP = "train_step"
    EVALUATE = "evaluate"


@dataclass
class ModelInterfaceAbstraction:
    """What a call runs. It is only a name until an executor looks it up.

    Args:
        type_: A key of the executor's `interfaces`, or `module:function`.
        args: Keyword arguments for that function.
    """

    type_: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class MicroBatchSpec:
    """How a call's sequences are cut into micro-batches.

    Args:
        n_mbs: The least number of micro-batches.
        max_tokens_per_mb: The most tokens in one. A longer sequence gets one to itself.
    """

    n_mbs: int = 1
    max_tokens_per_mb: float = 10**12

    def __post_init__(self) -> None:
        checks.whole_number("n_mbs", self.n_mbs, least=1)
        checks.number("max_tokens_per_mb", self.max_tokens_per_mb, checks.POSITIVE_LIMIT)


@dataclass(frozen=True)
class ParamReallocHook:
    """Moves one model's weights towards another's: target ← eta · source + (1 − eta) · target.

    Give either `source` or `target`. The one left out is the call's own model.

    Args:
        source: The model, or the role, whose weights are read.
        target: The model, or the role, whose weights change.
        eta: How far they move. 1 is a copy.
    """

    source: ModelName | str | None = None
    target: ModelName | str | None = None
    eta: float = 1.0


@dataclass(frozen=True)
class OffloadHook:
    """Moves the call's model off the accelerator until its next call."""


Hook: TypeAlias = ParamReallocHook | OffloadHook


class _Flag(int):
    """A truth value that may also be called, as AReaL's programs do."""

    def __call__(self) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))


class _Calls(list["ModelCall"]):
    """A list that may also be called, as AReaL's programs do."""

    def __call__(self) -> Self:
        return self


def as_model_name(name: ModelName | str) -> ModelName:
    if not isinstance(name, ModelName | str):
        raise GraphError(f"a model's name must be a ModelName or a role, got {name!r}")
    return ModelName(name) if isinstance(name, str) else name


@dataclass
class ModelCall:
    """One call on one model: a node of a dataflow graph. `MFCDef` is the same class.

    `input_keys` and `output_keys` alone make the edges. The properties that describe the call's
    place, such as `parents`, work once `build_graph` has been given the call.

    Args:
        name: The call's name, which no other call in the graph may have.
        n_seqs: How many of a step's sequences it takes at a time.
        interface_type: Whether it generates, infers, trains or evaluates.
        interface_impl: What it runs.
        model_name: A `ModelName`, or a role, which means its replica 0.
        input_keys: The keys that it reads, from other calls or from the data.
        input_key_remap: Renames inputs, from the graph's key to the interface's.
        output_keys: The keys that it gives.
        output_key_remap: Renames outputs, from the interface's key to the graph's.
        mb_spec: How its sequences are cut into micro-batches.
        min_n_seqs_per_pass: An executor refuses an `n_seqs` that would leave fewer sequences
            than this for each micro-batch on each rank.
        log_return_value: Whether to log the numbers that it returns, at each step.
    """

    name: str
    n_seqs: int
    interface_type: ModelInterfaceType
    interface_impl: ModelInterfaceAbstraction
    model_name: Any
    input_keys: Sequence[str] = ()
    input_key_remap: Mapping[str, str] = field(default_factory=dict)
    output_keys: Sequence[str] = ()
    output_key_remap: Mapping[str, str] = field(default_factory=dict)
    mb_spec: MicroBatchSpec = field(default_factory=MicroBatchSpec)
    min_n_seqs_per_pass: float = 1
    log_return_value: bool = False
    _G: DiGraph[str] | None = field(default=None, repr=False, compare=False)
    _pre_hooks: list[Hook] = field(default_factory=list, repr=False)
    _post_hooks: list[Hook] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        checks.whole_number(f"n_seqs of {self.name}", self.n_seqs, least=1)
        self.model_name = as_model_name(self.model_name)
        if not isinstance(self.interface_type, ModelInterfaceType):
            kinds = tuple(kind.value for kind in ModelInterfaceType)
            checks.choice(f"interface_type of {self.name}", self.interface_type, kinds)
            self.interface_type = ModelInterfaceType(self.interface_type)
        for side in ("input_keys", "output_keys"):
            if isinstance(keys := getattr(self, side), str):
                raise GraphError(f"{side} of {self.name} must be a list; write [{keys!r}]")
        if len({self.input_key_remap.get(k, k) for k in self.input_keys}) < len(
            set(self.input_keys)
        ):
            raise GraphError(f"input_key_remap of {self.name} gives two inputs one name")

    def __hash__(self) -> int:
        return hash(self.name)

    def add_pre_hook(self, hook: Hook) -> None:
        if isinstance(hook, OffloadHook):
            raise GraphError(
                f"{self.name} cannot offload its model before it runs; add a post-hook"
            )
        self._pre_hooks.append(self._checked(hook))

    def add_post_hook(self, hook: Hook) -> None:
        self._post_hooks.append(self._checked(hook))

    @property
    def role(self) -> str:
        return str(self.model_name.role)

    @property
    def is_generate(self) -> _Flag:
        return _Flag(self.interface_type is ModelInterfaceType.GENERATE)

    @property
    def is_inference(self) -> _Flag:
        return _Flag(self.interface_type is ModelInterfaceType.INFERENCE)

    @property
    def is_train(self) -> _Flag:
        return _Flag(self.interface_type is ModelInterfaceType.TRAIN_STEP)

    @property
    def is_src(self) -> bool:
        return not self.parents

    @property
    def is_dst(self) -> bool:
        return not self.children

    @property
    def parents(self) -> list[ModelCall]:
        """In the order in which `input_keys` first uses them."""
        return self._calls(self._graph().predecessors(self.name))

    @property
    def children(self) -> list[ModelCall]:
        """In the order of the list of calls."""
        return self._calls(self._graph().successors(self.name))

    @property
    def all_successors(self) -> _Calls:
        """Depth first."""
        from networkx import dfs_preorder_nodes

        return _Calls(self._calls(dfs_preorder_nodes(self._graph(), self.name))[1:])

    @property
    def is_dst_of_model_role(self) -> bool:
        """Whether no later call uses any replica of this one's role."""
        return all(call.role != self.role for call in self.all_successors)

    @property
    def data_producers(self) -> dict[str, ModelName]:
        """For the whole graph."""
        return dict(self._graph().graph["data_producers"])

    @property
    def data_consumers(self) -> dict[str, list[ModelName]]:
        """For the whole graph, with the dataset's keys."""
        return {key: list(names) for key, names in self._graph().graph["data_consumers"].items()}

    def _graph(self) -> DiGraph[str]:
        if self._G is None:
            raise GraphError(f"{self.name} is in no graph yet; pass it to build_graph")
        return self._G

    def _calls(self, names: Iterable[str]) -> list[ModelCall]:
        return [self._graph().nodes[name]["object"] for name in names]

    def _checked(self, hook: Hook) -> Hook:
        if isinstance(hook, ParamReallocHook):
            checks.number("eta", hook.eta, checks.UNIT)
            if (hook.source is None) == (hook.target is None):
                raise GraphError(
                    f"a ParamReallocHook of {self.name} needs a source or a target, not both"
                )
        elif not isinstance(hook, OffloadHook):
            raise GraphError(f"a hook of {self.name} must be a ParamReallocHook or an OffloadHook")
        return hook


MFCDef = ModelCall
