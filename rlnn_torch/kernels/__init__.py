"""Faster routes for the hot operations, on a CPU and on a GPU."""
