"""`top`, as tmux shows it at 80 columns."""

import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import contextmanager

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, VRAMCAP, spark, wait_until
from support.cards import LINUX
from support.groups import SERVERS, kill
from support.waiters import queued

COLOUR = re.compile(r"\x1b\[(\d+;)*([34][0-8]|9[0-7])[;m]")


class Terminal:
    def __init__(self, bench):
        self.bench = bench

    def tmux(self, *arguments):
        done = self.bench.execute(SERVERS / "tmux", "-S", "tmux", "-f", os.devnull, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def showing(self, text):
        """The screen, once it matches `text`. The rest of it may still be an earlier frame's."""

        def screen():
            shown = self.tmux("capture-pane", "-p")
            return re.search(text, shown) and shown

        return wait_until(screen)


@contextmanager
def top(bench, rows=24):
    script = """before=$(stty -g)
        sh -c 'echo $$ >pid; exec "$0" top --interval 0.1' "$0"
        echo "ended with $?"; [ "$(stty -g)" = "$before" ] && echo restored; read -r _"""
    terminal = Terminal(bench)
    terminal.tmux("new-session", "-d", "-x", 80, "-y", rows, "sh", "-c", script, VRAMCAP)
    try:
        yield terminal
    finally:
        terminal.tmux("kill-server")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_top_follows_a_group(bench, no_color):
    with top(bench.configure(NO_COLOR=no_color)) as terminal:
        terminal.showing("no groups")
        program = bench.capped(group="team", limit="1GiB", spill="64MiB")
        program.alloc(512 * MIB)
        half = "(█+)(░+) +50% +512 MiB of 1 GiB"
        bar = re.search(half, terminal.showing(half))
        assert len(bar[1]) == len(bar[2])
        program.alloc(512 * MIB)
        program.alloc(32 * MIB)
        assert program.try_alloc(2 * GIB) == OUT_OF_MEMORY
        terminal.showing(r"refusals 1 \(largest 2 GiB\), spilled 32 MiB")
        terminal.showing("history .*▄█+ peak +1 GiB")
        terminal.showing(f"{program.pid()} +1 GiB +32 MiB +0 +plain")
        assert bool(COLOUR.search(terminal.tmux("capture-pane", "-pe"))) == (not no_color)
        kill(program)
        terminal.showing("no groups")


def test_top_shows_the_machines_memory_where_the_card_shares_it(bench):
    spark.with_its_meminfo(spark.set_up(bench)).under_run().alloc(20 * GIB)
    with top(bench) as terminal:
        terminal.showing(r"\ACard 0: 31.98 GiB of 121.7 GiB in use: \S+ 20.29 GiB")


def test_top_starts_with_the_real_card(bench):
    bench.start().use().alloc(3 * GIB)
    bench.capped(group="team", limit="1GiB").alloc(512 * MIB)
    bench.capped(limit="1GiB").alloc(512 * MIB)
    with top(bench) as terminal:
        terminal.showing(r"\ACard 0: 4 GiB of 12 GiB in use: \S+ 1 GiB, [a-z\s]+ vramcap\s+3\s+GiB")


def test_top_shows_a_waiter_until_its_turn(bench):
    holder = bench.under_run("--reserve", "10GiB")
    flags = "--reserve", "4GiB", "--queue", "--label", "second"
    waiter = bench.start(VRAMCAP, "run", *flags, "--")
    with top(bench) as terminal:
        terminal.showing(r"second \(pid \d+\) waits for 4 GiB, number 1 of its user's jobs")
        kill(holder)
        waiter.use().alloc(4 * GIB)
        terminal.showing(r"(?s)\A(?!.*waits).*4 GiB of 12 GiB in use")


def test_top_shows_the_queue_in_order_and_who_stepped_aside(bench):
    LINUX.set_up(bench).under_run("--reserve", "8GiB", "--preemptible", "--label", "sweep")
    bench.under_run("--reserve", "9GiB", "--queue", "--label", "urgent")
    queued(bench, "4GiB", "--label", "low", "--priority", -1)
    queued(bench, "5GiB", "--label", "high", "--priority", 2)
    with top(bench, rows=60) as terminal:
        terminal.showing(r"1\. high .*priority 2\n +waits for a reserve of 5 GiB")
        terminal.showing(r"2\. low .*priority -1\n +waits for .* 1 job is ahead")
        terminal.showing(r"Stepped aside:\n +sweep .*\n +for urgent")


def test_top_scrolls_and_survives_a_tiny_window(bench):
    for name in "first", "second", "third":
        bench.capped(group=name)
    with top(bench, rows=10) as terminal:
        first_page = terminal.showing(r"(?s)Card 0.*lines 1 to 9 of \d+")
        count = int(re.search(r"1 to 9 of (\d+)", first_page)[1])
        assert "third" not in first_page
        terminal.tmux("send-keys", "End")
        terminal.showing(f"(?s)third.*lines {count - 8} to {count} of {count}")
        terminal.tmux("resize-window", "-x", 4, "-y", 1)
        terminal.showing(r"\A q q\n\Z")
        terminal.tmux("resize-window", "-x", 80, "-y", 40)
        terminal.showing("(?s)first.*third")


@pytest.mark.parametrize("ending", ["q", "C-c", "SIGTERM"])
def test_top_gives_the_terminal_back(bench, ending):
    with top(bench) as terminal:
        terminal.showing("q quit")
        if ending == "SIGTERM":
            os.kill(int((bench.folder / "pid").read_text()), signal.SIGTERM)
        else:
            terminal.tmux("send-keys", ending)
        assert terminal.showing("restored").split() == ["ended", "with", "0", "restored"]


def test_top_ends_when_its_terminal_has_gone_and_no_signal_came(bench):
    outer, inner = pty.openpty()
    termios.tcsetwinsize(inner, (24, 80))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], inner)
    command = [VRAMCAP, "top", "--interval", "3600"]
    process = subprocess.Popen(command, env=bench.environment(), start_new_session=True, **streams)
    try:
        os.close(inner)
        with open(outer, "rb", buffering=0) as screen:
            shown = b""
            while b"quit" not in shown:
                shown += screen.read(4096)
        assert process.wait(30) == 125
    finally:
        process.kill()
        process.wait()
