"""What only saves time gives the results of the plain way."""

import pickle
from importlib import import_module
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from post_training import gap, gradient
from tiny_models import actor, grpo, write_model

from rlnn_core import Sampling
from rlnn_core.engine import vocabulary_slices
from rlnn_core.language.model import packing
from rlnn_core.language.model.forward import Sequences
from rlnn_core.language.sampling.turns import Speech, play

EAGER = pytest.mark.parametrize("backend", ["torch", "mlx"])


def backend_api(name):
    return import_module(f"rlnn_{name}")


@EAGER
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("mistral", "gemma2", "gpt2", "lfm2")),
    ],
)
def test_rows_that_replace_finished_ones_sample_the_same(backend, tiny, family):
    replica = actor(grpo(backend_api(backend), tiny(family))).replica
    rng, generate = np.random.default_rng(0), replica.generate
    prompts = [tuple(rng.integers(3, 16, rng.integers(1, 12)).tolist()) for _ in range(22)]
    uniform, sampling = rng.random((22, 14), np.float32), Sampling(14, (2,))
    together, sizes, advance = generate(prompts, sampling, uniform), [], generate.advance
    generate.advance = lambda ids, *rest: sizes.append(len(ids)) or advance(ids, *rest)
    generate.batch_size = 9
    in_turns = generate(prompts, sampling, uniform)
    lengths = list(map(len, in_turns.token_ids))
    assert (min(lengths) < 10, max(lengths), max(sizes)) == (True, 14, 9)
    assert in_turns.token_ids == together.token_ids
    (scored,) = replica.score(Sequences(prompts, in_turns.token_ids))
    for own, expected in zip(in_turns.log_probs, scored, strict=True):
        np.testing.assert_allclose(own, expected[: len(own)], atol=2e-4)
    endless = generate(prompts[:2], Sampling(80, ()), rng.random((2, 80), np.float32))
    (scored,) = replica.score(Sequences(prompts[:2], endless.token_ids))
    np.testing.assert_allclose(endless.log_probs, scored, atol=2e-4)  # Its cache grew twice.
    if family != "lfm2":  # A recurrent state is not joined.
        assert len(sizes) - 79 < sum(max(lengths[x : x + 9]) - 1 for x in (0, 9, 18))


def test_wide_layers_train_and_sample_as_without_onednn(tmp_path, monkeypatch):
    import torch

    from rlnn_torch.kernels import products

    folder = write_model(tmp_path, "qwen2", hidden_size=256, intermediate_size=512)
    settings, packs, pack = {"max_new_tokens": 20, "learning_rate": 1e-4}, [], products.packed
    monkeypatch.setattr(products, "packed", lambda *x: packs.append(1) or pack(*x))
    quick = grpo(backend_api("torch"), folder, settings)
    records = [quick.step(), quick.step()]
    assert len(packs) > 6 or not products._works()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    plain = grpo(backend_api("torch"), folder, settings)
    for record in records:
        expected = plain.step()
        for name in ("entropy", "reward_mean", "grad_norm"):
            assert record[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.parametrize("strided", [False, True])
def test_onednns_linear_has_torchs_derivatives(strided, monkeypatch):
    import torch

    from rlnn_torch.kernels.products import linear

    monkeypatch.setattr("rlnn_torch.kernels.products._HAS_AVX512", True)
    torch.manual_seed(0)
    leaves = [torch.randn(x, requires_grad=True) for x in ((3, 40, 400), (300, 400), (300,))]
    found = []
    for layer in (linear, torch.nn.functional.linear):
        x, weight, bias = leaves
        x, weight = (x[..., ::2], weight[:, ::2]) if strided else (x, weight)
        outputs = layer(x / 20, weight, bias).relu_()
        first = torch.autograd.grad(outputs.tanh().mean(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), leaves)
        found.append([outputs, *first, *second])
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@EAGER
@pytest.mark.parametrize("settings", [{}, {"kl_coeff": 0.2, "num_iterations": 2, "loss": "cispo"}])
def test_a_known_loss_gives_the_same_update(backend, tiny, monkeypatch, settings):
    rl, settings = backend_api(backend), {**settings, "learning_rate": 1e-4}
    monkeypatch.setattr(vocabulary_slices, "_WHOLE_ROWS", 1)
    monkeypatch.setattr(vocabulary_slices, "_FEWEST_ROWS", 16)
    calls, kernel = [], type(rl.ENGINE).scores_with_gradient
    found = []
    for own in (lambda *x: calls.append(1) or kernel(*x), lambda *_: None):
        monkeypatch.setattr(type(rl.ENGINE), "scores_with_gradient", own)
        found.append(gradient(grpo(rl, tiny(), settings).learn(1)))
    assert calls
    assert gap(*found) < 1e-5


def test_a_known_loss_has_second_derivatives_and_second_passes():
    import torch

    rl = backend_api("torch")
    torch.manual_seed(0)
    leaves = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in ((5, 3), (7, 3))]
    ids, old, gains = torch.arange(5), torch.full((5,), -2.0).double(), torch.randn(5).double()

    def loss(hidden, weight):
        return rl.linear_policy_loss(hidden, weight, ids, old, gains, surrogate=rl.SAPO()).value

    assert torch.autograd.gradcheck(loss, leaves, nondet_tol=1e-14)  # A second pass rounds anew.
    assert torch.autograd.gradgradcheck(loss, leaves)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_entropy_is_a_metric_and_a_frozen_head_gets_no_gradient(rl, frozen):
    rng, place = np.random.default_rng(0), rl.ENGINE.from_numpy
    hidden, weight, gains = (place(rng.normal(size=x).astype("f")) for x in ((6, 4), (9, 4), 6))
    ids, mask = place(np.arange(6)), place(np.arange(6) % 3 > 0)
    old, entropy = rl.linear_log_probs(hidden, weight, ids, mask, entropy=True)

    def loss(x):
        own = {"entropy": True, "frozen_head": frozen}
        return tuple(rl.linear_policy_loss(hidden, x, ids, old, gains, mask, **own))

    (_, metrics), slopes = rl.ENGINE.value_and_grad(loss, weight)
    assert float(metrics["entropy"]) == pytest.approx(float(rl.aggregate(entropy, mask)), abs=1e-5)
    assert rl.ENGINE.to_numpy(slopes).any() != frozen


def test_rows_of_unlike_lengths_get_passes_of_their_own():
    prompts, completions = [(x,) for x in range(5)], [[0] * x for x in (400, 390, 100, 90, 20)]
    shapes = packing.Shapes(most_padding=128)
    parts = packing.micro_batches(prompts, completions, range(5), 4096, shapes)
    assert list(parts) == [[0, 1], [2, 3, 4]]


def test_a_cache_stays_within_the_masks_of_gpt_neo(tmp_path):
    sizes = {"max_position_embeddings": 42, "window_size": 8}
    folder = write_model(tmp_path, "gpt_neo", attention_types=[[["global", "local"], 1]], **sizes)
    settings = {"max_new_tokens": 30, "max_prompt_length": 12, "sample_batch_size": 4}
    generate = actor(grpo(backend_api("torch"), folder, settings)).replica.generate
    rng = np.random.default_rng(0)
    prompts = [tuple(rng.integers(3, 16, 10).tolist()) for _ in range(12)]
    drawn = generate(prompts, Sampling(30, (2,)), rng.random((12, 30), np.float32))
    assert max(map(len, drawn.token_ids)) == 30


def test_a_finished_episode_does_not_ride_past_the_last_position(tmp_path):
    class OneCall(Speech):
        def end_turn(self, reason):
            self.finish_reason = reason if len(self.token_ids) > 1 else None

        def hear(self):
            self.read([4] * (15 if self is speeches[0] else 1))

    folder = write_model(tmp_path, "gpt2", n_positions=40)
    agent = grpo(backend_api("torch"), folder, {"max_new_tokens": 30, "max_prompt_length": 10})
    prompt = SimpleNamespace(token_ids=(3,) * 10, uniform=np.full(30, 0.5, "f"))
    ends = (SimpleNamespace(is_at=lambda _, n=count(): next(n) == 0) for _ in range(16))  # noqa: B008
    speeches = [OneCall(prompt, end, 30) for end in ends]
    play(actor(agent).replica.generate, speeches, Sampling(30, ()))
    assert [len(x.token_ids) for x in speeches] == [30] * 16


def test_calls_that_sample_may_overlap(tiny):
    model = grpo(backend_api("torch"), tiny()).model
    with model.packing(), model.packing():
        assert "packing" in vars(model.lm.lm_head)
    assert "packing" not in vars(model.lm.lm_head)


def test_a_users_own_model_still_pickles_without_rlnn(tiny):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny())
    grpo(backend_api("torch"), tiny(), model=model).step()
    assert b"rlnn" not in pickle.dumps(model.model.layers)
