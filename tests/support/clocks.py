"""vramcap rations its reads and ends a turn by the clock, so a busy machine would change both."""

import time

from support.compile import FIXTURES, compile_library


def on_a_steady_clock(bench):
    """Variables that preload vramcap into programs whose time passes only while they sleep."""
    clock = compile_library("libsteady.so", FIXTURES / "steady_clock.c")
    return {"LD_PRELOAD": f"{bench.library} {clock}", "STEADY_FROM_NS": time.monotonic_ns()}
