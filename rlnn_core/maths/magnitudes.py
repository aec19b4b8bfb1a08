"""Bringing values to a size whose squares neither overflow nor underflow."""

from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace

_USUAL = 2.0**20


def gain_for(xp: Namespace, size: Array) -> Array:
    """A factor that brings values of about this constant `size` near 1.

    It is exactly 1 for a usual size, so that those round as the plain formula does, and for 0.
    """
    # The factor must not be subnormal, which XLA takes for 0.
    most = 2.0**120 if size.dtype == xp.float32 else 2.0**1016
    size = xp.where(size > 0, size, 1.0)
    usual = xp.clip(size, 1 / _USUAL, _USUAL) == size
    return xp.where(usual, 1.0, 1.0 / xp.clip(size, 1 / most, most))


def row_gains(xp: Namespace, x: Array, least: float = 0.0) -> Array:
    """`gain_for` each line along a constant's last axis, taken to be `least` in size or more."""
    peaks = xp.max(xp.abs(x), axis=-1, keepdims=True)
    return gain_for(xp, peaks + least if least else peaks)
