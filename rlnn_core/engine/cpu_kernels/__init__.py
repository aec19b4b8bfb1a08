"""CPU kernels that every backend shares.

Each runs on one thread and releases the GIL. Indices are unsigned, because numba's check for a
negative index stops a loop from vectorising.
"""
