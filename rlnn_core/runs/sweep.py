"""Several runs that differ in their seed or their settings, each in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlnn_core.config.run import RunConfig
from rlnn_core.config.sources import apply_overrides
from rlnn_core.errors import ConfigError
from rlnn_core.runs.interquartile import summarised
from rlnn_core.runs.run_folder import CONFIG, FORMAT_VERSION, SUMMARY
from rlnn_core.runs.signals import stopping_gently
from rlnn_core.runs.terminal import TERMINAL
from rlnn_core.storage.files import replace_json, writing

MOST_RUNS = 10_000
_LONGEST_NAME = 120
_RLNN = (sys.executable, "-m", "rlnn_core.cli")


class Trial(NamedTuple):
    name: str
    group: str
    """Its settings of the grid, which its other seeds share."""
    config: RunConfig


def trials(base: RunConfig, grid: Mapping[str, Sequence[str]], seeds: Sequence[int]) -> list[Trial]:
    """Every combination, checked before any is run."""
    if (count := prod(map(len, grid.values())) * len(seeds)) > MOST_RUNS:
        raise ConfigError(f"this sweep has {count:,} runs, and the most is {MOST_RUNS:,}")
    found: dict[str, Trial] = {}
    for number, values in enumerate(product(*grid.values()), 1):
        words = [f"{key}={value}" for key, value in zip(grid, values, strict=True)]
        stem = re.sub(r"[^\w.=,+-]+", "_", ",".join(words))[:_LONGEST_NAME]
        for seed in seeds:
            name = f"{stem},seed={seed}".lstrip(",")
            name = f"{name},{number}" if name in found else name
            found[name] = Trial(
                name, " ".join(words), apply_overrides(base, [*words, f"seed={seed}"])
            )
    return list(found.values())


class Sweep:
    """Run again on the same folder, it skips the runs that have finished and resumes the rest."""

    def __init__(self, algorithm: str, planned: Sequence[Trial], out: Path, jobs: int) -> None:
        self._algorithm, self._trials, self._out, self._jobs = algorithm, planned, out, jobs
        self._running: set[subprocess.Popen[bytes]] = set()
        self._stopping = False

    def run(self) -> int:
        """Returns the exit status: the highest of the runs'."""
        self._write_settings()
        with stopping_gently(self._stop) as signals, ThreadPoolExecutor(self._jobs) as pool:
            statuses = list(pool.map(self._one, self._trials))
        if signals:
            print("rlnn: the same command goes on with this sweep", file=TERMINAL.err)
            return 128 + signals[0]
        self._report()
        return max(statuses)

    def _write_settings(self) -> None:
        if (self._out / CONFIG).exists():
            raise ConfigError(f"{self._out} is a run folder; choose another --out")
        wanted = {
            self._out / f"{trial.name}.json": json.loads(
                json.dumps({"format_version": FORMAT_VERSION, **asdict(trial.config)})
            )
            for trial in self._trials
        }
        with writing(self._out):
            self._out.mkdir(parents=True, exist_ok=True)
            for path, settings in wanted.items():
                began = (path.with_suffix("") / CONFIG).exists()
                if began and not (path.exists() and _agree(path, settings)):
                    raise ConfigError(
                        f"{path.with_suffix('')} has other settings; choose another --out"
                    )
        for path, settings in wanted.items():
            replace_json(path, settings)

    def _one(self, trial: Trial) -> int:
        folder = self._out / trial.name
        output = self._out / f"{trial.name}.log"
        if self._stopping or (folder / SUMMARY).exists():
            return 0
        settings = ("--config", f"{folder.absolute()}.json", "--out", folder.absolute())
        command = (
            ("resume", folder.absolute())
            if (folder / CONFIG).exists()
            else ("train", self._algorithm, *settings)
        )
        # Each framework would otherwise start a thread for every core, in every run.
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self._jobs))}
        shared = {**threads, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if self._jobs > 1 else {}
        with writing(output), output.open("ab") as file:
            process = subprocess.Popen(
                [*_RLNN, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={**shared, **os.environ},
                start_new_session=True,  # So that it gets each signal once, from `_stop`.
            )
        self._running.add(process)
        if self._stopping:
            process.terminate()
        status = process.wait()
        self._running.discard(process)
        last = output.read_text(errors="replace").strip().splitlines()[-1:]
        print(
            f"{trial.name}: {''.join(last)}" + f" (see {output})" * bool(status), file=TERMINAL.out
        )
        return status if status >= 0 else 1

    def _stop(self) -> None:
        self._stopping = True
        for process in list(self._running):
            process.send_signal(signal.SIGTERM)

    def _report(self) -> None:
        scores: dict[str, list[float]] = defaultdict(list)
        for trial in self._trials:
            if (summary := self._out / trial.name / SUMMARY).exists():
                score = json.loads(summary.read_bytes()).get("final_score")
                scores[trial.group] += [] if score is None else [score]
        for group, values in scores.items():
            if len(values) > 1:
                middle, low, high = summarised(np.array(values)[:, None])[:, 0]
                print(
                    f"{group or self._algorithm}: {middle:.4g} [{low:.4g}, {high:.4g}], the IQM "
                    f"of {len(values)} final scores with its 95% interval",
                    file=TERMINAL.out,
                )


def _agree(path: Path, settings: Mapping[str, object]) -> bool:
    """In every setting that the file has. A later release may have added some."""
    try:
        return all(settings.get(name) == x for name, x in json.loads(path.read_bytes()).items())
    except (ValueError, AttributeError):
        return False
