import pytest

from rlnn_conformance import parametrize_with_checks
from rlnn_conformance.running.runner import DEFAULT_EXAMPLES
from rlnn_core import RlnnError

SHIPPED = ["numpy", "torch", "jax", "mlx"]
# Torch and MLX still meet a large input of every function, and so try the shared maths for all.
QUICK_EXAMPLES = {"numpy": 2, "torch": 4, "jax": 2, "mlx": 4}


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
        ]
    metafunc.parametrize("check", parameters)
