"""Checking someone's own function: calling it, and naming its conventions."""
