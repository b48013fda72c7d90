"""Preemptible jobs make way, and orphans are named or ended. Nothing else is touched."""

import os
import subprocess
import time
from signal import SIGKILL

import pytest
from support import GIB, MIB, VRAMCAP, wait_until
from support.cards import LINUX, WSL, every_kind
from support.clients import PYTORCH
from support.compile import FIXTURES
from support.groups import background, get, serving
from support.jobs import job
from support.waiters import NO_ROOM, labels_in_queue, own_user, queued, wait_for_wakeups


def set_desktop(bench, size):
    bench.judge.call("vramcapSimSetDesktop", 0, size)


def background_job(bench, size, *flags):
    return bench.under_run("--preemptible", "--reserve", size, *flags)


@every_kind
def test_as_few_step_aside_as_will_do_lowest_and_youngest_first(bench, kind):
    kind.set_up(bench, sim_desktop=0)
    fixed = bench.under_run("--reserve", "2GiB", "--priority", -9)
    old, young = (background_job(bench, "3GiB", "--label", it) for it in ("old", "young"))
    high = background_job(bench, "3GiB", "--priority", 1)
    young.alloc(2 * GIB)
    bench.under_run("--reserve", "3GiB", "--queue", "--label", "urgent").alloc(2 * GIB)
    assert young.process.wait(30) == NO_ROOM and "stepping aside for urgent" in young.stderr()
    assert fixed.pid() and old.pid() and high.pid()
    (who,) = own_user(bench)["stepped_aside"]
    assert who["label"] == "young" and "urgent" in who["reason"]
    assert "Stepped aside:\n  young" in bench.vramcap("status").stdout
    with serving(bench) as server:
        assert 'vramcap_steps_aside_total{cause="waiter"} 1' in get(server.port, "/metrics")[1]


def test_nobody_steps_aside_in_vain_or_for_an_equal(bench):
    LINUX.set_up(bench).under_run("--reserve", "6GiB")
    marked = background_job(bench, "4GiB")
    queued(bench, "4GiB", "--preemptible")
    queued(bench, "8GiB")
    wait_for_wakeups(marked.process.pid, 16, thread=marked.process.pid)
    assert marked.pid() and own_user(bench)["stepped_aside"] == []


def test_a_preemptible_job_starts_past_a_waiter_that_it_does_not_delay(bench):
    holder = LINUX.set_up(bench).under_run("--reserve", "6GiB")
    waiter = queued(bench, "10GiB")
    filler = background_job(bench, "4GiB")
    holder.finish()
    waiter.use().alloc(9 * GIB)
    assert filler.process.wait(30) == NO_ROOM


def test_the_whole_tree_is_killed_after_the_grace_and_no_other_member(bench):
    fellow = LINUX.set_up(bench).under_run("--group", "g")
    flags = "--group", "g", "--preemptible", "--grace", "1s"
    deaf = (
        "sh",
        "-c",
        'trap "" TERM; setsid "$@" & wait',
        "-",
        *job("hold=7000", "say", "sleep=99999"),
    )
    with background(bench, VRAMCAP, "run", *flags, "--", *deaf) as run:
        assert run.stdout.readline()
        bench.under_run("--reserve", "8GiB", "--queue").alloc(7 * GIB)
        assert run.wait(30) == NO_ROOM
    assert fellow.pid()


def test_with_queue_a_job_starts_anew_and_sigterm_still_ends_it(bench):
    flags = "--preemptible", "--reserve", "8GiB", "--queue", "--label", "sweep"
    command = job("hold=7000", "say", "sleep=99999")
    with background(LINUX.set_up(bench), VRAMCAP, "run", *flags, "--", *command) as run:
        first = run.stdout.readline()
        urgent = bench.under_run("--reserve", "8GiB", "--queue")
        wait_until(lambda: labels_in_queue(bench) == ["sweep"])
        urgent.finish()
        assert run.stdout.readline() not in ("", first)
        bench.under_run("--reserve", "8GiB", "--queue")
        wait_until(lambda: labels_in_queue(bench) == ["sweep"])
        run.terminate()
        assert run.wait(30) == -15


@pytest.mark.clients
def test_pytorch_makes_way_for_a_game_on_wsl_and_resumes_from_its_checkpoint(bench):
    unmarked = WSL.set_up(bench).under_run("--headroom", "2GiB")
    flags = "--simulate", WSL.card, "--preemptible", "--queue", "--headroom", "2GiB"
    command = VRAMCAP, "run", *flags, "--", PYTORCH, FIXTURES / "workstation/resumable.py"
    with background(bench, *command, stderr=subprocess.PIPE) as run:
        assert run.stdout.readline() == "from 0\n"
        wait_until((bench.folder / "stepped").exists)
        set_desktop(bench, 10_000 * MIB)
        steps = int(run.stdout.readline().removeprefix("to "))
        assert "for other programs" in run.stderr.readline()
        wait_until(lambda: bench.judge.figure("used") == WSL.context)
        assert "waiting for" in run.stderr.readline()
        # A lower bound, taken before the room comes back, so no load can break it.
        room_since = time.monotonic()
        set_desktop(bench, GIB)
        assert run.stdout.readline() == f"from {steps}\n" and steps > 0
        assert time.monotonic() - room_since >= 10
        (bench.folder / "done").touch()
        assert run.wait(60) == 0
    assert unmarked.pid()


@every_kind
@pytest.mark.parametrize("flags", [[], ["--kill-orphans", "--grace", "1s"]], ids=["named", "ended"])
def test_orphans_that_hold_gpu_memory(bench, kind, flags):
    script = 'trap "" TERM; sleep 99 >/dev/null 2>&1 & echo $!; (setsid "$@" 2>&- &) | head -1'
    command = "sh", "-c", script, "-", *job("hold=1024", "say", "sleep=99999")
    done = kind.set_up(bench).vramcap("run", *flags, "--", *command)
    innocent, holder = map(int, done.stdout.split())
    held = bench.judge.figure("used")
    for pid in [innocent] if flags else [innocent, holder]:
        os.kill(pid, SIGKILL)
    assert done.returncode == 0 and f"job.py (pid {holder})" in done.stderr, done.stderr
    assert f"(pid {innocent})" not in done.stderr
    assert held == (0 if flags else GIB + kind.context)
