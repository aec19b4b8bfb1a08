"""What can be known of the GPU paths without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from small_learners import make

import rlnn_torch as rl
from rlnn_conformance.inputs.strategies import UniformDraw
from rlnn_conformance.running.backend import find, subject_of
from rlnn_conformance.specs import SPECS
from rlnn_core.cli.main import main

INTERPRETED = """
import sys
import numpy as np, torch
import rlnn_torch as rl
from rlnn_conformance import check_backend
from rlnn_conformance.running import real_inputs
from rlnn_torch.kernels.gpu import launch
from rlnn_torch.kernels.gpu import scans

real_inputs._LARGE_PER_EXAMPLE = 0  # The interpreter would take hours. `make test-gpu` has them.
launched, start = set(), launch.over_rows
launch.over_rows = lambda kernel, *rest: (launched.add(kernel), start(kernel, *rest))
scans._LONGEST_BLOCK = 16  # So that short rows span several blocks.
select = ["gae.*oracle", "gae.*nan*", "gae.long*"]
select += ["*.scan_kernel*", "*.sliced*", "linear_log_probs.*oracle", "linear_policy_loss.*oracle"]
report = check_backend("torch", select=select, examples=6)
assert report.ok, report
assert len(launched) == 4, launched
"""

COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from rlnn_torch.kernels.gpu import scans
from rlnn_torch.kernels.gpu import vocabulary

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

BFLOAT16 = """
import numpy as np, torch
import rlnn_jax, rlnn_torch
from rlnn_core.engine import vocabulary_slices
from rlnn_jax.kernels import vocabulary

narrowed, given_states = [], vocabulary_slices.given_states
vocabulary_slices.given_states = lambda *arguments: narrowed.append(1) or given_states(*arguments)
vocabulary._on_cpu = lambda: False
vocabulary_slices.ACCELERATOR_TILE = 1  # So that there are three slices.
rng = np.random.default_rng(0)
layer = [torch.tensor(rng.normal(size=x)).bfloat16().float().numpy() for x in [(5, 8), (600, 8)]]

def results(rl, dtype):
    engine = rl.ENGINE
    arrays = [engine.xp.astype(engine.from_numpy(x), getattr(engine.xp, dtype)) for x in layer]
    ids = engine.from_numpy(np.array([0, 255, 256, 400, 599]))

    def total(hidden, weight):
        scores = rl.linear_log_probs(hidden, weight, ids, temperature=0.7, entropy=True)
        return (scores.log_probs + scores.entropy).sum(), scores

    (_, scores), for_hidden = engine.value_and_grad(lambda x: total(x, arrays[1]), arrays[0])
    _, for_weight = engine.value_and_grad(lambda x: total(arrays[0], x), arrays[1])
    return [engine.to_numpy(x) for x in (*scores, for_hidden, for_weight)]

for rl in (rlnn_torch, rlnn_jax):
    narrowed.clear()
    wide = results(rl, "float32")
    assert not narrowed
    for ours, right, limit in zip(results(rl, "bfloat16"), wide, [1e-6, 1e-6, 2**-7, 2**-7]):
        assert np.linalg.norm(ours - right) < limit * np.linalg.norm(right)
    assert narrowed

def known_loss(dtype):
    hidden, weight = (torch.tensor(x).to(dtype).requires_grad_() for x in layer)
    bias, ids = torch.linspace(-1, 1, 600).requires_grad_(), torch.tensor([0, 255, 256, 400, 599])
    options = {"bias": bias, "temperature": 0.7}
    old = rlnn_torch.linear_log_probs(hidden, weight, ids, **options).detach() + 0.1
    loss = rlnn_torch.linear_policy_loss(hidden, weight, ids, old, torch.arange(5.0), **options)
    return loss.value.detach(), *torch.autograd.grad(loss.value, (hidden, weight, bias))

for ours, right in zip(known_loss(torch.bfloat16), known_loss(torch.float32)):
    assert (ours - right).norm() < 2**-7 * right.norm()

# Logits that tie to within rounding must not all fall below the floor.
torch.manual_seed(0)
hidden, weight = torch.randn(64, 256).bfloat16(), torch.randn(1, 256).bfloat16().repeat(40, 1)
weight[:, 0], ids = torch.arange(40) * 2e-7, torch.randint(40, (64,))
assert rlnn_torch.linear_log_probs(hidden, weight, ids, top_k=1, temperature=0.7).max() <= 0
"""

BROKEN = """
import pytest, torch
import rlnn_torch as rl
from rlnn_torch.kernels.gpu import launch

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
    [(INTERPRETED, "1"), (COMPILED, "0"), (BFLOAT16, "1"), (BROKEN, "1")],
    ids=["conform", "compile", "bfloat16", "fall back"],
)
@pytest.mark.slow
def test_the_triton_kernels(script, interpret):
    variables = {"RLNN_TRITON": "1", "TRITON_INTERPRET": interpret}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
@pytest.mark.parametrize(
    ("capability", "hip", "version", "widens"),
    [
        ((9, 0), None, "2.11.0", True),
        ((7, 5), None, "2.11.0", False),
        ((9, 0), "6.4", "2.11.0", False),
        ((9, 0), None, "2.7.1", False),
    ],
)
def test_bfloat16_products_need_a_recent_gpu(capability, hip, version, widens, monkeypatch):
    from rlnn_torch.kernels.gpu.vocabulary import _products_can_widen

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert _products_can_widen.__wrapped__(torch.device("cuda")) is widens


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
