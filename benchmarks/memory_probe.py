"""A callback that adds the process's resident memory to the log."""

import psutil


def record_memory(agent, record):
    record["megabytes"] = psutil.Process().memory_info().rss / 1e6
