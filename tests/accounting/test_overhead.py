"""Contexts, modules and what the driver takes by itself, with and without NVML's help."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, wait_until
from support.cards import ALLOWANCE, WSL, fill, launch
from support.clocks import on_a_steady_clock
from support.compile import FIXTURES, compile_library
from support.program import OUT
from support.staging import context_in_the_making

LIMIT, CONTEXT, MODULE = 4 * GIB, 300 * MIB, 40 * MIB
any_nvml = pytest.mark.parametrize("pids", ["own", "shifted", "none"])


@pytest.fixture
def card(bench):
    return bench.configure(sim_context=CONTEXT, sim_module=MODULE, sim_desktop="1500MiB")


@any_nvml
def test_contexts_and_modules_are_charged_and_given_back(card, pids):
    program = card.configure(sim_nvml_pids=pids).capped(limit=LIMIT)
    allowance = ALLOWANCE if pids == "none" else 0
    assert program.use().used() == CONTEXT
    module = program.ok("cuModuleLoadData", OUT, "image")
    second = program.ok("cuCtxCreate_v2", OUT, 0, 0)
    program.ok("cuModuleLoadData", OUT, "image")
    assert program.figure("process") == 2 * (CONTEXT + MODULE)
    assert program.used() == 2 * (CONTEXT + MODULE + allowance)
    program.ok("cuCtxDestroy_v2", second)
    assert program.used() == CONTEXT + MODULE + allowance
    program.ok("cuModuleUnload", module)
    program.alloc(LIMIT - CONTEXT - allowance)
    assert program.try_alloc(2 * MIB) == OUT_OF_MEMORY


def test_a_fixed_overhead_is_charged_per_context(card):
    program = card.capped(limit=LIMIT, overhead="100MiB")
    program.ok("cuCtxCreate_v2", OUT, 0, 0)
    program.ok("cuModuleLoadData", OUT, "image")
    assert program.used() == 200 * MIB


@pytest.mark.parametrize("next_call", ["query", "allocation"])
def test_what_a_first_launch_takes_is_charged_at_the_next_check(card, next_call):
    program = card.configure(sim_first_launch="300MiB").capped(limit=LIMIT)
    launch(program)
    held = CONTEXT + MODULE + 300 * MIB
    if next_call == "query":
        assert program.used() == held
    assert program.try_alloc(LIMIT - held + 2 * MIB) == OUT_OF_MEMORY
    program.alloc(LIMIT - held)


@pytest.mark.parametrize("desktop", [0, 1024 * MIB])
@pytest.mark.parametrize("members", [1, 3])
def test_on_wsl_first_launches_stay_within_the_limit(bench, desktop, members):
    WSL.set_up(bench, sim_first_launch="300MiB", sim_desktop=desktop)
    programs = [bench.capped(limit=members * GIB, group="g") for _ in range(members)]
    for program in programs:
        launch(program)
    fill(programs[0], 2 * MIB)
    assert members * (GIB - 20 * MIB) <= bench.judge.figure("peak") <= members * GIB


@pytest.mark.parametrize("change", [200 * MIB, 3 * GIB, -300 * MIB])
def test_on_wsl_the_desktop_has_no_say_in_what_a_launch_is_charged(bench, change):
    program = launch(WSL.set_up(bench, sim_first_launch="300MiB").capped(limit=LIMIT))
    program.code("vramcapSimSetDesktop", 0, program.figure("desktop") + change)
    assert program.used() == WSL.context + ALLOWANCE


def test_on_wsl_a_fixed_overhead_takes_the_place_of_the_allowance(bench):
    program = launch(WSL.set_up(bench).capped(limit=LIMIT, overhead="400MiB"))
    assert program.used() == 400 * MIB


def test_threads_that_retain_the_primary_context_at_once_pay_for_one(card):
    program = card.start(env=card.environment(preload=True, limit="400MiB", sim_context_ms=200))
    program.ok("cuInit", 0)
    assert (
        program.python("""
from concurrent.futures import ThreadPoolExecutor
retain = lambda _: cuda("").cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
result = list(ThreadPoolExecutor(4).map(retain, range(4)))
""")
        == [0] * 4
    )
    assert program.use().used() == CONTEXT


def test_a_context_may_pass_the_ceiling_and_then_all_is_refused(card):
    program = card.capped(limit="200MiB")
    assert program.info() == (0, 200 * MIB)
    assert program.try_alloc(1) == OUT_OF_MEMORY


@any_nvml
@pytest.mark.parametrize(("taken", "leaves"), [(2 * GIB, False), (600 * MIB, True)])
def test_a_neighbour_does_not_inflate_a_context(card, pids, taken, leaves):
    neighbour = card.configure(sim_nvml_pids=pids).start().use()
    program = card.start(env=card.environment(preload=True, limit=LIMIT))
    program.ok("cuInit", 0)
    program.ok("cuDeviceTotalMem_v2", OUT, 0)
    starting = context_in_the_making(program)
    neighbour.alloc(taken)
    assert starting.finish()[0] == 0
    program.use()
    if leaves:
        neighbour.finish()
    assert program.used() == CONTEXT


@any_nvml
def test_a_members_block_in_flight_does_not_inflate_a_context(card, pids):
    card.configure(sim_nvml_pids=pids, limit=LIMIT, group="pair")
    driver = card.card_libraries / "libcuda.so.1"
    source = FIXTURES / "groups/linger.c"
    linger = compile_library("liblinger.so", source, "-Wl,--no-as-needed", driver)
    fellow = card.start(env=card.environment(LD_PRELOAD=f"{card.library} {linger}")).use()
    program = card.start(env=card.environment(preload=True))
    program.ok("cuInit", 0)
    starting = context_in_the_making(program)
    with ThreadPoolExecutor() as pool:
        allocating = pool.submit(fellow.alloc, 200 * MIB)
        wait_until(lambda: ") T " in Path(f"/proc/{fellow.process.pid}/stat").read_text())
        try:
            assert starting.finish()[0] == 0
            program.use()
        finally:
            fellow.process.send_signal(signal.SIGCONT)
        allocating.result()
    assert program.used() == card.judge.figure("used") == 2 * CONTEXT + 200 * MIB


@any_nvml
def test_members_that_start_at_once_do_not_charge_each_other(card, pids):
    card.configure(sim_nvml_pids=pids, sim_context_ms=700, limit="8GiB", group="herd")
    environment = card.environment(**on_a_steady_clock(card))
    members = [card.start(env=environment) for _ in range(8)]
    for member in members:
        member.ok("cuInit", 0)
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(lambda member: member.use(), members))
    assert members[0].used() <= 8 * CONTEXT
    for member in members:
        member.info()
    assert members[0].used() == card.judge.figure("used") == 8 * CONTEXT
