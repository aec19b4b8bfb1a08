"""What the conformance suite leaves out: bad input, and settings that are arrays."""

import math

import numpy as np
import pytest

import rlnn_core as core
from rlnn_core import ArgumentTypeError, ArgumentValueError, ShapeError, TensorData

X, COLUMN, LENGTHS = np.array([-1.0, -2.0]), np.array([[-1.0], [-2.0]]), np.array([3, 4])
GOOD = np.array([True, False])
ARRAYS = {
    "dpo_loss": (X, X, X, X),
    "ipo_loss": (X, X, X, X),
    "simpo_loss": (X, X),
    "orpo_loss": (X, X),
    "kto_loss": (X, X, GOOD),
    "bradley_terry_loss": (X, X),
}


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("dpo_loss", {"beta": 0}, "beta must be finite and above 0"),
        ("dpo_loss", {"label_smoothing": 0.5}, r"label_smoothing must be in \[0, 0.5\)"),
        ("dpo_loss", {"robust": True}, "changes nothing while label_smoothing is 0"),
        ("ipo_loss", {"beta": 0}, "beta must be finite and above 0"),
        ("ipo_loss", {"chosen_lengths": LENGTHS}, "give both, or neither"),
        ("ipo_loss", {"rejected_lengths": LENGTHS}, "give both, or neither"),
        ("simpo_loss", {"margin": -1}, "margin must be finite and at least 0"),
        ("simpo_loss", {"label_smoothing": -0.1}, "label_smoothing"),
        ("orpo_loss", {"odds_weight": -1}, "odds_weight"),
        ("orpo_loss", {"nll_weight": math.inf}, "nll_weight"),
        ("kto_loss", {"kl": math.nan}, "kl must be finite"),
        ("kto_loss", {"desirable_weight": -1}, "^desirable_weight"),
        ("kto_loss", {"undesirable_weight": -1}, "undesirable_weight"),
        ("bradley_terry_loss", {"margin": math.inf}, "margin must be finite"),
        ("bradley_terry_loss", {"center_coef": -1}, "center_coef"),
    ],
)
def test_a_bad_setting_is_refused(name, options, words):
    with pytest.raises(ArgumentValueError, match=words):
        getattr(core, name)(*ARRAYS[name], **options)


def test_bad_shapes_and_types_are_named():
    with pytest.raises(ShapeError, match=r"ref_rejected has shape \(2, 1\).*squeeze"):
        core.dpo_loss(X, X, X, COLUMN)
    with pytest.raises(ShapeError, match=r"margin has shape \(2, 1\)"):
        core.bradley_terry_loss(X, X, margin=COLUMN)
    with pytest.raises(ShapeError, match="kl must be a scalar"):
        core.kto_loss(X, X, GOOD, kl=X)
    with pytest.raises(ArgumentTypeError, match="margin must be a number"):
        core.bradley_terry_loss(X, X, margin=[0.0, 1.0])
    with pytest.raises(ArgumentTypeError, match="log_probs must be floating point"):
        core.kto_loss(GOOD, X, X)
    with pytest.raises(ArgumentTypeError, match="robust must be True or False"):
        core.dpo_loss(X, X, X, X, label_smoothing=0.1, robust="no")


def test_bad_values_are_found_where_they_count():
    x, signs = TensorData([-1, -1]), TensorData([-1, 2])
    with pytest.raises(ArgumentValueError, match=r"rejected holds 2.0 at \[1\].*at most 0"):
        core.orpo_loss(x, signs)
    assert math.isfinite(float(core.orpo_loss(x, signs, mask=TensorData([1, 0]))))
    with pytest.raises(ArgumentValueError, match=r"chosen_lengths holds -1.0 at \[0\]"):
        core.ipo_loss(x, x, x, x, chosen_lengths=signs, rejected_lengths=TensorData([1, 1]))
    with pytest.raises(ArgumentValueError, match=r"desirable holds -1.*0 or 1"):
        core.kto_loss(x, x, signs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dpo_loss", {"beta": 0.5, "label_smoothing": 0.25}),
        ("kto_loss", {"kl": 1.5, "desirable_weight": 2.0}),
        ("kto_loss", {"kl": -1.5, "desirable_weight": 2.0}),
        ("bradley_terry_loss", {"margin": 0.5, "center_coef": 0.25}),
    ],
)
def test_a_setting_may_be_an_array_and_gets_no_gradient(rl, native, host, name, options):
    first, *rest = ARRAYS[name]
    arrays = [native(x) for x in (first * 2, *rest)]
    settings = {option: native(value) for option, value in options.items()}
    for option, setting in settings.items():
        loss, gradient = rl.value_and_grad(
            lambda x, option=option: getattr(rl, name)(*arrays, **settings | {option: x}), setting
        )
        assert host(loss.value) == pytest.approx(
            getattr(core, name)(first * 2, *rest, **options), 1e-5
        )
        assert host(gradient) == 0
