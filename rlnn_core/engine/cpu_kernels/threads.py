"""Running parts of a kernel, which holds no GIL, on several of the host's threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache


def side_by_side(work: Callable[..., object], parts: Sequence[Sequence[int]]) -> list[object]:
    """The first is done here. It returns only when none is running, since they write by address."""
    others: list[Future[object]] = []
    try:
        with suppress(RuntimeError):  # Once the main thread has ended, a pool takes no more work.
            for part in parts[1:]:
                others.append(_pool(os.getpid()).submit(work, *part))
        own = [work(*part) for part in (parts[0], *parts[1 + len(others) :])]
        return [own[0], *(x.result() for x in others), *own[1:]]
    except BaseException:
        wait(others)
        raise


@cache
def _pool(_: int) -> ThreadPoolExecutor:
    """One for each process, as a fork has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="rlnn-kernel")
