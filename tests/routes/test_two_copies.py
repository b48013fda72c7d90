"""With two copies of the library in a process, one acts."""

import shutil
import subprocess

import pytest
from support import DEPS, GIB, MIB, OUT_OF_MEMORY, ROOT, VRAMCAP
from support.compile import compile_library, compile_program, link_driver
from support.machine import PRELOAD, Machine
from support.routes import (
    BY_NAME,
    DEEPBIND,
    LOCAL,
    ROUTES,
    assert_client_is_capped,
    client_plugin,
    client_program,
    hosting,
    json_lines,
)
from support.runtimes import fake_runtime_plugin
from support.symbols import exports

RELEASED = DEPS / "released-0.1/bin/vramcap"

every_pair = pytest.mark.parametrize("pair", ["twins", "0.1 behind", "0.1 ahead"])


def other_copy(bench, pair):
    """Under another name, as `run` would take one with its own name out of LD_PRELOAD."""
    library = bench.library
    if pair != "twins":
        if not RELEASED.exists():
            pytest.skip("0.1 is built from the clone's history, which this one lacks")
        command = [RELEASED, "run", "--", "printenv", "LD_PRELOAD"]
        library = subprocess.check_output(command, env=bench.base, text=True).strip()
    return shutil.copy(library, bench.folder / "libother.so")


def both(bench, pair, between=""):
    order = [bench.library, between, other_copy(bench, pair)]
    return " ".join(map(str, reversed(order) if pair == "0.1 ahead" else order))


@every_pair
@pytest.mark.parametrize("wsl", [0, 1], ids=["native", "wsl"])
@pytest.mark.parametrize("place", [None, LOCAL, DEEPBIND], ids=["program", "local", "deepbind"])
def test_every_route_charges_once(bench, pair, place, wsl):
    variables = {"LD_PRELOAD": both(bench.configure(sim_wsl=wsl), pair), "group": "shared"}
    for flags in [], ["-DLINKED", *link_driver(bench)]:
        command = hosting(place, client_plugin(*flags)) if place else [client_program(*flags)]
        for lookup in {}, {"LOOKUP": "again"}:
            assert_client_is_capped(bench, command, **variables | lookup)


@every_pair
def test_runtimes_serve_their_callers(bench, pair):
    environment = bench.environment(LD_PRELOAD=both(bench, pair), group="shared", limit="4GiB")
    capped = {"free": GIB, "total": [4 * GIB] * 2, "second": OUT_OF_MEMORY, "peak": 3 * GIB}
    majors = [12] if pair == "0.1 ahead" else [11, 13]
    rows = json_lines(bench, hosting(LOCAL, *map(fake_runtime_plugin, majors)), environment)
    assert rows == [capped] * 3 * len(majors)


def test_a_preload_between_the_two_sees_each_call_once(bench):
    tracer = compile_library("libtracer.so", ROUTES / "wrapper.c", '-DNAME="tracer"')
    program = [client_program("-DLINKED", *link_driver(bench))]
    variables = {"LD_PRELOAD": both(bench, "twins", tracer), "group": "shared"}
    assert_client_is_capped(bench, program, **variables)
    watched = bench.execute(*program, env=bench.environment(limit="none", **variables))
    assert watched.stderr == "tracer wrapped cuMemAlloc_v2\n" * 2


@every_pair
def test_with_no_driver_weak_references_give_an_error(bench, pair):
    environment = bench.environment(LD_PRELOAD=both(bench, pair), LD_LIBRARY_PATH="")
    result = bench.execute(compile_program(ROUTES / "weak.c"), env=environment, timeout=120)
    codes = dict(line.split() for line in result.stdout.splitlines())
    assert result.returncode == 0 and len(codes) == 5 and "0" not in codes.values()


@pytest.mark.parametrize("pair", ["twins", "0.1 behind"])
@pytest.mark.parametrize("scope", [{}, {"GLOBAL": 1}], ids=["local", "global"])
@pytest.mark.parametrize("library", ["libabsent.so", *BY_NAME.values()])
def test_a_name_is_found_where_it_would_be(bench, pair, library, scope):
    hooks = sorted(name for name in exports(bench.library) if name.startswith(("cu", "nvml")))
    command = [compile_program(ROUTES / "probe.c"), library, *hooks]
    bare, capped = (
        bench.execute(*command, env=bench.environment(LD_PRELOAD=preloads, **scope), check=True)
        for preloads in ("", both(bench, pair))
    )
    assert capped.stdout.splitlines() == bare.stdout.splitlines()


@every_pair
def test_the_api_and_the_hooks_of_either_copy_reach_the_one_that_acts(bench, pair):
    preloads = both(bench, pair)
    program = bench.capped(LD_PRELOAD=preloads, group="shared", limit="4GiB")
    seen = program.python(f"""
import sys
sys.path.append({str(ROOT / "python")!r})
import vramcap
second, block = ctypes.CDLL({preloads.split()[-1]!r}), ctypes.c_uint64()
allocate = lambda size: second.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size))
if {pair != "0.1 behind"}:
    assert second.vramcap_lower_limit(b"3GiB", None) == 0
    assert second.vramcap_lower_limit(b"nonsense", None) == 1
    second.vramcap_last_error.restype = ctypes.c_char_p
    assert b"nonsense" in second.vramcap_last_error()
else:
    allocate = lambda size: cuda("").cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size))
    vramcap.limit("3GiB").__enter__()
result = allocate({2 * GIB}), allocate({2 * GIB}), vramcap.stats().used, vramcap.stats().limit
""")
    assert seen == [0, OUT_OF_MEMORY, 2 * GIB, 3 * GIB]


@every_pair
@pytest.mark.parametrize("flags", [[], ["--group", "shared"]], ids=["alone", "in a group"])
def test_the_cap_of_run_holds_whichever_comes_first(bench, pair, flags):
    other = other_copy(bench, pair)
    order = f"$LD_PRELOAD {other}" if pair == "0.1 behind" else f"{other} $LD_PRELOAD"
    program = client_program("-DLINKED", *link_driver(bench))
    script = f'LD_PRELOAD="{order}" exec {program}'
    command = [VRAMCAP, "run", "--limit", "4GiB", *flags, "--", "sh", "-c", script]
    if pair == "0.1 ahead":
        # It acts, cannot read this run's state, and keeps CUDA from starting.
        ran = bench.execute(*command, env=bench.environment(**BY_NAME), timeout=120)
        assert ran.returncode != 0 and "has format version 2" in ran.stderr
        assert bench.judge.figure("peak") == 0
        return
    rows = json_lines(bench, command, bench.environment(**BY_NAME))
    assert {(row["peak"], row["second"]) for row in rows} == {(3 * GIB, OUT_OF_MEMORY)}


def test_run_on_a_machine_that_preloads_vramcap_into_everything(bench):
    machine = Machine(bench)
    machine.append("ld.so.preload", PRELOAD)
    asker = machine.start("vramcap run --limit 4GiB -- ask")
    assert asker.gets(3000) and not asker.gets(1200)
    assert bench.judge.figure("used") == 3000 * MIB
