"""The distributions with action masks or several parts: against Torch's own, and on bad input."""

import math

import numpy as np
import pytest
import torch
from torch import distributions

import rlnn_core as core
import rlnn_torch

SIZES = (2, 4, 1)
RNG = np.random.default_rng(0)
LOGITS = 3 * RNG.normal(size=(6, sum(SIZES)))
LEGAL = (RNG.random(LOGITS.shape) < 0.6) | np.isin(np.arange(sum(SIZES)), [1, 3, 6])


def assert_same(ours, parts, actions, logits):
    """`parts` are Torch's distributions, one for each column of `actions`."""
    columns = actions.reshape(len(actions), -1).unbind(-1)
    pairs = [
        (
            ours.log_prob(actions),
            sum(x.log_prob(a.double()) for x, a in zip(parts, columns, strict=True)),
        ),
        (ours.entropy(), sum(x.entropy() for x in parts)),
    ]
    for pair in pairs:
        torch.testing.assert_close(*pair)
        slopes = (torch.autograd.grad(x.square().sum(), logits, retain_graph=True) for x in pair)
        torch.testing.assert_close(*slopes)
    modes = torch.stack([x.mode.long() for x in parts], -1)
    assert torch.equal(ours.mode(), modes.reshape(actions.shape))


def test_masked_categorical_equals_torchs():
    logits, legal = torch.tensor(LOGITS, requires_grad=True), torch.tensor(LEGAL)
    ours = rlnn_torch.MaskedCategorical(logits.masked_fill(~legal, math.nan), legal)
    theirs = distributions.Categorical(logits=logits.masked_fill(~legal, -1e9))
    assert_same(ours, [theirs], torch.tensor([1, 3, 6] * 2), logits)


@pytest.mark.parametrize("masked", [False, True])
def test_multi_categorical_equals_torchs(masked):
    logits, legal = torch.tensor(LOGITS, requires_grad=True), torch.tensor(LEGAL)
    ours = rlnn_torch.MultiCategorical.from_flat(logits, SIZES, legal if masked else None)
    kept = logits.masked_fill(~legal, -1e9) if masked else logits
    parts = [distributions.Categorical(logits=x) for x in kept.split(SIZES, -1)]
    assert_same(ours, parts, torch.tensor([[1, 1, 0]] * 6), logits)


def test_bernoulli_equals_torchs():
    logits = torch.tensor(LOGITS, requires_grad=True)
    parts = [distributions.Bernoulli(logits=x) for x in logits.unbind(-1)]
    assert_same(rlnn_torch.Bernoulli(logits), parts, torch.tensor(LEGAL).long(), logits)


def test_samples_follow_torchs_probabilities():
    count = 1000
    logits, legal = (torch.tensor(x[0]).expand(count, -1) for x in (LOGITS / 3, LEGAL))
    evenly = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    drawn = rlnn_torch.MaskedCategorical(logits, legal).sample(evenly)
    probs = distributions.Categorical(logits=logits[0].masked_fill(~legal[0], -math.inf)).probs
    np.testing.assert_allclose(drawn.bincount(minlength=len(probs)) / count, probs, atol=1 / count)
    on = rlnn_torch.Bernoulli(logits).sample(evenly[:, None].expand(logits.shape))
    probs = distributions.Bernoulli(logits=logits[0]).probs
    np.testing.assert_allclose(on.double().mean(0), probs, atol=1 / count)


def test_a_mask_can_force_a_switch_either_way():
    legal = np.array([[[0, 1], [1, 0], [1, 1]]])
    policy = core.Bernoulli(np.array([[-50.0, 50.0, 0.0]])).as_choices(legal)
    assert policy.sample(np.array([[0.0, 0.99, 0.6]])).tolist() == [[1, 0, 1]]
    assert policy.entropy() == pytest.approx([math.log(2)])


@pytest.mark.one_backend
def test_a_part_with_no_legal_choice_shows(rl, native, host):
    legal = native([[1, 1, 0, 0], [1, 0, 0, 1]])
    policy = rl.MultiCategorical.from_flat(native([[0.0, 1.0, 2.0, 3.0]] * 2), (2, 2), legal)
    assert host(policy.mode()).tolist() == [[1, -1], [0, 1]]
    assert host(policy.sample(native([[0.9, 0.9]] * 2))).tolist() == [[1, -1], [0, 1]]
    np.testing.assert_equal(host(policy.entropy()), [math.nan, 0])
    with pytest.raises(rl.ArgumentValueError, match=r"action_mask holds False at \[0, 1\]"):
        rl.checked(policy.entropy)()


X, IDS = np.zeros((2, 3)), np.zeros((2, 3), int)
ALL = np.ones((2, 3), bool)
flat = core.MultiCategorical.from_flat


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: core.MaskedCategorical(X, ALL[0]).mode(),
            ValueError,
            r"action_mask has shape \(3,\)",
        ),
        (lambda: core.MaskedCategorical(X, None).mode(), TypeError, "action_mask must be"),
        (lambda: core.MaskedCategorical(X, [[1] * 3] * 2).mode(), TypeError, "action_mask must be"),
        (
            lambda: core.MaskedCategorical(X, torch.ones(2, 3)).mode(),
            TypeError,
            "action_mask belongs",
        ),
        (lambda: core.MaskedCategorical(IDS, ALL).mode(), TypeError, "logits must be floating"),
        (
            lambda: core.MaskedCategorical(X[:, :0], ALL[:, :0]).mode(),
            ValueError,
            "logits has shape",
        ),
        (lambda: core.MaskedCategorical(X, ALL).log_prob(IDS), ValueError, "actions has shape"),
        (lambda: core.MaskedCategorical(X, ALL).sample(X), ValueError, "uniform has shape"),
        (
            lambda: core.MultiCategorical(X[0]).mode(),
            ValueError,
            r"logits .* \[..., parts, choices",
        ),
        (lambda: core.MultiCategorical(X, ALL.T).mode(), ValueError, "action_mask has shape"),
        (lambda: flat(X, 3), TypeError, "sizes must be a list"),
        (lambda: flat(X, (1.5, 1.5)), TypeError, "sizes must be a whole"),
        (lambda: flat(X, (3, 0)), ValueError, "sizes must be at least 1"),
        (lambda: flat(X, ()), ValueError, "sizes sum to 0"),
        (lambda: flat(X, (2, 2)), ValueError, "logits has 3 choices, but sizes sum to 4"),
        (lambda: flat(X, (1, 2), ALL[:, :2]), ValueError, "action_mask has shape"),
        (lambda: flat(X, (1, 2)).log_prob(IDS), ValueError, r"actions has shape .* needs \(2, 2\)"),
        (lambda: core.Bernoulli(np.zeros(())).mode(), ValueError, "logits has shape.*switches"),
        (lambda: core.Bernoulli(X).log_prob(X), TypeError, "actions must have an integer"),
        (lambda: core.Bernoulli(X).log_prob(IDS[0]), ValueError, r"actions .* of shape \(2, 3\) n"),
        (lambda: core.Bernoulli(X).sample(X[0]), ValueError, r"uniform .* of shape \(2, 3\) n"),
        (lambda: core.Bernoulli(X).as_choices(ALL).mode(), ValueError, "action_mask has shape"),
    ],
)
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert isinstance(caught.value, core.RlnnError)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: core.MaskedCategorical(X, X + 0.5).mode(), r"action_mask holds 0\.5"),
        (lambda: core.MaskedCategorical(X, ~ALL).mode(), "action_mask .* at least one choice"),
        (lambda: core.MaskedCategorical(X + math.nan, ALL).mode(), "logits holds nan"),
        (lambda: core.MaskedCategorical(X, ALL).log_prob(IDS[:, 0] + 3), "actions holds 3"),
        (lambda: flat(X + np.array([0, 0, math.inf]), (1, 2)), r"logits holds inf at \[0, 2\]"),
        (lambda: core.Bernoulli(X + math.inf).mode(), r"logits holds inf at \[0, 0\]"),
        (lambda: core.Bernoulli(X).log_prob(IDS + 2), "actions holds 2"),
    ],
)
def test_checked_names_a_bad_value(call, words):
    with pytest.raises(core.ArgumentValueError, match=words):
        core.checked(call)()


def test_checked_allows_rubbish_that_is_ruled_out():
    logits, legal = np.array([[math.nan, 0.0, math.inf, 1.0]]), np.array([[0, 1, 0, 1]])
    assert core.checked(lambda: core.MaskedCategorical(logits, legal).mode())().tolist() == [3]
    assert core.checked(lambda: flat(logits, (2, 2), legal).mode())().tolist() == [[1, 1]]
