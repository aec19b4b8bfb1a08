"""What only a real CUDA device can show, beyond the conformance suite."""

import json
import os
import shutil
from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from small_learners import CONFIGS, fixed_batches, gap, make
from tiny_models import grpo, write_model

import rlnn_core
import rlnn_jax
import rlnn_torch
from rlnn_conformance.inputs.strategies import UniformDraw
from rlnn_conformance.running.backend import find, subject_of
from rlnn_conformance.specs import SPECS
from rlnn_core.cli.main import main

STORED = Path(__file__).parents[1] / "stored"
DEVICE = os.environ.get("DEVICE", "cuda")


@pytest.fixture(params=["torch", "jax"])
def rl(request):
    return import_module(f"rlnn_{request.param}")


def on_device(*arrays):
    return [torch.from_numpy(x).to(DEVICE) for x in arrays]


def distance(got, expected):
    got, expected = (np.asarray(x, float) for x in (got, expected))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def steps(shape):
    rng = np.random.default_rng(0)
    return [*rng.standard_normal((3, *shape), "f"), *(rng.random((2, *shape)) < 0.002)]


def estimate(rewards, values, next_values, terminated, truncated, **options):
    return rlnn_core.gae(
        rewards, values, next_values, terminated=terminated, truncated=truncated, **options
    )


@pytest.mark.parametrize("name", [k for k, x in SPECS.items() if "state" not in x.traits])
def test_no_function_waits_for_the_device(name):
    subject, draw = subject_of(find("torch"), SPECS[name]), UniformDraw(np.random.default_rng(0))
    for _ in range(8):
        case = subject.native(subject.draw(draw))
        case = {k: x.to(DEVICE) if torch.is_tensor(x) else x for k, x in case.items()}
        if name in ("linear_log_probs", "linear_policy_loss"):
            case.pop("mask", None)  # Packing is its one wait.
        variables = [case[k].requires_grad_() for k in subject.variables(case)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = subject.call(case)
            if variables:
                sum(x.sum() for x in outputs if x.requires_grad).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(x.is_cuda for x in outputs)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 20_001), -1), ((70_000, 3), 1), ((5000, 33), 0), ((3, 2500, 7), -2), ((1, 1), 0)],
)
@pytest.mark.parametrize("masked", [False, True])
def test_long_and_wide_scans_match_the_cpu(rl, shape, axis, masked):
    arrays, place = steps(shape), rl.ENGINE.runtime(DEVICE).asarray
    mask = np.random.default_rng(1).random(shape) < 0.9 if masked else None
    wide = [x.astype(float) for x in arrays]
    expected = estimate(*wide, mask=mask, axis=axis)
    got = estimate(*map(place, arrays), mask=place(mask) if masked else None, axis=axis)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(rl.ENGINE.to_numpy(ours), theirs, atol=3e-5)


def test_gae_replays_in_a_cuda_graph():
    tensors, graph = on_device(*steps((8, 300))), torch.cuda.CUDAGraph()
    estimate(*tensors)
    with torch.cuda.graph(graph):
        recorded = estimate(*tensors)
    tensors[0] += 1
    graph.replay()
    torch.testing.assert_close(recorded, estimate(*tensors))


def scores_and_gradients(rl, dtype, layer, ids, mask, **options):
    def total(hidden, weight, bias):
        scores = rlnn_core.linear_log_probs(hidden, weight, *fixed, bias=bias, **options)
        return (scores.log_probs + 0.1 * scores.entropy).sum(), scores

    fixed = [rl.ENGINE.runtime(DEVICE).asarray(x) for x in (ids, mask)]
    if rl is rlnn_jax:
        leaves = [jnp.asarray(x, dtype) for x in layer]
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            gradients, scores = jax.grad(total, (0, 1, 2), has_aux=True)(*leaves)
    else:
        leaves = [x.to(getattr(torch, dtype)).requires_grad_() for x in on_device(*layer)]
        value, scores = total(*leaves)
        gradients = torch.autograd.grad(value, leaves)
    return [rl.ENGINE.to_numpy(x) for x in (*scores, *gradients)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("confidence", [0.0, 0.25], ids=["unsure", "confident"])
def test_scores_of_a_large_vocabulary_match_float64(rl, dtype, confidence):
    tokens, features, vocabulary = 450 if DEVICE == "cpu" else 4500, 64, 50_257
    rng = np.random.default_rng(0)
    weight, ids = rng.normal(size=(vocabulary, features)), rng.integers(vocabulary, size=tokens)
    hidden = rng.normal(size=(tokens, features)) / 8 + confidence * weight[ids]
    exact = [torch.tensor(x).bfloat16().double() for x in (hidden, weight, weight[:, 0])]
    mask = rng.random(tokens) < 0.95
    layer, options = [x.numpy() for x in exact], {"temperature": 0.7, "entropy": True}
    got = scores_and_gradients(rl, dtype, layer, ids, mask, **options)

    leaves = [x.requires_grad_() for x in on_device(*layer)]
    chosen, counted = on_device(ids, mask)
    table = (torch.nn.functional.linear(*leaves) / 0.7).log_softmax(-1) * counted[:, None]
    scores = table.gather(1, chosen[:, None])[:, 0], -(table.exp() * table).sum(-1)
    gradients = torch.autograd.grad((scores[0] + 0.1 * scores[1]).sum(), leaves)
    expected = [x.numpy(force=True) for x in (*scores, *gradients)]
    for ours, theirs in zip(got[:2], expected[:2], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    # bfloat16 has 8 bits, and a gradient is rounded up to three times.
    limit = 2**-7 if dtype == "bfloat16" else 1e-4
    assert max(map(distance, got[2:], expected[2:])) < limit


@pytest.mark.parametrize("name", CONFIGS)
def test_a_learner_updates_as_on_the_cpu(rl, name):
    here, there = (make(rl, name, device=device) for device in ("cpu", DEVICE))
    with jax.default_matmul_precision("highest"):
        for batch in fixed_batches(name, CONFIGS[name], 3):
            here.update(batch)
            there.update(batch)
    assert gap(there, make(rlnn_torch, name)) > 0
    assert gap(here, there) < 1e-4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/*")), ids=lambda x: x.name)
def test_a_run_from_the_cpu_goes_on_here_and_back(rl, stored, model, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    config, summary = run / "config.resolved.json", run / "summary.json"
    config.write_text(config.read_text().replace("RUN", str(run)).replace("MODEL", model))
    done = json.loads(summary.read_text())["steps"]
    for times, backend, device in [(2, rl.ENGINE.name, DEVICE), (3, "torch", "cpu")]:
        place = ["--backend", backend, "--device", device]
        assert main(["resume", str(run), "--steps", str(times * done), *place]) == 0
        assert json.loads(summary.read_text())["steps"] == times * done


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grpo_learns(rl, model, dtype):
    agent = grpo(rl, model, {"dtype": dtype, "device": DEVICE, "num_generations": 8})
    before = agent.evaluate()
    assert agent.learn(12).evaluate() > before + 2
