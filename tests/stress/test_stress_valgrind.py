"""Valgrind's memcheck finds no error in the examples under the preload."""

import pytest
from support import DEPS, EXAMPLES
from support.compile import FIXTURES, compile_library, compile_program, cuda_headers, link_driver
from support.routes import BY_NAME, LOCAL, client_program, hosting

FOUND_ERRORS = 99
SECONDS = 240
MEMCHECK = [
    DEPS / "heap-tools/bin/valgrind",
    "--quiet",
    f"--error-exitcode={FOUND_ERRORS}",
    "--leak-check=no",
]
# Not for the replays: they end holding tens of GiB, all of which would be searched for pointers.
LEAKS = ["--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]
DESKTOP_CARD = {"sim_cards": "12227MiB", "sim_desktop": "1500MiB", "headroom": "256MiB"}
# The replay, its card and settings, and whether its job finishes.
REPLAYS = [
    ("wsl-build --share --handles many", DESKTOP_CARD | {"sim_cards": "2GiB"}, True),
    ("wsl-build --fixed", DESKTOP_CARD | {"spill": "4GiB"}, True),
    ("tactics", {"sim_cards": "24564MiB", "limit": "10GiB"}, True),
    ("huge-context", {"sim_cards": "143771MiB", "limit": "90%"}, False),
    ("pool-growth --idle", {"sim_cards": "40GiB", "limit": "16GiB", "group": "server"}, True),
    ("kv-estimate", {"limit": "8GiB"}, False),
]


def memcheck(bench, *command, **variables):
    mremap = compile_library("libmremap.so", FIXTURES / "stress/plain_mremap.c")
    preloads = f"{bench.library} {mremap}"
    environment = bench.environment(LD_PRELOAD=preloads, report="report.json", **variables)
    return bench.execute(*MEMCHECK, *command, env=environment, timeout=SECONDS)


@pytest.mark.parametrize(("replay", "settings", "finishes"), REPLAYS, ids=[r[0] for r in REPLAYS])
def test_replay(bench, replay, settings, finishes):
    result = memcheck(bench, EXAMPLES / "replay", *replay.split(), **settings)
    assert result.returncode == (0 if finishes else 1), result.stderr
    assert (bench.folder / "report.json").exists()


def test_every_allocator_through_lookups(bench):
    result = memcheck(bench, client_program(), limit="4GiB", LOOKUP="again", **BY_NAME)
    assert (result.returncode, result.stdout.count('"second": 2')) == (0, 8), result.stderr


def test_no_memory_is_lost(bench):
    source = [FIXTURES / "stress/cases.c", *cuda_headers(), *link_driver(bench)]
    command = hosting(LOCAL, compile_library("libcases.so", *source))
    result = memcheck(bench, *LEAKS, *command, limit="1GiB", CASE="alone", SEED=0, ROUNDS=50)
    assert result.returncode == 0, result.stdout + result.stderr


def test_memcheck_sees_a_bad_write_made_through_a_hook(bench):
    source = FIXTURES / "stress/bad_write.c"
    result = memcheck(bench, compile_program(source, *cuda_headers(), *link_driver(bench)))
    assert result.returncode == FOUND_ERRORS and "Invalid write" in result.stderr
