"""CPU kernels that every backend shares.

Each runs on one thread and releases the GIL. Indices are unsigned, because numba's check for a
negative index stops a loop from vectorising. numba notices a change to a kernel's own file only,
so after editing a helper that another file uses, delete `__pycache__` here.
"""
