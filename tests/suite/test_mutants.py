import pytest

from rlnn_conformance.mutants import MUTANTS

# Every kind of fault that a function can have. The one left out is a broken data file.
RULES = {
    *("truncation-bootstrap", "episode-boundary-leak", "n-step-boundary", "autoreset-step"),
    *("degenerate-count", "variance-rounding", "group-membership", "missing-reward"),
    *("masked-value-leak", "mask-gap-credit", "token-mask-build", "left-pad-positions"),
    *("exp-overflow", "kl-gradient-bias", "loss-normaliser", "shard-local-stats"),
    *("sampler-mismatch", "low-precision", "silent-broadcast", "action-transform"),
    *("entropy-target", "gradient-routing", "resume-state", "config-mismatch"),
}


def test_every_rule_has_a_mutant():
    assert {mutant.rule for mutant in MUTANTS} >= RULES


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.fault)
def test_it_is_caught(mutant):
    assert mutant.caught_by() is not None
