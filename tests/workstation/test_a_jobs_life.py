"""A job's life under `run`, at its awkward moments. No work is lost, and no room is stranded."""

import contextlib
import fcntl
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, VRAMCAP, wait_until
from support.calls import Calls
from support.cards import LINUX, every_kind, fill
from support.compile import FIXTURES, compile_library
from support.groups import assert_room, background, groups
from support.jobs import job, verdict
from support.machine import Machine
from support.processes import children, has_ended, name_of
from support.program import OUT
from support.waiters import NO_ROOM, labels_in_queue, own_user, queued, submit, wait_for_wakeups

FOR_EVER = "say", "sleep=99999999"


def saver(mib):
    return sys.executable, "-S", FIXTURES / "workstation/saver.py", mib


def started(bench, *flags, command, **options):
    return background(bench, VRAMCAP, "run", *flags, "--", *command, **options)


def declare(bench, text):
    (bench.folder / "own.toml").write_text(text)
    return bench.configure(config=bench.folder / "own.toml")


def steps_aside(bench):
    return sum(own_user(bench)["steps_aside"].values())


def set_desktop(bench, size):
    bench.judge.call("vramcapSimSetDesktop", 0, size)


def test_the_children_of_a_gpu_process_get_sigterm_only_once_it_has_ended(bench):
    script = 'sleep 9999 & echo $!; sh -c \'sleep 9999 & echo $!; exec "$@"\' - "$@" & wait'
    flags = "--preemptible", "--reserve", "8GiB"
    with started(bench, *flags, command=("sh", "-c", script, "-", *saver(64))) as run:
        bystander, loader = (int(run.stdout.readline()) for _ in range(2))
        run.stdout.readline()
        waiter = queued(bench, "8GiB")
        assert run.stdout.readline() == "saving\n"
        wait_until(lambda: has_ended(bystander))
        wait_for_wakeups(run.pid, 10, thread=run.pid)
        assert not has_ended(loader)
        (bench.folder / "saved").touch()
        assert run.wait(20) == NO_ROOM and has_ended(loader)
        waiter.use()


def test_a_gpu_process_can_print_through_its_pipeline_while_it_saves(bench):
    script = 'sleep 9999 & echo $$ $!; "$@" 2>&1 | cat | tee log'
    flags = "--preemptible", "--reserve", "8GiB"
    with started(bench, *flags, command=("sh", "-c", script, "-", *saver(64))) as run:
        shell, bystander = map(int, run.stdout.readline().split())
        run.stdout.readline()
        readers = [it for it in children(shell) if name_of(it) in ("cat", "tee")]
        waiter = queued(bench, "8GiB")
        wait_until(lambda: has_ended(bystander))
        wait_for_wakeups(run.pid, 10, thread=run.pid)
        assert len(readers) == 2 and not any(map(has_ended, readers))
        assert run.stdout.readline() == "saving\n"
        (bench.folder / "saved").touch()
        assert run.wait(20) == NO_ROOM and all(map(has_ended, readers))
        waiter.use()


def test_jobs_that_share_a_reserve_step_aside_together_and_once(bench):
    bench.configure(sim_cards="8GiB")
    flags = "--preemptible", "--queue", "--group", "sweep", "--reserve", "6GiB"
    with (
        started(bench, *flags, command=job("hold=1024", *FOR_EVER)) as quick,
        started(bench, *flags, command=saver(1024)) as slow,
    ):
        assert quick.stdout.readline() and slow.stdout.readline()
        waiter = queued(bench, "5GiB")
        assert slow.stdout.readline() == "saving\n"
        wait_until(lambda: len(labels_in_queue(bench)) == 2)
        wait_for_wakeups(quick.pid, 8, thread=quick.pid)
        (bench.folder / "saved").touch()
        waiter.use().alloc(5 * GIB)
        assert steps_aside(bench) == 2 and bench.judge.figure("used") == 5 * GIB
        waiter.finish()
        assert quick.stdout.readline()


def test_a_cancelled_job_saves_in_peace_when_a_waiter_comes_and_stays_ended(bench):
    with started(bench, "--preemptible", "--queue", "--reserve", "8GiB", command=saver(64)) as run:
        run.stdout.readline()
        run.terminate()
        assert run.stdout.readline() == "saving\n"
        waiter = queued(bench, "8GiB")
        wait_until(lambda: steps_aside(bench))
        (bench.folder / "saved").touch()
        waiter.use().finish()
        assert (run.wait(30), run.stdout.read()) == (0, "saved\n")


@pytest.mark.parametrize("moment", ["as it saves", "as its command ends", "as it is back in line"])
def test_a_sigterm_is_not_lost_in_a_step_aside(bench, moment):
    with started(bench, "--preemptible", "--queue", "--reserve", "8GiB", command=saver(64)) as run:
        pid = int(run.stdout.readline().split()[1])
        waiter = queued(bench, "8GiB")
        assert run.stdout.readline() == "saving\n"
        if moment == "as it saves":
            run.terminate()
        elif moment == "as its command ends":
            run.send_signal(signal.SIGSTOP)
        (bench.folder / "saved").touch()
        wait_until(lambda: has_ended(pid))
        run.terminate()
        run.send_signal(signal.SIGCONT)
        waiter.use().finish()
        assert run.wait(30) == -signal.SIGTERM and "started" not in run.stdout.read()


@every_kind
def test_a_jobs_own_first_launch_is_no_other_program(bench, kind):
    program = kind.set_up(bench).under_run("--preemptible", "--headroom", "1GiB")
    module = program.ok("cuModuleLoadData", OUT, "image")
    fill(program, 2 * MIB)
    function = program.ok("cuModuleGetFunction", OUT, module, "kernel")
    program.ok("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, None, None)
    wait_for_wakeups(program.process.pid, 48, thread=program.process.pid)
    assert steps_aside(bench) == 0
    set_desktop(bench, bench.judge.figure("desktop") + 768 * MIB)
    assert program.process.wait(30) == NO_ROOM and "for other programs" in program.stderr()


def test_a_job_that_had_filled_the_card_comes_back_after_a_game(bench):
    LINUX.set_up(bench, sim_desktop="500MiB")
    command = job("share=98", "launch", *FOR_EVER)
    with started(bench, "--preemptible", "--queue", "--headroom", "1GiB", command=command) as run:
        assert run.stdout.readline()
        set_desktop(bench, 3 * GIB)
        wait_until(lambda: [it["awaited"] for it in own_user(bench)["queue"]] == ["other_programs"])
        set_desktop(bench, 700 * MIB)
        assert run.stdout.readline()


def test_a_waiter_does_not_hold_its_parents_declared_reserve(bench):
    declare(bench, '[group.team]\nreserve = "4GiB"')
    holder = bench.under_run("--reserve", "6GiB")
    member = queued(bench, "8GiB", "--group", "team/job")
    urgent = queued(bench, "10GiB", "--priority", 5)
    holder.finish()
    urgent.use().alloc(10 * GIB)
    urgent.finish()
    member.use().alloc(8 * GIB)
    assert {it["name"]: it["devices"][0]["reserve"] >> 30 for it in groups(bench)} == {
        "team": 4,
        "team/job": 8,
    }


@pytest.mark.parametrize("how", ["under run", "bare"])
def test_a_declared_reserve_is_there_again_after_a_step_aside(bench, how):
    declare(bench, '[group.ci]\nreserve = "6GiB"')
    with started(bench, "--group", "ci", "--preemptible", "--queue", command=job(*FOR_EVER)) as run:
        run.stdout.readline()
        urgent = bench.under_run("--reserve", "10GiB", "--queue")
        # It keeps the group alive, and has no say.
        wait_until(lambda: labels_in_queue(bench) == ["job.py"])
        run.send_signal(signal.SIGSTOP)
        urgent.finish()
        following = (
            bench.under_run("--group", "ci") if how == "under run" else bench.capped(group="ci")
        )
        assert_room(bench.under_run(), 6 * GIB)
        following.alloc(6 * GIB)


@pytest.mark.parametrize("moment", ["sleep", "fork"], ids=["in its bid", "before the start"])
def test_a_stopped_run_blocks_no_card_and_never_starts_without_its_reserve(bench, moment):
    stopper = compile_library("libstop_at.so", FIXTURES / "workstation/stop_at.c")
    environment = bench.environment(LD_PRELOAD=stopper, STOP_AT=moment)
    stopped = bench.start(VRAMCAP, "run", "--queue", "--reserve", "10GiB", "--", env=environment)
    wait_until(lambda: ") T" in Path(f"/proc/{stopped.process.pid}/stat").read_text())
    other = bench.under_run("--queue", "--reserve", "10GiB")
    stopped.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "waiting for" in stopped.stderr())
    other.alloc(10 * GIB)
    other.finish()
    stopped.use()
    assert_room(bench.under_run(), 2 * GIB)


@pytest.mark.parametrize("since", ["the start", "the wait"])
@pytest.mark.parametrize("ending", ["signal", "timeout"])
def test_a_waiter_can_be_ended_while_nvml_hangs(bench, since, ending):
    hang = bench.folder / "hang"
    bench.configure(sim_nvml_hangs_while=hang).under_run("--reserve", "10GiB")
    flags = ["--queue-timeout", "4s"] * (ending == "timeout")
    if since == "the start":
        hang.touch()
    waiter = submit(bench, "--reserve", "8GiB", "--queue", *flags)
    wait_until(lambda: "waiting for" in waiter.stderr())
    hang.touch()
    if ending == "signal":
        wait_until(lambda: "waiting for the driver" in waiter.stderr())
        waiter.process.terminate()
    assert waiter.process.wait(30) == (NO_ROOM if flags else -signal.SIGTERM)


def test_a_preemptible_job_ends_while_nvml_hangs(bench):
    hang = bench.folder / "hang"
    program = bench.configure(sim_nvml_hangs_while=hang).start(
        VRAMCAP, "run", "--preemptible", "--"
    )
    program.pid()
    hang.touch()
    wait_for_wakeups(program.process.pid, 6, thread=program.process.pid)
    assert program.finish() == 0


@contextlib.contextmanager
def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    try:
        yield writer
    finally:
        os.close(reader), os.close(writer)


def test_a_stderr_that_nobody_reads_holds_no_job_up(bench):
    with full_pipe() as stderr:
        flags = "--preemptible", "--reserve", "8GiB", "--queue"
        with started(bench, *flags, command=job(*FOR_EVER), stderr=stderr) as run:
            run.stdout.readline()
            bench.under_run("--reserve", "8GiB", "--queue")
            wait_until(lambda: labels_in_queue(bench))
            run.terminate()
            assert run.wait(30) == -signal.SIGTERM
        timed = "--reserve", "8GiB", "--queue-timeout", "1s"
        with started(bench, *timed, command=["true"], stderr=stderr) as run:
            assert run.wait(30) == NO_ROOM
        failing = "sh", "-c", '"$@" 2>&-', "-", *job("hold=99999")
        with started(bench, command=failing, stderr=stderr) as run:
            assert run.wait(30) == 1


def test_nothing_is_promised_while_the_cards_reader_cannot_answer(bench):
    calls, hang = Calls.on(bench), bench.folder / "hang"
    holder = bench.configure(sim_nvml_hangs_while=hang).under_run("--reserve", "10GiB")
    waiter = queued(bench, "6GiB")
    outsider = bench.start().use()
    hang.touch()
    for reader in {it.pid for it in calls.all(program="card-reader")}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(reader, signal.SIGKILL)
    outsider.alloc(9 * GIB)
    holder.process.kill()
    wait_until(lambda: "waiting for the driver" in waiter.stderr())
    hang.unlink()
    wait_until(lambda: "has 3 GiB" in own_user(bench)["queue"][0]["waits_for"])
    outsider.finish()
    waiter.use().alloc(6 * GIB)


@pytest.mark.parametrize(
    ("ending", "exit_"), [("signal", {"signal": 15}), ("timeout", {"code": NO_ROOM})]
)
def test_the_report_of_a_job_that_ended_in_the_queue_says_so(bench, ending, exit_):
    bench.under_run("--reserve", "10GiB")
    flags = [
        "--report",
        bench.folder / "report.json",
        *["--queue-timeout", "1s"] * (ending == "timeout"),
    ]
    waiter = queued(bench, "8GiB", *flags)
    if ending == "signal":
        waiter.process.terminate()
    waiter.process.wait(30)
    assert json.loads((bench.folder / "report.json").read_text())["exit"] == exit_
    said = json.dumps(verdict(bench))
    assert "It ended in the queue" in said and "by itself" not in said


def test_a_script_that_picks_another_card_is_told_and_reserves_nothing_there(bench):
    bench.configure(sim_cards="12GiB,12GiB").under_run("--reserve", "0=8GiB")
    flags = "--gpus", 1, "--reserve", "6GiB", "--", "env", "CUDA_VISIBLE_DEVICES=0"
    program = bench.start(VRAMCAP, "run", *flags).use()
    assert "was given device 1, and has left that for device 0" in program.stderr()
    assert_room(bench.under_run(), 4 * GIB)
    assert program.try_alloc(4 * GIB + 2 * MIB) == OUT_OF_MEMORY


@pytest.mark.parametrize("flags", [["--reserve", "4GiB"], ["--gpus", 1]], ids=str)
def test_set_keeps_a_reserve_on_its_card(bench, flags):
    bench.configure(sim_cards="12GiB,12GiB")
    bench.start(
        VRAMCAP, "run", "--group", "g", *flags, "--", env=bench.environment(CUDA_VISIBLE_DEVICES=1)
    ).use()
    bench.vramcap("set", "g", "--reserve", "8GiB", check=True)
    other = bench.under_run()
    assert_room(other, 12 * GIB)
    assert_room(other.use(1), 4 * GIB)
    bench.vramcap("set", "g", "--reserve", "0=2GiB", check=True)
    assert_room(other.use(0), 10 * GIB)


def old_kernel():
    return compile_library("libold_kernel.so", FIXTURES / "workstation/old_kernel.c")


def test_one_failed_accept_does_not_end_the_handover(bench):
    machine = Machine(bench)
    (bench.folder / "local/lib/old.so").write_bytes(old_kernel().read_bytes())
    run = "LD_PRELOAD=/usr/local/lib/old.so KERNEL_LACKS=descriptors vramcap run --limit 1GiB"
    assert machine.start(f"{run} -- setpriv --reuid 1234 ask").ask(2) == (True, 1024)


@pytest.mark.parametrize("lacks", ["pidfd", "NSpid"])
def test_descendants_are_ended_on_an_old_kernel(bench, lacks):
    environment = bench.environment(LD_PRELOAD=old_kernel(), KERNEL_LACKS=lacks)
    nested = "sh", "-c", 'trap : TERM; "$@" & wait; wait', "-", *saver(64)
    (bench.folder / "saved").touch()
    with started(
        bench, "--preemptible", "--reserve", "8GiB", command=nested, env=environment
    ) as run:
        run.stdout.readline()
        bench.under_run("--reserve", "8GiB", "--queue").finish()
        assert run.stdout.read() == "saving\nsaved\n"
    script = '(sh -c \'"$@" & wait\' - "$@" 2>&- &) | head -1'
    command = "sh", "-c", script, "-", *job("hold=1024", *FOR_EVER)
    done = bench.vramcap("run", "--kill-orphans", "--", *command, env=environment)
    assert f"(pid {int(done.stdout)})" in done.stderr and bench.judge.figure("used") == 0


def test_a_waiter_is_told_which_orphans_it_waits_behind(bench):
    command = "sh", "-c", '("$@" 2>&- &) | head -1', "-", *job("hold=8192", *FOR_EVER)
    orphan = int(bench.vramcap("run", "--", *command).stdout)
    try:
        waiter = queued(bench, "8GiB")
        assert (
            f"orphans of ended jobs hold memory: job.py (pid {orphan}) with 8 GiB"
            in waiter.stderr()
        )
    finally:
        os.kill(orphan, signal.SIGKILL)
    waiter.use()


def test_kill_orphans_ends_a_dead_holders_forked_children(bench):
    program = bench.under_run("--kill-orphans")
    program.alloc(GIB)
    innocent = program.python("import subprocess; result = subprocess.Popen(['sleep', '999']).pid")
    child = program.python("import signal; result = os.fork() or signal.pause()")
    os.kill(program.pid(), signal.SIGKILL)
    assert program.process.wait(30) == -signal.SIGKILL
    was_spared = not has_ended(innocent)
    os.kill(innocent, signal.SIGKILL)
    assert was_spared and has_ended(child) and f"(pid {child})" in program.stderr()
