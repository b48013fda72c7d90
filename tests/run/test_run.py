"""`vramcap run` stands between a command and its caller without either noticing."""

import os
import pty
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import GIB, VRAMCAP, wait_until


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["--", "sh", "-c", "exit 42"], 42),
        (["--", "sh", "-c", "kill -USR1 $$"], -signal.SIGUSR1),
        (["--", "no-such-program"], 127),
        (["--", "/etc/passwd"], 126),
        (["--no-such-flag", "--", "true"], 125),
        (["--simulate", "12", "--", "true"], 125),
    ],
)
def test_exit_status(bench, command, status):
    assert bench.vramcap("run", *command).returncode == status


def test_arguments_streams_and_other_preloads_pass_through(bench):
    script = 'cat; printf "%s|" "$@" "$LD_PRELOAD"'
    environment = bench.environment(LD_PRELOAD="libm.so.6")
    words = ["sh", "-c", script, "sh", "a b", "--limit", ""]
    done = bench.vramcap("run", "--limit", "1G", "--", *words, input="in|", env=environment)
    assert done.stdout == f"in|a b|--limit||libm.so.6:{bench.preload}|"


def test_simulate_needs_no_driver_and_leaves_nothing_behind(bench):
    environment = {name: value for name, value in bench.base.items() if "SIM" not in name}
    flags = ["--simulate", "6GiB", "--limit", "50%"]
    program = bench.start(VRAMCAP, "run", *flags, "--", env=environment).use()
    assert program.info() == (3 * GIB, 3 * GIB)
    assert program.finish() == 0
    assert list(bench.state_dir.iterdir()) == []


def test_a_signal_reaches_the_command(bench):
    program = bench.under_run()
    program.python("import signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(7))")
    program.process.terminate()
    assert program.process.wait(30) == 7


def test_killing_vramcap_kills_the_command(bench):
    program = bench.under_run()
    program.alloc(GIB)
    program.process.kill()
    wait_until(lambda: bench.judge.figure("used") == 0)


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(bench):
    script = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGRTMIN])
print("ready", sys.stdin.isatty(), flush=True)
signal.sigwaitinfo([signal.SIGINT])
print("got it", flush=True)
signal.sigwaitinfo([signal.SIGRTMIN])
sys.exit(1 if signal.SIGINT in signal.sigpending() else 9)
"""
    terminal, other_end = pty.openpty()
    command = ["setsid", "--ctty", VRAMCAP, "run", "--", sys.executable, "-c", script]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    process = subprocess.Popen(command, env=bench.environment(), **streams)
    with open(terminal, "r+b", buffering=0) as screen:
        assert screen.readline() == b"ready True\r\n"
        screen.write(b"\x03")
        assert b"got it" in screen.readline()
        # This follows any second SIGINT through `run`.
        process.send_signal(signal.SIGRTMIN)
        assert process.wait(30) == 9
    os.close(other_end)


def test_ignored_signals_stay_ignored(bench):
    def ignored(*launcher):
        script = 'trap "" HUP PIPE; exec "$@" grep SigIgn /proc/self/status'
        return bench.execute("bash", "-c", script, "bash", *launcher).stdout

    assert ignored(VRAMCAP, "run", "--") == ignored() != ""


def test_the_library_is_checked_before_the_start(bench):
    # Root would pass over pytest's closed folders, for one whose library other tests have mapped.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        environment = bench.environment(XDG_DATA_HOME=folder)
        show = ["run", "--", "printenv", "LD_PRELOAD"]
        preload = bench.vramcap(*show, env=environment).stdout.strip()
        library = Path(preload.replace("$PLATFORM/", ""))
        assert Path(folder) in library.parents
        library.write_bytes(b"damaged")
        assert bench.vramcap(*show, env=environment).stderr == ""
        assert library.read_bytes() == bench.library.read_bytes()
