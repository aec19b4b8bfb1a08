"""`rlnn audit rlax` reports no fault."""

from confirming import Confirmations


def test_nothing_fails():
    Confirmations().cover_the_audit()
