"""Ties each failure that an audit reports to a test that shows it on the peer alone."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest


class Confirmations:
    def __init__(self):
        self._claims = []

    def __call__(self, functions, words):
        """Marks a test as the reproduction of the failure with these words, in these functions."""
        patterns = [functions] if isinstance(functions, str) else functions
        self._claims += [(pattern, words) for pattern in patterns]
        return lambda test: test

    def cover_the_audit(self):
        """Everything was audited, each failure is reproduced, and each reproduction was found."""
        if "AUDIT" not in os.environ:
            pytest.skip("AUDIT names no file from `rlnn audit --json`; `make audit` sets it")
        audit = json.loads(Path(os.environ["AUDIT"]).read_text())
        assert audit["complete"]
        assert (audit["version"], audit["selected"]) == (audit["pinned"], audit["known"])
        assert [each["note"] for each in audit["outcomes"] if each["report"] is None] == []
        failures = [
            (each["function"], finding["summary"])
            for each in audit["outcomes"]
            for finding in each["report"]["findings"]
            if finding["status"] == "failed"
        ]

        def fits(claim, failure):
            return fnmatchcase(failure[0], claim[0]) and claim[1] in failure[1]

        unconfirmed = [x for x in failures if not any(fits(claim, x) for claim in self._claims)]
        assert not unconfirmed, f"no test reproduces {unconfirmed}"
        missed = [claim for claim in self._claims if not any(fits(claim, x) for x in failures)]
        assert not missed, f"the audit no longer finds {missed}"
