"""From a list of calls to a directed acyclic graph."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rlnn_core.dataflow.calls import ModelCall
from rlnn_core.errors import GraphError, require_extra
from rlnn_core.storage.files import Location

if TYPE_CHECKING:
    from networkx import DiGraph

_log = logging.getLogger("rlnn")


def build_graph(
    calls: Iterable[ModelCall], verbose: bool = False, graph_path: Location | None = None
) -> DiGraph[str]:
    """The graph of `calls`, which is also attached to each of them.

    A node is a call's name, with the call as its `object`. An edge carries its `keys`. An input
    that no call gives is one of the graph's `dataset_keys`. `verbose` logs the edges, and
    `graph_path` gets a picture.
    """
    require_extra("train", "networkx")
    import networkx

    calls = list(calls)
    if strangers := [call for call in calls if not isinstance(call, ModelCall)]:
        raise GraphError(f"calls must hold only ModelCalls, got {strangers[0]!r:.60}")
    if repeated := [name for name, n in Counter(call.name for call in calls).items() if n > 1]:
        raise GraphError(f"more than one call is named {', '.join(repeated)}")
    graph: DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from((call.name, {"object": call}) for call in calls)
    producers, consumers = _producers(calls), defaultdict(list)
    for call in calls:
        for key in dict.fromkeys(call.input_keys):
            consumers[key].append(call.model_name)
            if key in producers:
                graph.add_edge(producers[key].name, call.name)
                graph.edges[producers[key].name, call.name].setdefault("keys", []).append(key)
    if not networkx.is_directed_acyclic_graph(graph):
        cycle = [_described(graph, *edge[:2]) for edge in networkx.find_cycle(graph)]
        raise GraphError(f"the calls form a cycle: {'; '.join(cycle)}")
    graph.graph["data_producers"] = {key: call.model_name for key, call in producers.items()}
    graph.graph["data_consumers"] = dict(consumers)
    graph.graph["dataset_keys"] = [key for key in consumers if key not in producers]
    for call in calls:
        call._G = graph
    for edge in graph.edges if verbose else ():
        _log.warning(_described(graph, *edge))
    if graph_path is not None:
        require_extra("train", "matplotlib")
        from rlnn_core.dataflow.drawing import draw

        draw(graph, Path(graph_path))
    return graph


def _producers(calls: list[ModelCall]) -> dict[str, ModelCall]:
    producers: dict[str, ModelCall] = {}
    for call in calls:
        for key in call.output_keys:
            if producers.setdefault(key, call) is not call:
                raise GraphError(f"{producers[key].name} and {call.name} both give the key {key!r}")
    return producers


def _described(graph: DiGraph[str], producer: str, consumer: str) -> str:
    return f"{producer} gives {', '.join(graph.edges[producer, consumer]['keys'])} to {consumer}"
