"""Training: what a runtime must do, and modules with their optimiser."""

from rlnn_core.runtime.contract import Adam, Optimizer, Runtime

__all__ = ["Adam", "Optimizer", "Runtime"]
