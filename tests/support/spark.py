"""A simulated machine whose GPU shares its memory."""

from support import GIB

TOTAL = 127_600_748 << 10
CONTEXT = 300 << 20
SPARK = "--simulate", "spark"


def set_up(bench, available=110 * GIB, cached=100 * GIB):
    return bench.configure(sim_cards="spark", sim_desktop=TOTAL - available, sim_cache=cached)


def with_its_meminfo(bench):
    """Gives its /proc/meminfo to all that the bench starts, with or without --simulate."""
    preloads = bench.vramcap("run", *SPARK, "--", "printenv", "LD_PRELOAD", check=True).stdout
    machine = preloads.strip().rpartition(":")[2]
    return bench.configure(LD_PRELOAD=machine.replace("$PLATFORM/", ""))


def meminfo(program):
    """In bytes, as the program reads it."""
    rows = map(str.split, program.python('result = open("/proc/meminfo").readlines()'))
    return {name.rstrip(":"): int(kib) << 10 for name, kib, _ in rows}
