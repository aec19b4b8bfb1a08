"""The settings that every run has, whatever it trains."""

from dataclasses import dataclass

from rlnn_core.config.settings import COUNT, Settings, within


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    backend: str | None = None
    device: str | None = None
    keep_checkpoints: int = within(2, COUNT)
    tensorboard: bool = False
    callbacks: tuple[str, ...] = ()
    """Functions of the learner and its latest record, each as `module:function`."""
