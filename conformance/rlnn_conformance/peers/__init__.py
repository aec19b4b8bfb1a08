"""Audits another library: its real functions, through small adapters, against the oracle."""

from rlnn_conformance.peers.auditing import adapted, audit
from rlnn_conformance.peers.outcomes import Audit, Outcome

__all__ = ["Audit", "Outcome", "adapted", "audit"]
