"""Timing a call from Python. The interpreter's share is the same with and without vramcap."""

import time
from collections.abc import Callable

BATCHES, BATCH_NANOSECONDS = 9, 10_000_000


def nanoseconds_each(action: Callable[[], object]) -> list[float]:
    """One mean for each batch, after a batch to warm up."""
    means = []
    for _ in range(BATCHES + 1):
        start, count = time.perf_counter_ns(), 0
        while (elapsed := time.perf_counter_ns() - start) < BATCH_NANOSECONDS or not count:
            action()
            count += 1
        means.append(elapsed / count)
    return means[1:]
