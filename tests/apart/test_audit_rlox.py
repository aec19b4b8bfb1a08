"""The fault that `rlnn audit rlox` reports, on rlox alone."""

import numpy as np
import pytest
import rlox
from confirming import Confirmations

confirms = Confirmations()


@confirms("compute_token_kl_schulman", "kl is wrong")
def test_the_kl_estimator_has_its_ratio_upside_down():
    """Its documentation calls it unbiased. Over ten tokens in the policy's shares, it is not."""
    policy, reference = np.log([0.9] * 9 + [0.1]), np.log([0.1] * 9 + [0.9])
    kl = np.mean(policy - reference)
    assert rlox.compute_token_kl_schulman(policy, reference) / 10 > 3 * kl
    assert rlox.compute_token_kl_schulman(reference, policy) / 10 == pytest.approx(kl)


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
