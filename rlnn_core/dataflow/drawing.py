"""A graph as a picture, in layers by longest path."""

from __future__ import annotations

from pathlib import Path

import networkx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rlnn_core.dataflow.calls import ModelCall
from rlnn_core.storage.files import replace_file

_COLOURS = {
    "generate": "#cfe8cf",
    "inference": "#d3e3f5",
    "train_step": "#f8dcc4",
    "evaluate": "#e6dcf0",
}
_COLUMN_INCHES, _ROW_INCHES, _KEYS_A_LINE = 2.7, 1.9, 3


def draw(graph: networkx.DiGraph[str], path: Path) -> None:
    """Keys are written in the boxes, since on the edges they would collide."""
    layers = list(networkx.topological_generations(graph)) or [[]]
    places: dict[str, tuple[float, float]] = {}
    for depth, layer in enumerate(layers):
        layer.sort(key=lambda name: _under_parents(graph, name, places))
        places |= {name: (i - (len(layer) - 1) / 2, -depth) for i, name in enumerate(layer)}
    width = max(1, *map(len, layers))
    figure = Figure(figsize=(width * _COLUMN_INCHES + 1, len(layers) * _ROW_INCHES), dpi=110)
    across, down = (-width / 2 - 0.2, width / 2 + 0.2), (0.5 - len(layers), 0.5)
    axes = figure.add_axes((0, 0, 1, 1), xlim=across, ylim=down)
    axes.set_axis_off()
    boxes = {name: _box(axes, graph.nodes[name]["object"], place) for name, place in places.items()}
    figure.draw_without_rendering()  # The boxes need their sizes before arrows can end at them.
    for producer, consumer in graph.edges:
        (x, y), (to_x, to_y) = places[producer], places[consumer]
        bend = 0.0 if y - to_y == 1 else 0.22 if to_x < x or (to_x == x and x <= 0) else -0.22
        arrow: dict[str, object] = {
            "arrowstyle": "-|>",
            "color": "#555555",
            "connectionstyle": f"arc3,rad={bend}",
        }
        arrow |= {"patchA": boxes[producer], "patchB": boxes[consumer]}
        axes.annotate("", (to_x, to_y), (x, y), arrowprops=arrow, zorder=1)
    replace_file(path, lambda partial: figure.savefig(partial, format="png"))


def _under_parents(
    graph: networkx.DiGraph[str], name: str, places: dict[str, tuple[float, float]]
) -> float:
    above = [places[parent][0] for parent in graph.predecessors(name)]
    return sum(above) / max(1, len(above))


def _box(axes: Axes, call: ModelCall, place: tuple[float, float]) -> Patch | None:
    kind = call.interface_type.value
    lines = [call.name, f"{call.model_name} · {kind}"]
    for side, keys in (("in", list(call.input_keys)), ("out", list(call.output_keys))):
        for start in range(0, len(keys), _KEYS_A_LINE):
            lines.append(f"{side}: " * (start == 0) + ", ".join(keys[start : start + _KEYS_A_LINE]))
    style = {"boxstyle": "round,pad=0.5", "facecolor": _COLOURS[kind], "edgecolor": "#555555"}
    text = axes.text(
        *place, "\n".join(lines), ha="center", va="center", size=8, bbox=style, parse_math=False
    )
    return text.get_bbox_patch()
