"""vramcap rations its reads, ends a turn and judges a job's pace by the clock, so a busy machine would
change all three. To these programs, time passes only while they sleep."""

import time

from support.compile import FIXTURES, compile_library


def steady_clock():
    return compile_library("libsteady.so", FIXTURES / "steady_clock.c")


def on_a_steady_clock(bench):
    """Variables that preload vramcap and that clock."""
    preloads = f"{bench.library} {steady_clock()}"
    return {"LD_PRELOAD": preloads, "STEADY_FROM_NS": time.monotonic_ns()}


def steadily(command):
    """The same for a command under `run`."""
    return ["sh", "-c", 'LD_PRELOAD=$LD_PRELOAD:$0 exec "$@"', steady_clock(), *command]
