"""Adapters for other libraries. Each imports its host, so import only the one that you use."""
