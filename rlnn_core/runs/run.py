"""Starting, resuming, scoring and exporting a run."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from rlnn_core.config.references import find_function
from rlnn_core.config.run import RunConfig
from rlnn_core.errors import CheckpointError, ConfigError, require_extra
from rlnn_core.learner import Callback, Record
from rlnn_core.memory_limit import share_gpus
from rlnn_core.ranks import is_follower, launcher
from rlnn_core.runs import hardware, trust
from rlnn_core.runs.algorithms import ALGORITHMS
from rlnn_core.runs.job import C, Job, L, RunLearner
from rlnn_core.runs.loop import Loop
from rlnn_core.runs.run_folder import SUMMARY, RunFolder, require_unused
from rlnn_core.runs.terminal import TERMINAL
from rlnn_core.storage.checkpoint import open_checkpoint

_log = logging.getLogger("rlnn")


def train(algorithm: str, config: RunConfig, out: Path | None) -> int:
    """Returns the exit status. Nothing is written until all that can be checked has been."""
    if out is not None:
        require_unused(out)
    job, callbacks = _job(algorithm, config), _callbacks(config)
    if out is None and (out := job.default_folder()) is not None:
        require_unused(out)
    with closing(_build(job)) as learner:
        name = f"{algorithm}-{job.task}"
        folder = learner.runtime.ranks.first(lambda: RunFolder.create(out, name, job.resolved()))
        with _locked(folder):
            learner.runtime.ranks.first(lambda: trust.sign(folder))
            return Loop(job, learner, folder, callbacks, {}).run()


def resume(
    folder: RunFolder, algorithm: str, config: RunConfig, *, trust_code: bool = False
) -> int:
    """Go on from the latest checkpoint, or from the start if the run never reached one."""
    trusted = trust_code or trust.admit(folder, config, training=True)
    with _locked(folder):
        latest = _latest(folder)
        if latest is None and (folder.path / SUMMARY).exists():
            raise CheckpointError(f"{folder.path} holds no checkpoint to resume from")
        job, callbacks = _job(algorithm, config, latest), _callbacks(config)
        _, stored = folder.config()
        for name in job.identity:
            if getattr(job.config, name) != getattr(stored, name):
                raise ConfigError(f"{name} cannot change in {folder.path}; start a new run")
        if latest is None:
            _log.warning("%s has no checkpoint, so it starts again", folder.path)
        with closing(_build(job)) as learner:
            notes = {} if latest is None else _load(learner, folder, replay=True)
            if job.total < learner.steps and job.total != notes.get("total"):
                raise ConfigError(
                    f"--steps is the new total, and {folder.path} already has {learner.steps}"
                )
            if job.total <= learner.steps:
                _log.warning(
                    "%s already has %d %ss, and its settings ask for no more, so nothing is "
                    "trained; --steps sets a higher total",
                    *(folder.path, learner.steps, job.unit),
                )
            return Loop(job, learner, folder, callbacks, notes, trusted=trusted).run()


def evaluate(
    folder: RunFolder,
    algorithm: str,
    config: RunConfig,
    *,
    trust_code: bool = False,
    checkpoint: Path | None = None,
    video: Path | None = None,
) -> None:
    """Score `checkpoint`, by default the latest."""
    with _trained(folder, algorithm, config, trust_code, checkpoint) as (job, learner, source):
        if video is not None:
            if not hasattr(job, "video"):
                raise ConfigError(f"--video does not apply to {algorithm}")
            job.video = video
        print(f"{source}, with {job.config.backend} on {job.config.device}", file=TERMINAL.out)
        if (score := job.score(learner)) is None:
            raise ConfigError("this run skips evaluation; add eval_episodes=20, or another number")
        print(job.describe(score), file=TERMINAL.out)


def export(
    folder: RunFolder,
    algorithm: str,
    config: RunConfig,
    out: Path,
    *,
    trust_code: bool = False,
    checkpoint: Path | None = None,
) -> None:
    """Write a policy for deployment, whichever backend trained it."""
    if not hasattr(config, "env"):
        raise ConfigError(f"a {algorithm} run has no policy to export; its folder holds its model")
    config = replace(config, backend="torch", device="cpu")
    with _trained(folder, algorithm, config, trust_code, checkpoint) as (_, learner, source):
        learner.export(out)  # type: ignore[attr-defined]
        print(f"{out}, from {source}", file=TERMINAL.out)


@contextmanager
def _trained(
    folder: RunFolder, algorithm: str, config: RunConfig, trust_code: bool, checkpoint: Path | None
) -> Iterator[tuple[Job[RunConfig, RunLearner], RunLearner, Path]]:
    if not trust_code:
        trust.admit(folder, config, training=False)
    chosen = checkpoint or _latest(folder)
    job = _job(algorithm, config, chosen)
    for name in job.splitting:
        if getattr(config, name) != getattr(folder.config()[1], name):
            _log.warning("another %s holds out other data, which the run may have trained on", name)
    with closing(_build(job, training=False)) as learner:
        if checkpoint is not None:
            learner.load(checkpoint, replay=False)
        elif chosen is not None:
            _load(learner, folder, replay=False)
        elif not job.load_exported(learner, folder.path):
            raise CheckpointError(f"{folder.path} holds no checkpoint")
        yield job, learner, chosen or folder.path


def _job(
    algorithm: str, config: RunConfig, latest: Path | None = None
) -> Job[RunConfig, RunLearner]:
    if (launched := launcher()) is not None:
        if not hasattr(config, "data_parallel") or config.backend not in (None, launched[0]):
            raise ConfigError(
                "this launcher runs ppo, mrl and the learners of language models, with "
                f"--backend {launched[0]}"
            )
        config = replace(config, backend=launched[0], data_parallel=True)  # type: ignore[call-arg]
    job: Job[RunConfig, RunLearner] = pkgutil.resolve_name(ALGORITHMS[algorithm].job)(
        algorithm, config, {} if latest is None else open_checkpoint(latest).about
    )
    return job


def _locked(folder: RunFolder) -> AbstractContextManager[None]:
    return nullcontext() if is_follower() else folder.locked()


def _callbacks(config: RunConfig) -> list[Callback]:
    if config.tensorboard:
        require_extra("tensorboard", "tensorboardX")
    for tracker in config.trackers:
        require_extra(tracker, tracker)
    return [find_function("callbacks", reference) for reference in config.callbacks]


def _build(job: Job[C, L], *, training: bool = True) -> L:
    if getattr(job.config, "executor", None) == "ray":
        share_gpus()
    engine, device = hardware.choose(
        job.config.backend or job.preferred_backend(), job.config.device
    )
    job.config = replace(job.config, backend=engine.name, device=device)
    estimates = logging.getLogger("rlnn.memory")
    estimates.setLevel(logging.INFO if training else logging.ERROR)
    try:
        learner = job.build(engine, device, training=training)
    finally:
        estimates.setLevel(logging.NOTSET)
    learner._in_a_run = True
    if training and (advice := learner.runtime.advice()):
        _log.warning(advice)
    return learner


def _latest(folder: RunFolder) -> Path | None:
    """The newest checkpoint, refused now if it is foreign or too new."""
    if not (found := folder.checkpoints()):
        return None
    try:
        open_checkpoint(found[-1])
    except CheckpointError as error:
        raise _with_way_out(error, found) from error
    return found[-1]


def _load(learner: RunLearner, folder: RunFolder, *, replay: bool) -> Record:
    found = folder.checkpoints()
    try:
        return dict(learner.load(found[-1], replay=replay))
    except CheckpointError as error:
        try:
            open_checkpoint(found[-1]).require_whole()
        except CheckpointError:
            raise _with_way_out(error, found) from error
        raise  # The checkpoint is sound, and the settings do not fit it.


def _with_way_out(error: CheckpointError, found: list[Path]) -> CheckpointError:
    older = f". Move {found[-1]} away to use {found[-2].name} instead" if found[1:] else ""
    return CheckpointError(f"{error}{older}")
