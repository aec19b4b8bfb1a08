import pytest

from rlnn_conformance import parametrize_with_checks
from rlnn_conformance.running.runner import DEFAULT_EXAMPLES
from rlnn_core import RlnnError

SHIPPED = ["numpy", "torch", "jax", "mlx"]
# Torch and MLX still meet a large input of every function, and so try the shared maths for all.
QUICK_EXAMPLES = {"numpy": 2, "torch": 4, "jax": 2, "mlx": 4}
CENTRAL = ("gae", "policy_loss", "group_advantages", "engine", "runtime", "memory")


def mostly_compiles(name):
    """A quick run takes such a check only for the central functions."""
    backend, _, check = name.partition("-")
    subject, _, promise = check.rpartition(".")
    if backend == "jax":
        return subject not in CENTRAL and not promise.endswith("match_oracle")
    return subject not in CENTRAL and promise == "compiled_equals_eager"


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help=f"repeatable (default: {SHIPPED})")
    parser.addoption("--examples", type=int, default=DEFAULT_EXAMPLES)
    parser.addoption("--quick", action="store_true", help=f"examples: {QUICK_EXAMPLES}")
    parser.addoption("--seed", type=int, default=0)
    parser.addoption("--generate-code", action="store_true")


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    settings = {name: option(name) for name in ("examples", "seed", "generate_code")}
    parameters = []
    for backend in option("backend") or SHIPPED:
        if option("quick"):
            settings["examples"] = QUICK_EXAMPLES.get(backend, 4)
        try:
            _, checks = parametrize_with_checks(backend, **settings).args
        except RlnnError as error:
            pytest.fail(str(error), pytrace=False)
        # What each shipped engine cannot take is pinned by a test of its own, so it is left out.
        parameters += [
            check._replace(marks=[*check.marks, pytest.mark.xdist_group(backend)])
            for check in checks
            if option("backend") or not check.marks
            if not (option("quick") and mostly_compiles(check.id))
        ]
    metafunc.parametrize("check", parameters)
