"""A type checker sees the framework's own array type come out of the API."""

import subprocess
import sys

import pytest
from folders import ROOT

PROGRAM = """
from typing import assert_type

import jax
import mlx.core as mx
import torch

import rlnn_jax
import rlnn_mlx
import rlnn_torch
from rlnn_core import TensorData
""" + "".join(
    f"""
def with_{number}(x: {kind}) -> None:
    assert_type({rl}.gae(x, x, x, terminated=x).advantages, {kind})
    assert_type({rl}.GAE()({rl}.Trajectory(x, values=x)).returns, {kind})
    assert_type({rl}.ClippedPolicyLoss()(x, x, x).value, {kind})
    assert_type({rl}.group_advantages(x), {kind})
    assert_type({rl}.linear_log_probs(x, x, x, entropy=True).entropy, {kind})
    assert_type({rl}.Categorical(x).log_prob(x), {kind})
"""
    for number, (rl, kind) in enumerate(
        [
            ("rlnn_torch", "torch.Tensor"),
            ("rlnn_jax", "jax.Array"),
            ("rlnn_mlx", "mx.array"),
            ("rlnn_torch", "TensorData"),
        ]
    )
)


@pytest.mark.parametrize(
    "checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=lambda x: x[0]
)
@pytest.mark.slow
def test_native_types_come_through(checker, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM + "rlnn_torch.whiten(torch.ones(1), ddof='one')\n")
    done = subprocess.run(
        [sys.executable, "-m", *checker, tmp_path / "program.py"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    errors = [line for line in done.stdout.splitlines() if "error:" in line]
    assert len(errors) == 1, done.stdout + done.stderr
    assert "ddof" in errors[0]
