"""Bad input, ruled-out tokens, and what the sampled-token form estimates."""

import itertools
import math

import numpy as np
import pytest
import torch

import rlnn_core as core
from rlnn_core import ArgumentTypeError, ArgumentValueError, ShapeError, TensorData

LOGITS = np.array([[0.0, 1.0, -1.0]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"divergence": "reverse"}, "did you mean 'reverse_kl'"),
        ({"divergence": "jsd", "beta": 0}, "TRL's 0 is divergence='forward_kl'"),
        ({"divergence": "jsd", "beta": 1}, "strictly between 0 and 1"),
        ({"beta": 0.25}, "only divergence='jsd' reads beta"),
        ({"temperature": 0}, "temperature must be finite and above 0"),
        ({"rescale": True}, "changes nothing at a temperature of 1"),
    ],
)
def test_a_bad_setting_is_refused(options, words):
    with pytest.raises(ArgumentValueError, match=words):
        core.distillation_loss(LOGITS, LOGITS, **options)


def test_bad_arrays_are_named():
    with pytest.raises(ShapeError, match=r"teacher_logits has shape \(1, 2\).*same vocabulary"):
        core.distillation_loss(LOGITS, LOGITS[:, :2])
    with pytest.raises(ShapeError, match=r"mask has shape \(1, 3\)"):
        core.distillation_loss(LOGITS, LOGITS, LOGITS > 0)
    with pytest.raises(ArgumentValueError, match=r"teacher_logits.*at least one choice"):
        core.distillation_loss(TensorData([[0, 0]]), TensorData([[-math.inf] * 2]))
    with pytest.raises(ShapeError, match="last axis for time"):
        core.distillation_advantages(np.array(-1.0), np.array(-1.0))
    with pytest.raises(ArgumentTypeError, match="log_probs must be floating point"):
        core.distillation_advantages(np.array([7]), np.array([-1.0]))
    with pytest.raises(ArgumentValueError, match=r"gamma must be in \[0, 1\]"):
        core.distillation_advantages(LOGITS, LOGITS, gamma=2)


def test_a_kl_is_infinite_where_only_its_second_side_rules_a_token_out(rl, native, host):
    wide, narrow = native([[0.0, 0.0]]), native([[0.0, -math.inf]])
    assert host(rl.distillation_loss(wide, narrow)) == math.inf
    assert host(rl.distillation_loss(narrow, wide, divergence="forward_kl")) == math.inf


@pytest.mark.parametrize("out", [-math.inf, float(np.finfo("f").min), -100.0, -88.0])
def test_the_jsd_has_the_right_gradient_however_tokens_are_ruled_out(rl, native, host, out):
    """Near −88 a probability is subnormal, and some frameworks flush it to 0."""
    teacher = native([[0.0, out, 0.0, out]])
    settings = {"divergence": "jsd", "beta": native(0.5)}
    loss, gradient = rl.value_and_grad(
        lambda x: rl.distillation_loss(x, teacher, **settings), native([[0.0, 0.0, out, out]])
    )
    assert host(loss.value) == pytest.approx(math.log(2) / 2, 1e-5)
    np.testing.assert_allclose(host(gradient)[0] * 8 / math.log(2), [-1, 1, 0, 0], atol=1e-5)


@pytest.mark.parametrize("gamma", [0.0, 1.0])
def test_sampled_advantages_follow_the_reverse_kl(gamma):
    """Over every completion of two tokens. A table's rows are the start and each first token."""
    student, teacher = torch.tensor(np.random.default_rng(0).normal(size=(2, 4, 3)))
    student.requires_grad_()
    tokens = torch.tensor(list(itertools.product(range(3), repeat=2)))
    states = torch.stack([0 * tokens[:, 0], 1 + tokens[:, 0]], dim=-1)
    own, taught = (table.log_softmax(-1)[states, tokens] for table in (student, teacher))
    chances = own.sum(-1).exp()
    advantages = core.distillation_advantages(own, taught, gamma=gamma)
    sampled = -(chances.detach() * (advantages * own).sum(-1)).sum()
    per_token = core.distillation_loss(student[states], teacher[states], reduce="none")
    exact = ((chances if gamma else chances.detach()) * per_token.sum(-1)).sum()
    got, expected = (torch.autograd.grad(x, student, retain_graph=True) for x in (sampled, exact))
    torch.testing.assert_close(got, expected)
