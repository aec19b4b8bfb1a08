"""How far from the oracle a right answer may be.

A formula's tolerance is the radius that the oracle's ball arithmetic derives from `rounding`.
"""

import math

import numpy as np

from rlnn_conformance.oracle.balls import Rounding
from rlnn_conformance.oracle.tables import Table

# A program may take a few operations where the oracle takes one.
_EPSILONS_PER_OPERATION = 2
# Roundings allowed to a formula before its reduction. MLX's exp alone takes 8.
_ROUNDINGS = 32

DIFFERENCE_STEP = 2.0**-20


def _limits(dtype: str) -> "np.finfo[np.floating]":
    """Of the dtype that inputs of `dtype` are computed in, which is at least float32."""
    return np.finfo("float64" if dtype == "float64" else "float32")


def rounding(dtype: str) -> Rounding:
    limits = _limits(dtype)
    return Rounding(_EPSILONS_PER_OPERATION * float(limits.eps), float(limits.smallest_normal))


def allowance(expected: Table, dtype: str, length: int) -> float:
    """Where there is no radius: the error after a reduction of `length` terms of ordinary size."""
    finite = np.abs(expected[np.isfinite(expected)])
    scale = max(1.0, float(finite.max(initial=0.0)))
    return float(_limits(dtype).eps) * (_ROUNDINGS + 4 * math.sqrt(length)) * scale


def gradient_allowance(expected: Table, length: int) -> float:
    """A gradient is a product of several rounded factors, and then a sum over the outputs."""
    return 4 * allowance(expected, "float32", length)
