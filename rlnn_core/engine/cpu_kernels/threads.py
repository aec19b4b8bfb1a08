"""Running parts of a kernel, which holds no GIL, on several of the host's threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache


def side_by_side(work: Callable[..., object], parts: Sequence[Sequence[int]]) -> list[object]:
    """The first is done here. It returns only when none is running, since they write by address."""
    others = []
    try:
        for part in parts[1:]:
            others.append(_pool(os.getpid()).submit(work, *part))
        return [work(*parts[0]), *(x.result() for x in others)]
    except BaseException:
        wait(others)
        raise


@cache
def _pool(_: int) -> ThreadPoolExecutor:
    """One for each process, as a fork has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="rlnn-kernel")
