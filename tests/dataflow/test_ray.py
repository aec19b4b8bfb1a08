import sys

import pytest
from isolated import run_isolated


@pytest.mark.slow
def test_every_backend_gives_its_local_results_on_ray(tiny, tmp_path):
    output = run_isolated(sys.executable, "-m", "on_ray", tiny(), "backends", cwd=tmp_path)
    assert output.count(" agrees") == 3


@pytest.mark.slow
def test_on_ray(tiny, tmp_path):
    output = run_isolated(sys.executable, "-m", "on_ray", tiny(), cwd=tmp_path)
    for words in (
        "same results and overlap",
        "only loopback",
        "a fixed replica restarts",
        "a trained replica's death is an error",
        "The last good checkpoint is ray/checkpoint-4",
        "a killed run resumes to the same losses",
    ):
        assert words in output
