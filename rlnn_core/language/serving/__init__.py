"""Sampling from a server that the user starts."""
