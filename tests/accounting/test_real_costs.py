"""What the driver takes unasked never gets past the cap. No test here waits for the ledger."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, VRAMCAP, wait_until
from support.cards import LINUX, WSL, every_kind, fill, launch, with_figures
from support.groups import assert_room, kill, only_group
from support.jobs import job, run_reported
from support.machine import Machine
from support.program import OUT
from support.staging import context_in_the_making

BLOCK = 16 * MIB


@with_figures
@pytest.mark.parametrize("limit", [GIB, 6 * GIB])
def test_a_first_launch_is_counted_before_the_last_block(bench, kind, limit):
    program = kind.set_up(bench, sim_first_launch="300MiB").capped(limit=limit)
    fill(launch(program))
    assert limit - BLOCK < program.figure("peak") <= limit


@with_figures
@pytest.mark.parametrize("groups", [["g"] * 4, ["g/a", "g/b", "g/c/d", "g"]], ids=["flat", "tree"])
def test_what_idle_members_have_launched_is_counted(bench, kind, groups):
    kind.set_up(bench, sim_context="500MiB", sim_first_launch="300MiB")
    filler = bench.under_run("--group", "g", "--limit", "6GiB")
    idle = [launch(bench.capped(group=group)) for group in groups]
    launch(filler)
    assert filler.used() == bench.judge.figure("used") == 4000 * MIB
    fill(filler)
    assert 6 * GIB - BLOCK < bench.judge.figure("peak") <= 6 * GIB
    kill(idle[0])
    assert_room(filler, 6 * GIB - bench.judge.figure("used"))


@with_figures
@pytest.mark.parametrize("ending", [[], ["free"], ["until_reported=1800", "kill=9"]], ids=str)
def test_a_gate_sees_the_peak_however_its_members_end(bench, kind, ending):
    """The last launches while two others idle. Killed members are seen only by `run`."""
    kind.set_up(bench, sim_context="298MiB", sim_first_launch="300MiB").judge.figure("used")
    steps = "hold=2", "launch"
    script = f"""
        for _ in 1 2; do {shlex.join(map(str, job(*steps, "say", "sleep=60000")))} & done | {{
            read -r first; read -r second
            {shlex.join(map(str, job(*steps, *ending)))}
            kill -9 $first $second
        }}"""
    ran, report = run_reported(bench, ["sh", "-c", script], "--fail-if-peak", "1600MiB")
    assert report["devices"][0]["peak"] == bench.judge.figure("peak") == 1800 * MIB
    assert ran.returncode == 3


def start_together(programs):
    """Which of them got a context."""
    for program in programs:
        program.ok("cuInit", 0)
    with ThreadPoolExecutor(len(programs)) as pool:
        codes = pool.map(lambda it: it.code("cuDevicePrimaryCtxRetain", OUT, 0), programs)
        return [code == 0 for code in codes]


@every_kind
def test_contexts_that_start_together_keep_to_their_parents_limit(bench, kind):
    kind.set_up(bench, sim_context="500MiB", sim_context_ms=100)
    bench.start(VRAMCAP, "run", "--group", "team", "--limit", "2GiB", "--").pid()
    jobs = [bench.start(VRAMCAP, "run", "--group", f"team/j{n}", "--") for n in range(8)]
    assert sum(start_together(jobs)) == 4
    assert bench.judge.figure("peak") == 2000 * MIB


@every_kind
@pytest.mark.parametrize("is_cost_known", [True, False])
def test_a_first_context_stays_out_of_another_groups_reserve(bench, kind, is_cost_known):
    kind.set_up(bench, sim_desktop=0)
    most = bench.judge.ok("cuInit", 0) or bench.judge.ok("cuDeviceTotalMem_v2", OUT, 0) - 100 * MIB
    owner = bench.start(VRAMCAP, "run", "--group", "a", "--reserve", most, "--")
    owner.use() if is_cost_known else owner.pid()
    assert start_together([bench.start(VRAMCAP, "run", "--group", "b", "--")]) == [False]
    owner.use().alloc(most - kind.context)


def test_contexts_that_start_together_keep_to_the_users_budget(bench):
    machine = Machine(LINUX.set_up(bench, sim_context="500MiB", sim_context_ms=100))
    machine.append("vramcap/config.toml", '[user."*"]\nlimit = "2GiB"')
    askers = [machine.start("vramcap run -- ask", "bob") for _ in range(8)]
    for asker in askers:
        print(0, file=asker.process.stdin, flush=True)
    assert sum(bool(asker.process.stdout.readline()) for asker in askers) == 4
    assert bench.judge.figure("peak") == 2000 * MIB


@pytest.mark.parametrize("held", [0, 200 * MIB, 2 * GIB])
def test_on_wsl_a_neighbour_that_exits_does_not_hide_a_context(bench, held):
    neighbour = WSL.set_up(bench, sim_context="500MiB").start().use()
    held and neighbour.alloc(held)
    program = bench.start(env=bench.environment(preload=True, limit="2GiB"))
    program.ok("cuInit", 0)
    program.ok("cuDeviceTotalMem_v2", OUT, 0)
    starting = context_in_the_making(program)
    neighbour.finish()
    assert starting.finish()[0] == 0
    fill(program.use())
    assert 2 * GIB - BLOCK < program.figure("used") <= 2 * GIB


@pytest.mark.parametrize("order", [1, -1])
def test_on_wsl_a_context_is_still_charged_after_the_card_has_overflowed(bench, order):
    program = WSL.set_up(bench, sim_cards="12GiB", sim_wsl=1, sim_context="300MiB").under_run(
        "--spill", "4GiB"
    )
    for pointer in [program.alloc(mib * MIB) for mib in (10_000, 3000)][::order]:
        program.info()
        program.free(pointer)
        program.info()
    assert only_group(bench)["devices"][0]["used"] == program.figure("used") == 300 * MIB


@pytest.mark.parametrize("flags", [[], ["--strict"]], ids=["said", "strict"])
def test_run_names_a_descendant_that_has_lost_the_preload(bench, flags):
    first = shlex.join(map(str, job("hold=2")))
    launcher = "sh", "-c", f'{first}; LD_PRELOAD=libm.so.6 "$@"', "-"
    stranger = LINUX.set_up(bench).start().use()
    run = VRAMCAP, "run", "--limit", "1GiB", "--report", bench.folder / "r.json", *flags, "--"
    program = bench.start(*run, *launcher).use()
    program.alloc(2 * GIB)
    named = f"(pid {program.pid()}) holds GPU memory outside the cap"
    wait_until(lambda: named in program.stderr())
    assert program.finish() == (125 if flags else 0)
    assert "$LD_PRELOAD:" in program.stderr() and str(stranger.pid()) not in program.stderr()
    assert named in " ".join(json.loads((bench.folder / "r.json").read_text())["notes"])


@every_kind
def test_members_that_come_and_go_are_never_called_strays(bench, kind):
    one = shlex.join(map(str, job("hold=64", "sleep=30")))
    script = f"for _ in 1 2 3 4 5; do {one} & {VRAMCAP} run --limit 2GiB -- {one}; wait; done"
    ran = kind.set_up(bench).vramcap("run", "--strict", "--", "sh", "-c", script)
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.parametrize("location", [(2, 0), (3, 0)], ids=["host", "numa node"])
def test_a_default_host_pool_of_cuda_13_0_is_not_charged(bench, location):
    program = LINUX.set_up(bench, sim_cuda="13.0").capped(limit="1GiB")
    place = b"".join(it.to_bytes(4, "little") for it in location)
    pool = program.ok("cuMemGetDefaultMemPool", OUT, place, 1)
    program.ok("cuMemAllocFromPoolAsync", OUT, 2 * GIB, pool, 0)
    assert program.used() == program.figure("used") == LINUX.context
    assert program.code("cuMemAllocAsync", OUT, 2 * GIB, 0) == OUT_OF_MEMORY


@pytest.mark.parametrize(("vmm", "answer"), [("", 1), ("on", 1), ("off", 0)])
def test_vmm_off_hides_virtual_memory_from_the_driver_and_the_runtime(bench, vmm, answer):
    run = VRAMCAP, "run", "--simulate", "rtx5070-wsl", "--limit", "4GiB", "--"
    program = bench.start(*run, env=bench.environment(vmm=vmm)).use()
    assert program.ok("cuDeviceGetAttribute", OUT, 102, 0) == answer
    assert program.ok("cuDeviceGetAttribute", OUT, 75, 0) == 12
    by_runtime = """
value = ctypes.c_int(-1)
ctypes.CDLL(None).cudaDeviceGetAttribute(ctypes.byref(value), 102, 0)
result = value.value"""
    assert program.python(by_runtime) == answer


def test_private_simulated_cards_share_nothing_and_say_what_they_are(bench):
    bench.configure(sim_dir="")
    flags = "--simulate", "rtx3060", "--reserve", "10GiB"
    holder = bench.under_run(*flags)
    for command in job("hold=9000"), ["true"]:
        ran, report = run_reported(bench, command, *flags)
        assert (ran.returncode, ran.stderr) == (0, "")
        assert sum("simulated card" in note for note in report["notes"]) == 1
    assert holder.finish() == 0 and not any(bench.state_dir.iterdir())
