"""Sampling from, scoring with and training a language model, on any backend."""
