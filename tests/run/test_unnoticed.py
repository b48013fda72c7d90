"""Ordinary programs and events give the same output, status and signals with vramcap as without.

To add a case, add a row to ROWS. Each also says what it must print, so that it cannot pass by
failing alike on both sides.
"""

import os
import pty
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGRTMAX, SIGRTMIN, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1

import pytest
from support import GIB, VRAMCAP, images, wait_until
from support.compile import FIXTURES, compile_program, cuda_headers, link_driver

SOURCES = FIXTURES / "unnoticed"
SIGNALS = [sys.executable, "-S", SOURCES / "signals.py"]
PATIENCE = 30


class Job:
    """A command at the head of a process group, and a record of all that it is seen to do."""

    def __init__(self, bench, command, env):
        pipe = subprocess.PIPE
        self.seen = []
        self.process = subprocess.Popen(
            [*map(str, command)],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            bufsize=0,
            env=env,
            cwd=bench.folder,
            process_group=0,
        )
        self.pid = self.process.pid

    def line(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"stuck: {self.seen}"
        self.seen.append(self.process.stdout.readline().decode().strip() or "end of output")

    def answer(self):
        self.process.stdin.write(b"\n")

    def wait_for(self, change):
        found = wait_until(lambda: os.waitid(os.P_PID, self.pid, change | os.WNOHANG))
        verb = "stopped" if change == os.WSTOPPED else "continued"
        self.seen.append(f"{verb} by {signal.Signals(found.si_status).name}")

    def members(self):
        """The pids in its process group, with the newest last."""
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                found += [pid] * (os.getpgid(pid) == self.pid)
        pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())
        return sorted(found, key=lambda pid: (pid - self.pid) % pid_max)

    def finish(self):
        output, errors = self.process.communicate(timeout=PATIENCE)
        return self.seen + output.decode().splitlines(), errors.decode(), self.process.returncode


def signalled(number, send, times=1):
    def events(job):
        job.line()
        for _ in range(times):
            send(job.pid, number)
            job.line()
            # This follows any second copy through `run`, so the next cannot merge with one.
            os.kill(job.pid, SIGRTMIN)
            job.line()
        os.kill(job.pid, SIGRTMAX)

    return events


def once(number, send, times=1):
    expected = ["ready", *[number.name, "SIGRTMIN"] * times]
    return Row(SIGNALS, expected, events=signalled(number, send, times))


def stopped(stop, resume):
    def events(job):
        job.line()
        stop(job)
        job.wait_for(os.WSTOPPED)
        resume(job)
        job.wait_for(os.WCONTINUED)
        job.answer()

    return events


def to_process(number):
    return lambda job: os.kill(job.pid, number)


def to_group(number):
    return lambda job: os.killpg(job.pid, number)


def to_the_program_itself(number):
    return lambda job: os.kill(job.members()[-1], number)


def stop_row(name, stop, resume, script="echo ready; read _; echo done"):
    expected = ["ready", f"stopped by {name}", "continued by SIGCONT", "done"]
    return Row(sh(script), expected, events=stopped(stop, resume))


def kill_the_group(job):
    job.line()
    os.killpg(job.pid, signal.SIGKILL)


def see_output_end(job):
    job.line()
    job.answer()


def see_input_end(job):
    job.line()
    closed = select.poll()
    closed.register(job.process.stdin, select.POLLERR)
    job.seen.append(f"input closed: {bool(closed.poll(1000 * PATIENCE))}")
    os.kill(job.pid, SIGTERM)


def sh(script):
    return ["sh", "-c", script]


def python(source):
    return [sys.executable, "-S", "-c", f"import os, signal, sys\n{source}"]


def within(script):
    """A shell script that starts the command as "$@"."""
    return ["bash", "-c", script, "bash"]


def sanitized(kind, *flags, arguments=()):
    source = SOURCES / "sanitized.c"
    return lambda _: [compile_program(source, f"-fsanitize={kind}", *flags), *arguments]


def musl_program(_=None):
    return [images.musl_program()]


def habit(name):
    def command(bench):
        return [compile_program(SOURCES / "habits.c", *cuda_headers(), *link_driver(bench)), name]

    return command


def driver_by_another_path(bench):
    compat = bench.folder / "compat"
    compat.mkdir(exist_ok=True)
    driver = shutil.copy(bench.card_libraries / "libcuda.so.1", compat)
    return python(f"""
import ctypes
ctypes.CDLL("libresolv.so.2", os.RTLD_NOW | os.RTLD_DEEPBIND)
cuda, context, block = ctypes.CDLL({driver!r}), ctypes.c_void_p(), ctypes.c_uint64()
print(cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), end=" ")
print(cuda.cuCtxSetCurrent(context), cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(4096)))
""")


@dataclass
class Row:
    command: list | Callable
    """Or a function from the bench to the command."""
    prints: list[str]
    status: int = 0
    events: Callable = lambda job: None
    caller: tuple | list = ()
    """What starts the command, or vramcap."""
    may_say: str | None = None
    """A pattern for lines of vramcap's own, which stderr may have as well."""
    same_errors: bool = True


READY_TO_PARENT = "os.kill(os.getppid(), signal.SIGUSR1); sys.stdin.read()"
HEAR_FROM_CHILD = """
import subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE):
    print("told:", bool(signal.sigtimedwait([signal.SIGUSR1], 20)))
"""
OPEN_DESCRIPTORS = "print([n for n in range(64) if os.path.exists(f'/proc/self/fd/{n}')])"
SIGNAL_STATE = ["grep", "-cE", r"^SigIgn.*[13579bdf]$|^SigBlk:\s0*$", "/proc/self/status"]
ORPHAN = (
    f"(while kill -0 $$; do sleep 0.01; done 2>/dev/null; exec {shlex.join(map(str, SIGNALS))}) &"
)
REFUSAL = "vramcap: .*refused"

ROWS = {
    "streams and status": Row(sh("echo out; echo err >&2; exit 42"), ["out"], 42),
    "death by a signal": Row(sh("kill -SEGV $$"), [], -signal.SIGSEGV),
    "a pipeline that is cut short": Row(
        ["yes"], ["y", "141"], caller=within('"$@" | head -1; echo $PIPESTATUS')
    ),
    "ignored and blocked signals": Row(
        SIGNAL_STATE, ["2"], caller=within('trap "" HUP; exec "$@"')
    ),
    "SIGINT to the process group": once(SIGINT, os.killpg, times=30),
    "SIGINT to the process": once(SIGINT, os.kill, times=3),
    "SIGTERM to the process group": once(SIGTERM, os.killpg, times=10),
    "SIGHUP to the process": once(SIGHUP, os.kill),
    "SIGUSR1 to the process": once(SIGUSR1, os.kill),
    "SIGTSTP that is caught, to the process": once(SIGTSTP, os.kill),
    "SIGTSTP that is caught, to the process group": once(SIGTSTP, os.killpg),
    "SIGINT to the process group of a session's leader": Row(
        SIGNALS,
        ["ready", *["SIGINT", "SIGRTMIN"] * 10],
        events=signalled(SIGINT, os.killpg, 10),
        caller=python(
            "os.setpgid(0, os.getpgid(os.getppid())); os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"
        ),
    ),
    "SIGTERM to a job that calls setpgid": Row(
        [*python("os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])"), *SIGNALS],
        ["ready", "SIGTERM", "SIGRTMIN"],
        events=signalled(SIGTERM, os.killpg),
    ),
    "SIGKILL to the process group": Row(
        sh("sleep 600 & echo ready; wait"), ["ready"], -signal.SIGKILL, kill_the_group
    ),
    "a signal to the parent": Row(
        python(READY_TO_PARENT), ["told: True"], caller=python(HEAR_FROM_CHILD)
    ),
    "a program that stops itself": stop_row(
        "SIGTSTP",
        lambda job: None,
        to_group(SIGCONT),
        "echo ready; kill -TSTP $$; read _; echo done",
    ),
    "stop and go, to the process group": stop_row("SIGTSTP", to_group(SIGTSTP), to_group(SIGCONT)),
    "stop and go, to the process": stop_row("SIGTSTP", to_process(SIGTSTP), to_process(SIGCONT)),
    "stop to the process group, go to the process": stop_row(
        "SIGSTOP", to_group(SIGSTOP), to_process(SIGCONT)
    ),
    "stop and go, by the program's own pid": stop_row(
        "SIGSTOP", to_the_program_itself(SIGSTOP), to_the_program_itself(SIGCONT)
    ),
    "closing stdout": Row(sh("exec >&-; read _"), ["end of output"], events=see_output_end),
    "closing stdin": Row(
        sh("exec <&-; echo ready; exec sleep 600"),
        ["ready", "input closed: True"],
        -SIGTERM,
        see_input_end,
    ),
    "closing another pipe": Row(
        sh("exec 7>&-; read _"),
        ["end of output"],
        events=see_output_end,
        caller=within('exec "$@" 7>&1 >/dev/null'),
    ),
    "closed and extra descriptors": Row(
        python(OPEN_DESCRIPTORS), ["[1, 9]"], caller=within('exec "$@" <&- 2>&- 9</dev/null')
    ),
    "AddressSanitizer": Row(sanitized("address"), ["hello"]),
    "AddressSanitizer finds a fault": Row(
        sanitized("address", arguments=["x"]), ["hello"], 1, same_errors=False
    ),
    "AddressSanitizer with options of its own": Row(
        sanitized("address", "-DOWN_OPTIONS", arguments=["x"]),
        ["hello"],
        7,
        same_errors=False,
        caller=["env", "ASAN_OPTIONS=verify_asan_link_order=0"],
    ),
    "LeakSanitizer": Row(sanitized("leak"), ["hello"]),
    "UndefinedBehaviorSanitizer": Row(sanitized("undefined"), ["hello"]),
    "musl": Row(musl_program, ["hello"], may_say="vramcap: warning: .* is linked to musl"),
    "CUDA": Row(habit("none"), ["fine"]),
    "pthread_cancel in a group of two": Row(habit("cancel"), ["fine"], may_say=REFUSAL),
    "RTLD_DEEPBIND, then the driver by another path": Row(driver_by_another_path, ["0 0 0 0"]),
    "a data file as descriptor 2": Row(habit("data"), ["0 bytes of data", "fine"]),
    "the first CUDA call on a 16 KiB stack": Row(habit("small-stack"), ["fine"]),
}


@pytest.fixture
def start(bench):
    jobs = []

    def start(*command, **variables):
        jobs.append(Job(bench, command, bench.environment(**variables)))
        return jobs[-1]

    yield start
    for job in jobs:
        if job.process.returncode is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.process.wait()


def run(*flags):
    return [VRAMCAP, "run", "--limit", "4GiB", *flags, "--"]


@pytest.mark.parametrize("name", ROWS)
def test_it_is_the_same_with_and_without_vramcap(bench, start, name):
    row = ROWS[name]
    command = row.command(bench) if callable(row.command) else row.command

    def observe(*launcher):
        job = start(*row.caller, *launcher, *command)
        row.events(job)
        printed, errors, status = job.finish()
        if row.may_say:
            errors = re.sub(f"(?m)^{row.may_say}.*\n", "", errors)
        return printed, status, errors if row.same_errors else bool(errors)

    alone = observe()
    assert alone[:2] == (row.prints, row.status), alone
    assert observe(*run()) == alone


def test_address_sanitizer_starts_under_a_bare_preload(bench, start):
    job = start(*sanitized("address")(bench), preload=True, limit="4GiB")
    assert job.finish()[::2] == (["hello"], 0)


@pytest.mark.parametrize("flags", [[], ["--simulate", "12GiB"]], ids=["plain", "simulated"])
def test_a_musl_program_that_a_script_starts_runs(start, flags):
    assert start(*run(*flags), "env", *musl_program()).finish() == (["hello"], "", 0)


def test_a_musl_program_runs_in_a_shell_that_env_has_capped(start):
    script = 'eval "$("$0" env --limit 4GiB)"; "$1"'
    assert start("sh", "-c", script, VRAMCAP, *musl_program()).finish()[::2] == (["hello"], 0)


def test_what_a_musl_program_starts_is_capped(bench):
    program = bench.start(*run(), *musl_program())
    assert program.process.stdout.readline() == "hello\n"
    program.use().alloc(3 * GIB)
    assert program.try_alloc(2 * GIB) == 2 and program.figure("used") == 3 * GIB
    assert "is linked to musl" in program.stderr()


def test_a_signal_to_every_process_that_looks_like_vramcap_arrives(start):
    def as_pkill_and_pidof_would(_, number):
        names = {pid: Path(f"/proc/{pid}") for pid in reversed(job.members())}
        for pid, entry in names.items():
            words = (entry / "cmdline").read_bytes().replace(b"\0", b" ").decode()
            program, comm = (entry / "exe").resolve(), (entry / "comm").read_text()
            if "vramcap run" in words or program == VRAMCAP.resolve() or "vramcap" in comm:
                os.kill(pid, number)

    job = start(*run(), *SIGNALS)
    signalled(SIGTERM, as_pkill_and_pidof_would)(job)
    assert job.finish() == (["ready", "SIGTERM", "SIGRTMIN"], "", 0)


def test_an_orphan_that_is_waited_for_gets_each_signal_once(start):
    job = start(*run("--wait"), *sh(ORPHAN))
    signalled(SIGTERM, os.killpg, times=10)(job)
    assert job.finish() == (["ready", *["SIGTERM", "SIGRTMIN"] * 10], "", 0)


def test_waiting_for_an_orphan_can_be_stopped_and_continued(start):
    job = start(*run("--wait"), *sh(ORPHAN))
    job.line()
    os.killpg(job.pid, SIGTSTP)
    job.line()
    job.wait_for(os.WSTOPPED)
    os.killpg(job.pid, SIGCONT)
    os.kill(job.pid, SIGRTMAX)
    assert job.finish() == (["ready", "SIGTSTP", "stopped by SIGTSTP"], "", 0)


@pytest.mark.parametrize("launcher", [[], run()], ids=["alone", "under run"])
@pytest.mark.parametrize(
    ("prelude", "keys"),
    [("os.kill(os.getpid(), signal.SIGTSTP)", ""), ("", "\x1a"), ("os.setpgid(0, 0)", "\x1a")],
    ids=["stops itself", "Ctrl-Z", "Ctrl-Z after setpgid"],
)
def test_an_interactive_shell_gets_the_terminal_back(bench, launcher, prelude, keys):
    script = bench.folder / "program.py"
    script.write_text(
        f"import os, signal\nprint('first', input().upper())\n{prelude}\n"
        "print('second', input().upper())\nprint('third', input().upper())\nraise SystemExit(42)"
    )
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    bash = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    shell = subprocess.Popen(bash, env=bench.environment(), **streams)

    def type_and_see(text, expected):
        os.write(terminal, text.encode())
        screen = ""
        while expected not in screen:
            assert select.select([terminal], [], [], PATIENCE)[0], f"no {expected!r} in {screen!r}"
            screen += os.read(terminal, 1).decode(errors="replace")

    try:
        command = shlex.join(map(str, [*launcher, sys.executable, "-S", script]))
        type_and_see(f"{command}\none\n", "first ONE")
        if keys:
            type_and_see("two\n", "second TWO")
        type_and_see(keys, "Stopped")
        type_and_see("fg; echo status $?\n" + ("" if keys else "two\n") + "three\n", "third THREE")
        type_and_see("", "status 42")
    finally:
        os.close(terminal)
        os.close(its_end)
        shell.wait(PATIENCE)
