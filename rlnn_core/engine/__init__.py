"""Arrays: what an engine must do, which engines exist, and the kernels that they share."""

from rlnn_core.engine.contract import BaseEngine, Engine

__all__ = ["BaseEngine", "Engine"]
