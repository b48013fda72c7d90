"""What `run` itself asks of NVML, by the simulated card's own log of calls."""

import os
from pathlib import Path
from signal import SIGKILL, SIGSTOP, SIGTERM

import pytest
from bench.calls import READER
from support import GIB, MIB, VRAMCAP, wait_until
from support.calls import Calls
from support.cards import LINUX, launch
from support.groups import only_group, unshared
from support.waiters import submit, wait_for_wakeups

FREE, LIST = "nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetComputeRunningProcesses_v2"
NO_PRELOAD = "env", "-u", "LD_PRELOAD"


@pytest.fixture
def calls(bench):
    return Calls.on(LINUX.set_up(bench, sim_cards=",".join([LINUX.card] * 4)))


def wait_for_looks(calls, count):
    goal = len(calls.all(program=READER, function=FREE)) + count
    wait_until(lambda: len(calls.all(program=READER, function=FREE)) >= goal)


def cards_read(calls):
    reads = (it for it in calls.all(program=READER) if it.function in (FREE, LIST))
    return {it.card for it in reads}


def reader_of(calls):
    return wait_until(lambda: calls.all(program=READER))[-1].pid


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists()


def test_nothing_is_asked_until_a_process_of_the_job_loads_the_driver(bench, calls):
    bench.capped(group="shared").alloc(GIB)
    calls.clear()
    program = submit(bench, "--group", "shared")
    program.pid()
    wait_for_wakeups(program.process.pid, 20)
    assert calls.all() == []
    program.use()
    wait_until(lambda: calls.lists(program=READER))
    assert calls.all(pid=program.process.pid) == []


def test_an_idle_job_has_its_list_read_only_when_something_has_changed(bench, calls):
    program = bench.under_run()
    wait_for_looks(calls, 30)
    launch(program)
    held = bench.judge.figure("used")
    wait_until(lambda: only_group(bench)["devices"][0]["peak"] == held)
    wait_for_looks(calls, 3)
    assert 1 <= calls.lists(program=READER) <= 25
    assert {it.function for it in calls.all(program=READER, reads_a_list=True)} == {LIST}
    calls.clear()
    wait_for_looks(calls, 20)
    assert calls.lists(program=READER) == 0 and cards_read(calls) == {0}


def test_a_block_on_top_of_an_idle_members_launch_is_a_peak(bench, calls):
    busy = bench.under_run("--group", "g")
    launch(bench.capped(group="g"))
    for size in GIB, 2 * MIB:
        busy.alloc(size)
        wait_until(lambda: only_group(bench)["devices"][0]["peak"] == bench.judge.figure("used"))


def test_nvml_is_let_go_when_the_job_has_done_with_the_driver(bench, calls):
    program = bench.start(VRAMCAP, "run", "--", "sh", "-c", '"$@"; read -r _', "-").use()
    reader = reader_of(calls)
    os.kill(program.pid(), SIGKILL)
    wait_until(lambda: is_gone(reader))
    assert program.process.poll() is None


@pytest.mark.parametrize(
    ("flags", "visible", "launcher", "device", "expected"),
    [
        ([], None, NO_PRELOAD, 3, {0, 1, 2, 3}),
        ([], "2,1", NO_PRELOAD, 1, {1, 2}),
        (["--gpus", 1], "2", NO_PRELOAD, 0, {2}),
        ([], "2", [*NO_PRELOAD, "-u", "CUDA_VISIBLE_DEVICES"], 3, {0, 1, 2, 3}),
    ],
    ids=["all", "inherited", "picked", "lost with the preload"],
)
def test_a_stray_is_looked_for_on_the_cards_that_it_can_see(
    bench, calls, flags, visible, launcher, device, expected
):
    bench.configure(**{"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    stray = bench.start(VRAMCAP, "run", *flags, "--", *launcher)
    stray.ok("cuInit", 0)
    # It takes memory only after its cards have been listed and found empty.
    wait_until(lambda: all(calls.lists(program=READER, card=it) for it in expected))
    stray.use(device)
    wait_until(lambda: f"(pid {stray.pid()}) holds GPU memory outside the cap" in stray.stderr())
    assert cards_read(calls) == expected


def test_a_stray_with_a_name_and_a_file_that_are_not_utf_8_is_named(bench, calls):
    stray = bench.start(VRAMCAP, "run", "--", *NO_PRELOAD)
    stray.python(f"""
import mmap
ctypes.CDLL(None).prctl(15, b"a) \\xd0")
with open({bytes(bench.folder)!r} + b"/\\xff", "w+b") as file:
    file.truncate(4096)
    kept = mmap.mmap(file.fileno(), 0)""")
    stray.use()
    wait_until(lambda: f"a) \ufffd (pid {stray.pid()}) holds GPU memory" in stray.stderr())


@pytest.mark.parametrize("flags", [[], ["--wait"], ["--preemptible", "--reserve", "1GiB"]], ids=str)
@pytest.mark.parametrize("signal", [None, SIGTERM], ids=["exit", "SIGTERM"])
def test_a_reader_that_hangs_holds_nothing_up(bench, calls, flags, signal):
    program = bench.under_run(*flags)
    wait_for_looks(calls, 1)
    os.kill(reader := reader_of(calls), SIGSTOP)
    wait_for_wakeups(program.process.pid, 4, thread=program.process.pid)
    if signal:
        program.process.send_signal(signal)
        assert program.process.wait(30) == -signal
    else:
        assert program.finish() == 0
    assert is_gone(reader)


def test_wait_tells_the_reader_from_an_orphan_where_proc_shows_neither(bench, calls):
    script = 'exec 3<&0; { "$@" <&3; exit 9; } &'
    run = VRAMCAP, "run", "--wait", "--", "sh", "-c", script, "-"
    orphan = bench.start(*unshared(bench, "--pid", "--fork"), *run).use()
    wait_for_looks(calls, 1)
    assert orphan.finish() == 9
