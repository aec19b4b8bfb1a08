"""Checking someone's own implementation of a network protocol."""

from collections.abc import Callable
from typing import Any

from rlnn_conformance.properties.network_roles import ROLES
from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import BackendLike, find, network_checks
from rlnn_conformance.running.report import Report
from rlnn_core.arguments import checks


def check_network(
    make: Callable[..., Any],
    protocol: str,
    *,
    engine: BackendLike,
    examples: int = runner.DEFAULT_EXAMPLES,
    seed: int = 0,
) -> Report:
    """Hold a class to one of the five network protocols, such as `"QFunction"`.

    It is made as rlnn's class of that name is: `make(*modules, learning_rate=, adam=)`, with
    `discrete=` for an `ActorCritic`. A `StochasticPolicy` must also take `noise=`.
    """
    checks.choice("protocol", protocol, tuple(ROLES))
    checks.whole_number("examples", examples, least=1)
    checks.whole_number("seed", seed)
    found = network_checks(find(engine).engine, protocol, make)
    results = tuple(runner.judge(check, examples, seed) for check in found)
    subject = f"{getattr(make, '__name__', make)} as {protocol}"
    return runner.concluded(Report(subject, results, examples, seed), found)
