"""For jobs whose verdict depends on their pace, which a busy machine would change."""

from support.compile import FIXTURES, compile_library


def on_a_steady_clock(command):
    """To the command, and so in its report, time passes only while it sleeps."""
    clock = compile_library("libsteady.so", FIXTURES / "steady_clock.c")
    return ["sh", "-c", 'LD_PRELOAD=$LD_PRELOAD:$0 exec "$@"', clock, *command]
