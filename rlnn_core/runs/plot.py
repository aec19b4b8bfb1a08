"""Learning curves, as a PNG."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlnn_core.arguments import checks
from rlnn_core.arrays import HostArray
from rlnn_core.config.run import RunConfig
from rlnn_core.errors import ArgumentValueError, RunFolderError, suggestion
from rlnn_core.runs.interquartile import summarised
from rlnn_core.runs.log import read_log
from rlnn_core.runs.run_folder import CONFIG, LOG, RunFolder
from rlnn_core.runs.terminal import printable
from rlnn_core.storage.files import replace_file

_USUAL_METRICS = ("recent_return", "reward_mean", "accuracy", "kl", "loss")
_INCIDENTAL = {"seed", "run_name", "output_dir", "save_steps", "eval_steps"} | (
    {setting.name for setting in fields(RunConfig)} - {"backend"}
)
_FORMATS = ("png", "svg", "pdf")
_COLUMNS = 2
_MOST_POINTS = 400
_LABEL_SETTINGS = 3


class _Curve(NamedTuple):
    settings: dict[str, object]
    steps: HostArray
    values: HostArray


@rc_context({"text.parse_math": False})  # A `$` in a setting is text.
def plot(folders: Sequence[Path], out: Path, metric: str | None) -> None:
    """A panel for each algorithm and task. Runs that differ only in seed share one curve."""
    if (kind := out.suffix[1:].lower()) not in _FORMATS:
        raise ArgumentValueError(f"--out must be a file that ends in .png, .svg or .pdf, got {out}")
    panels = defaultdict(list)
    for folder in (run for given in folders for run in _runs_in(given)):
        algorithm, config = RunFolder(folder).config()
        settings = {name: x for name, x in asdict(config).items() if name not in _INCIDENTAL}
        name, steps, values = _series(folder / LOG, metric)
        task = f" on {settings['env']}" if "env" in settings else ""
        panels[f"{algorithm.upper()}{task}", name].append(_Curve(settings, steps, values))
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(5.5 * columns, 3.6 * rows), layout="constrained")
    for place, ((title, name), curves) in enumerate(panels.items(), 1):
        labels = {"title": printable(title), "xlabel": "steps", "ylabel": printable(name)}
        axes = figure.add_subplot(rows, columns, place, **labels)
        _draw(axes, curves)
    replace_file(out, lambda partial: figure.savefig(partial, format=kind, dpi=110))


def _runs_in(folder: Path) -> list[Path]:
    """A run itself, or the runs of a sweep."""
    inside = sorted(path.parent for path in folder.glob(f"*/{LOG}"))
    return [folder] if (folder / CONFIG).exists() else inside or [folder]


def _series(log: Path, metric: str | None) -> tuple[str, HostArray, HostArray]:
    records = read_log(log)
    known = dict.fromkeys(k for record in records for k, x in record.items() if checks.is_number(x))
    named = {name for record in records for name in record}
    name = metric or next((usual for usual in _USUAL_METRICS if usual in named), _USUAL_METRICS[0])
    if name not in known:
        hint = f"; {suggestion(name, known)}" if known else ""
        raise RunFolderError(f"{log} has no values of {name!r}{hint}")
    points = [
        (record["steps"], record[name]) for record in records if checks.is_number(record.get(name))
    ]
    steps, values = np.array(points, float).T
    return name, steps, values


def _draw(axes: Axes, curves: Sequence[_Curve]) -> None:
    first = curves[0].settings
    varied = [name for name in first if any(c.settings[name] != first[name] for c in curves)]
    groups = defaultdict(list)
    for curve in curves:
        groups[tuple(f"{name}={curve.settings[name]}" for name in varied)].append(curve)
    for words, group in groups.items():
        steps = np.unique(np.concatenate([curve.steps for curve in group]))
        if len(group) > 1 and len(steps) > _MOST_POINTS:
            steps = np.linspace(steps[0], steps[-1], _MOST_POINTS)
        table = [np.interp(steps, c.steps, c.values, left=np.nan, right=np.nan) for c in group]
        label = ", ".join(words[:_LABEL_SETTINGS]) or str(group[0].settings["backend"])
        label += f" (IQM of {len(group)} runs, 95% interval)" * (len(group) > 1)
        marker = "o" if len(steps) == 1 else ""
        middle, low, high = summarised(np.array(table))
        (line,) = axes.plot(steps, middle, label=printable(label), marker=marker)
        axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
