"""NVML's list of processes is slow, so it is seldom read. The cap must be none the looser for that."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GIB, MIB, OUT_OF_MEMORY
from support.calls import Calls
from support.cards import LINUX, WSL, every_kind, fill, launch, with_figures
from support.clocks import on_a_steady_clock
from support.groups import assert_room, kill, only_group
from support.program import OUT
from support.staging import Call

MOST, PAGE, BLOCK, LAUNCH = 25, 2 * MIB, 16 * MIB, 300 * MIB
LOOP = """
driver, block, size = cuda(""), ctypes.c_uint64(), ctypes.c_size_t
def take(bytes_, call=driver.cuMemAlloc_v2, *flags):
    assert call(ctypes.byref(block), size(bytes_), *flags) == 0
for step in range({times}):
    {body}
"""
ASK = "assert driver.cuMemGetInfo_v2(ctypes.byref(size()), ctypes.byref(size())) == 0"
FREE = "; driver.cuMemFree_v2(block)"


def repeat(program, body, times=1000):
    program.python(LOOP.format(body=body, times=times))


def load(program):
    module = program.ok("cuModuleLoadData", OUT, "image")
    return program.ok("cuModuleGetFunction", OUT, module, "kernel")


def run_kernel(program, function):
    program.ok("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, None, None)


@pytest.fixture
def calls(bench):
    return Calls.on(bench)


@every_kind
@pytest.mark.parametrize(
    ("settings", "body"),
    [
        ({"limit": "4GiB"}, ASK),
        ({"headroom": "1GiB"}, ASK),
        ({"limit": "2700MiB"}, f"take({PAGE})"),
        ({"limit": "1GiB"}, f"take({4 * BLOCK})" + FREE),
        ({"limit": "1GiB"}, f"take({BLOCK}, driver.cuMemAllocManaged, 1); {ASK}" + FREE),
        ({"limit": "1GiB"}, f"assert driver.cuMemAlloc_v2(ctypes.byref(block), size({GIB})) == 2"),
        ({}, f"take({4 * PAGE})"),
        ({}, f"take({4 * BLOCK})" + FREE),
    ],
    ids=["asks", "headroom", "fills", "churns", "managed", "refused", "grows", "churns unlimited"],
)
def test_a_thousand_calls_read_the_list_a_few_times(bench, calls, kind, settings, body):
    """The count is of the process's whole life."""
    program = launch(kind.set_up(bench).capped(**settings))
    repeat(program, body)
    assert program.finish() == 0
    assert 0 < calls.lists() <= MOST
    assert calls.lists() == calls.by_function()["nvmlDeviceGetComputeRunningProcesses_v2"]


@every_kind
def test_the_list_is_left_alone_while_nothing_changes(bench, calls, kind):
    kind.set_up(bench, limit="2GiB", group="pair")
    idle, program = launch(bench.capped()), launch(bench.capped())
    shown = program.info()
    calls.clear()
    repeat(program, ASK)
    assert program.info() == shown and calls.lists() == 0
    assert idle.finish() == 0


@every_kind
def test_a_lone_member_pays_nothing_for_those_that_have_gone(bench, calls, kind):
    kind.set_up(bench, sim_context="20MiB", limit="8GiB", group="farm")
    program = bench.capped()
    for member in [bench.capped() for _ in range(24)]:
        assert member.finish() == 0
    calls.clear()
    repeat(program, f"take({PAGE})" + FREE)
    assert calls.lists() <= MOST
    assert calls.by_function()["nvmlDeviceGetMemoryInfo"] < 500, "it is not near the ceiling"


@every_kind
def test_a_restless_desktop_does_not_make_every_call_read_the_list(bench, calls, kind):
    program = kind.set_up(bench).capped(limit="1GiB", **on_a_steady_clock(bench))
    calls.clear()
    flicker = f"driver.vramcapSimSetDesktop(0, size({GIB} + step % 7 * {PAGE}))"
    repeat(program, f"{flicker}; take({PAGE}){FREE}; {ASK}", 500)
    assert calls.lists() <= MOST


@with_figures
def test_members_that_allocate_at_once_read_little_and_keep_to_the_limit(bench, calls, kind):
    kind.set_up(bench, sim_first_launch=LAUNCH, limit="3GiB", group="herd")
    steady = on_a_steady_clock(bench)
    members = [bench.capped(**steady) for _ in range(4)]
    pids = [member.pid() for member in members]
    calls.clear()
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(lambda it: repeat(it, f"take({PAGE})" + FREE), members))
        assert max(calls.lists(pid=pid) for pid in pids) <= MOST
        list(pool.map(launch, members))
        list(pool.map(fill, members))
    fill(members[0])
    assert 3 * GIB - BLOCK < bench.judge.figure("peak") <= 3 * GIB


@with_figures
@pytest.mark.parametrize("is_freeing", [False, True], ids=["allocating", "freeing"])
def test_a_launch_is_counted_while_its_member_stands_in_a_call(bench, kind, is_freeing):
    kind.set_up(bench, sim_first_launch=LAUNCH, limit="3GiB", group="g")
    filler, busy = bench.capped(), bench.capped()
    function, context = load(busy), busy.ok("cuCtxGetCurrent", OUT)
    call = ("cuMemFree_v2", busy.alloc(BLOCK)) if is_freeing else ("cuMemAlloc_v2", OUT, BLOCK)
    stuck = Call(busy, *call, context=context, held_at=call[0])
    run_kernel(busy, function)
    fill(filler)
    assert 3 * GIB - BLOCK < bench.judge.figure("used") <= 3 * GIB
    assert stuck.finish()[0] == 0


@with_figures
def test_a_launch_is_charged_at_the_next_request_beside_a_flickering_desktop(bench, kind):
    kind.set_up(bench, sim_first_launch=LAUNCH)
    program = bench.capped(limit="1GiB", group="g", **on_a_steady_clock(bench))
    function = load(program)
    flicker = f"driver.vramcapSimSetDesktop(0, size({GIB} + step % 2 * {PAGE}))"
    repeat(program, f"{flicker}; take({PAGE}){FREE}", 100)
    run_kernel(program, function)
    program.alloc(PAGE)
    (device,) = only_group(bench)["devices"]
    assert device["used"] == program.figure("process") == kind.context + LAUNCH + PAGE


@with_figures
@pytest.mark.parametrize("freed", [LAUNCH, 100 * MIB, 2 * GIB], ids=["as much", "less", "more"])
@pytest.mark.parametrize("whose", ["own", "idle member's"])
def test_a_neighbours_free_does_not_hide_a_launch(bench, kind, freed, whose):
    neighbour = kind.set_up(bench, sim_first_launch=LAUNCH).start().use()
    block = neighbour.alloc(freed)
    program, idle = (bench.capped(limit="2GiB", group="g") for _ in range(2))
    launcher = program if whose == "own" else idle
    function = load(launcher)
    program.alloc(BLOCK), program.info()
    run_kernel(launcher, function)
    neighbour.free(block)
    fill(program)
    held = program.figure("process") + idle.figure("process")
    assert 2 * GIB - BLOCK < held <= 2 * GIB


@with_figures
def test_what_is_shown_after_a_load_is_not_hidden_by_an_equal_free(bench, kind):
    neighbour = kind.set_up(bench, sim_first_launch=LAUNCH).start().use()
    block, program = neighbour.alloc(LAUNCH), bench.capped(limit="2GiB")
    program.info()
    launch(program)
    neighbour.free(block)
    assert program.used() == kind.context + LAUNCH


@with_figures
def test_a_launch_is_seen_beside_a_restless_desktop(bench, kind):
    program = kind.set_up(bench, sim_first_launch=LAUNCH).capped(limit="1GiB")
    function = load(program)
    flicker = f"driver.vramcapSimSetDesktop(0, size(step % 2 * {PAGE}))"
    repeat(program, f"{flicker}; take({400 * MIB}){FREE}; {ASK}", 50)
    program.alloc(300 * MIB)
    run_kernel(program, function)
    assert program.try_alloc(300 * MIB) == OUT_OF_MEMORY


@with_figures
def test_an_idle_members_launch_stays_counted_whatever_it_does_next(bench, kind):
    kind.set_up(bench, sim_first_launch=LAUNCH, limit="2GiB", group="g")
    program, first, second = (bench.capped() for _ in range(3))
    blocks = [first.alloc(PAGE) for _ in range(2)]
    first.free(blocks.pop())
    functions = load(first), load(second)

    def is_exact():
        return program.used() == bench.judge.figure("used")

    run_kernel(first, functions[0])
    assert is_exact()
    first.free(blocks.pop())
    assert is_exact(), "it has freed a block, and not looked at the card"
    first.info()
    run_kernel(second, functions[1])
    assert is_exact(), "one has charged its own just as the other took as much"
    kill(second)
    assert_room(program, 2 * GIB - 2 * kind.context - LAUNCH)


def test_a_limit_that_comes_later_counts_what_was_launched_before(bench):
    LINUX.set_up(bench, sim_first_launch=LAUNCH)
    program, idle = bench.capped(group="team/a"), bench.capped(group="team/b")
    launch(idle)
    program.free(program.alloc(4 * BLOCK))
    bench.vramcap("set", "team", "--limit", "1GiB", check=True)
    fill(program)
    assert GIB - BLOCK < bench.judge.figure("peak") <= GIB


def test_on_wsl_members_and_their_launches_never_bring_on_a_read(bench, calls):
    program = WSL.set_up(bench).capped(limit="4GiB", group="g")
    launch(bench.capped(group="g")).alloc(GIB)
    calls.clear()
    launch(program).info()
    assert calls.lists() == 0
