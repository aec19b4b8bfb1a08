"""Prompts, answers and rewards: all of language training that needs no framework."""
