"""Every way for a job to end, against every flag of `run`."""

import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from signal import SIGINT, SIGKILL, SIGSEGV, SIGTERM

import pytest
from support import ROOT, VRAMCAP, wait_until
from support.cards import LINUX
from support.groups import background, fixture, unshared
from support.processes import children, has_ended, name_of

FLAGS = {
    "none": [],
    "group": ["--group", "team/job"],
    "wait": ["--wait"],
    "report": ["--report", "out/report.json"],
    "strict": ["--strict"],
    "gate": ["--fail-if-peak", "1GiB"],
    "failed gate": ["--fail-if-peak", "2MiB"],
    "trace": ["--trace"],
    "queue": ["--reserve", "1GiB", "--queue", "--priority", 1],
    "gpus": ["--gpus", 1],
    "preemptible": ["--preemptible", "--queue", "--grace", "5s"],
    "kill-orphans": ["--kill-orphans"],
}
WAITING = ["wait", "report", "strict", "gate", "failed gate"]
GATE = {"failed gate": 3}
ONCE_ORPHANED = "(while kill -0 $$; do sleep 0.02; done 2>/dev/null; {}) &"
# By then `run` has noted which processes the command itself killed.
RUN_IS_IDLE = "while grep -qs '^State:.[RD]' /proc/$PPID/status; do :; done"
# Tests that were started in the background inherit an ignored SIGINT.
IN_FOREGROUND = "env", "--default-signal=INT"
# In one step. `rm -r` fails if `run` writes its report into the folder meanwhile.
LOSE_FOLDER = "mv out $(mktemp -d -p .)"
SLEEPS = "sh -c 'echo $$; exec sleep 600'; true"


def witnesses(pid):
    return [it for it in children(pid) if name_of(it) == "signal-witness"]


def pkill(pid):
    # Each takes its name once it has started, which may be after the command has.
    wait_until(lambda: len(witnesses(pid)) == 2)
    for target in [pid, *witnesses(pid)]:
        # The signal to `run` may have ended them all by now.
        with suppress(ProcessLookupError):
            os.kill(target, SIGTERM)


@dataclass
class Ending:
    script: str
    status: int
    otherwise: dict = field(default_factory=dict)
    """The flags with which the status is another."""
    event: Callable | None = None
    """Happens to `run`, once the script has printed the pid of a child."""


ENDINGS = {
    "success": Ending("true", 0, GATE),
    "failure": Ending("exit 7", 7),
    "crash": Ending("kill -SEGV $$", -SIGSEGV),
    "killed": Ending("kill -KILL $$", -SIGKILL),
    "success, no folder": Ending(LOSE_FOLDER, 0, GATE | {"report": 125}),
    "failure, no folder": Ending(f"{LOSE_FOLDER}; exit 7", 7),
    "crash, no folder": Ending(f"{LOSE_FOLDER}; kill -SEGV $$", -SIGSEGV),
    "orphan succeeds": Ending(ONCE_ORPHANED.format("true"), 0, GATE),
    "orphan fails": Ending(ONCE_ORPHANED.format("exit 9"), 0, dict.fromkeys(WAITING, 9)),
    "orphan crashes": Ending(
        ONCE_ORPHANED.format("exec sh -c 'kill -SEGV $$'"), 0, dict.fromkeys(WAITING, -SIGSEGV)
    ),
    "helper killed": Ending("sleep 600 & kill -KILL $!", 0, GATE),
    "orphan killed": Ending(
        ONCE_ORPHANED.format(f"{RUN_IS_IDLE}; exec sh -c 'kill -KILL $$'"),
        0,
        dict.fromkeys(WAITING, -SIGKILL),
    ),
    "both fail": Ending(ONCE_ORPHANED.format("exit 9") + " exit 7", 7),
    "SIGTERM": Ending(SLEEPS, -SIGTERM, event=lambda pid: os.kill(pid, SIGTERM)),
    "Ctrl-C": Ending(SLEEPS, -SIGINT, event=lambda pid: os.killpg(pid, SIGINT)),
    "pkill": Ending(SLEEPS, -SIGTERM, event=pkill),
    "SIGTERM, handled": Ending(
        "trap 'exit 5' TERM; sleep 600 & echo $!; wait", 5, event=lambda pid: os.kill(pid, SIGTERM)
    ),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_job_ends_as_it_would_without_us(bench, ending):
    ask, report = fixture(LINUX.set_up(bench), "ask"), bench.folder / "out/report.json"
    for name, flags in FLAGS.items():
        report.parent.mkdir(exist_ok=True)
        command = "sh", "-c", f'ulimit -c 0; echo 64 | "$0" >/dev/null; {ending.script}', ask
        with background(bench, *IN_FOREGROUND, VRAMCAP, "run", *flags, "--", *command) as run:
            if ending.event:
                child = int(run.stdout.readline())
                wait_until(lambda: name_of(child) == "sleep")  # noqa: B023
                ending.event(run.pid)
            assert run.wait(30) == ending.otherwise.get(name, ending.status), name
            if ending.event and name in WAITING:
                wait_until(lambda: has_ended(child))  # noqa: B023
        if name == "report" and LOSE_FOLDER not in ending.script:
            assert '"exit"' in report.read_text()


@pytest.mark.parametrize(("program", "status"), [("./missing", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_start_has_a_shells_status(bench, program, status):
    (LINUX.set_up(bench).folder / "out").mkdir()
    for name, flags in FLAGS.items():
        assert bench.vramcap("run", *flags, "--", program).returncode == status, name


def test_as_pid_1_a_waiter_ends_at_sigterm(bench):
    LINUX.set_up(bench).under_run("--reserve", "10GiB")
    launcher = unshared(bench, "--pid", "--fork", "--mount-proc")
    waiter = VRAMCAP, "run", "--reserve", "8GiB", "--queue", "--", "touch", "started"
    with background(bench, *launcher, *waiter, stderr=subprocess.PIPE) as outer:
        assert "waiting for" in outer.stderr.readline()
        os.kill(*children(outer.pid), SIGTERM)
        assert outer.wait(30) == 128 + SIGTERM
    assert not (bench.folder / "started").exists()


def test_the_triton_example_fails_when_its_server_crashes(bench):
    server = ONCE_ORPHANED.format("exec sh -c 'ulimit -c 0; kill -SEGV $$'")
    (bench.folder / "python3").write_text(f"#!/bin/sh\n{server}\n")
    (bench.folder / "python3").chmod(0o755)
    shutil.copy(ROOT / "examples/deploy/triton.sh", bench.folder)
    LINUX.set_up(bench, PATH=f"{bench.folder}:{VRAMCAP.parent}:{os.environ['PATH']}")
    assert bench.execute("triton.sh", "models").returncode == -SIGSEGV
