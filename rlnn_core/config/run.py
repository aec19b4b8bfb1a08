"""The settings that every run has, whatever it trains."""

from dataclasses import dataclass, fields
from typing import Literal

from rlnn_core.config.settings import COUNT, Settings, within


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    backend: str | None = None
    """`torch`, `jax` or `mlx`, for the command line. None is the best one installed."""
    device: str | None = None
    """Where the command line trains. None is the best device present."""
    keep_checkpoints: int = within(2, COUNT)
    """How many of a run's latest checkpoints stay on disk."""
    tensorboard: bool = False
    """Whether a run also writes TensorBoard's events."""
    trackers: tuple[Literal["wandb", "trackio"], ...] = ()
    """Where else a run sends its log: Weights & Biases, or trackio."""
    tracker_project: str = "rlnn"
    """The project that the `trackers` file the run under."""
    callbacks: tuple[str, ...] = ()
    """Functions of the learner and its latest record, each as `module:function`."""


RUN_SETTINGS = tuple(setting.name for setting in fields(RunConfig))
