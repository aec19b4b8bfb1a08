"""Faster routes for the hot operations."""
