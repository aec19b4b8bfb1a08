"""Whole training runs: a backend, a learner and a run folder."""
