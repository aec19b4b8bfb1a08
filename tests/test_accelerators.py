"""What can be known of the GPU paths without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from small_learners import make

import rlnn_torch as rl
from rlnn_conformance.backend import find, subject_of
from rlnn_conformance.specs import SPECS
from rlnn_conformance.strategies import UniformDraw
from rlnn_core.cli.main import main

INTERPRETED = """
import sys
import numpy as np, torch
import rlnn_torch as rl
from rlnn_conformance import check_backend
from rlnn_conformance.oracle import advantages
from rlnn_torch.triton_kernels import launch, scans

launched, start = set(), launch.over_rows
launch.over_rows = lambda kernel, *rest: (launched.add(kernel), start(kernel, *rest))
scans._LONGEST_BLOCK = 16  # So that short rows span several blocks.
select = ["gae.*oracle", "gae.*nan*", "gae.long*"]
select += ["*.scan_kernel*", "*.sliced*", "linear_log_probs.*oracle"]
report = check_backend("torch", select=select, examples=6)
assert report.ok, report
assert len(launched) == 4, launched
"""

COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from rlnn_torch.triton_kernels import scans, vocabulary

kinds = dict.fromkeys(["length", "stride", "first", "width"], "i32")
kinds |= dict.fromkeys(["gamma", "trace", "scale"], "fp32")
kinds |= {"terminated": "*i1", "truncated": "*i1", "token_ids": "*i64", "slopes": "*bf16"}
for kernel in (scans._scan_rows, scans._gae_rows, vocabulary._absorb_rows, vocabulary._slope_rows):
    for absent in ([], ["bias", "floors"]):
        fixed = {"BLOCK": 256} | {name: None for name in absent if name in kernel.arg_names}
        signature = {name: kinds.get(name, "*fp32") for name in kernel.arg_names}
        signature |= dict.fromkeys(fixed, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, fixed)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""

BROKEN = """
import pytest, torch
import rlnn_torch as rl
from rlnn_torch.triton_kernels import launch

def fail(*arguments):
    raise RuntimeError("no C compiler")

launch.over_rows, ones = fail, torch.ones(3)
with pytest.warns(RuntimeWarning, match="RLNN_TRITON=0.*no C compiler") as caught:
    for _ in range(2):
        got = rl.gae(ones, ones, ones, terminated=ones < 0, gamma=1.0, lam=1.0).advantages
        assert got.tolist() == [3, 2, 1]
assert len(caught) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
@pytest.mark.parametrize(
    ("script", "interpret"),
    [(INTERPRETED, "1"), (COMPILED, "0"), (BROKEN, "1")],
    ids=["conform", "compile", "fall back"],
)
def test_the_triton_kernels(script, interpret, tmp_path):
    variables = {
        "RLNN_TRITON": "1",
        "TRITON_INTERPRET": interpret,
        "TRITON_CACHE_DIR": str(tmp_path),
    }
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("name", [k for k, x in SPECS.items() if "state" not in x.traits])
def test_no_function_reads_a_value_or_leaves_its_device(name):
    """A tensor on the meta device has no values, so any wait or copy to the host raises."""
    subject, draw = subject_of(find("torch"), SPECS[name]), UniformDraw(np.random.default_rng(0))
    for _ in range(8):
        case = subject.native(subject.draw(draw))
        case = {k: x.to("meta") if torch.is_tensor(x) else x for k, x in case.items()}
        variables = [case[k].requires_grad_() for k in subject.variables(case)]
        outputs = subject.call(case)
        assert all(x.is_meta for x in outputs)
        if variables:
            sum(x.sum() for x in outputs if x.requires_grad).backward()
            assert variables[0].grad.is_meta


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_a_replay_learner_reads_only_actions_between_records(name, monkeypatch):
    agent, reads, to_numpy = (
        make(rl, name, settings={"log_steps": 1000, "train_every": 1}),
        [],
        rl.ENGINE.to_numpy,
    )
    monkeypatch.setattr(rl.ENGINE, "to_numpy", lambda x: reads.append(x.ndim) or to_numpy(x))
    agent.learn(128)
    assert agent.updates > 1
    assert reads == sorted(reads, key=lambda ndim: ndim == 0)


def test_conform_takes_a_device(capsys):
    assert main(["conform", "jax", "--select", "whiten.*oracle", "--device", "cpu"]) == 0
    assert main(["conform", "torch", "--device", "tpu"]) == 2
    assert "device 'tpu' is not present" in capsys.readouterr().err
