"""Proves a backend, or finds the bug in your own function, against a float64 oracle."""

from rlnn_core.errors import require_extra as _require_extra

_require_extra("conformance", "hypothesis")

from rlnn_conformance.foreign.function_checks import check_function
from rlnn_conformance.running.backend_checks import check_backend
from rlnn_conformance.running.network_checks import check_network
from rlnn_conformance.running.pytest_checks import parametrize_with_checks
from rlnn_conformance.running.replay import reproduce
from rlnn_conformance.running.report import Finding, Report, Result

__all__ = [
    "Finding",
    "Report",
    "Result",
    "check_backend",
    "check_function",
    "check_network",
    "parametrize_with_checks",
    "reproduce",
]
