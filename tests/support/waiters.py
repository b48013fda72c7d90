"""Jobs in a user's queue."""

import json
import re
from contextlib import suppress
from pathlib import Path

from support import VRAMCAP, wait_until

NO_ROOM = 75


def submit(bench, *flags):
    """A puppet behind `run`, which may not have started yet."""
    return bench.start(VRAMCAP, "run", *flags, "--")


def has_waited_in_line(said):
    """A job that only waits for a slow driver has no place in the line yet."""
    return re.search(r"waiting for (?!the driver)|gave up waiting", said)


def without_the_drivers_delays(said):
    """When a reading of the cards is 3 seconds late, a waiter says so, and then again what it waits
    for. This leaves out both."""
    return re.sub(r"vramcap: waiting for the driver.*\n(vramcap: waiting for .*\n)?", "", said)


def queued(bench, size, *flags):
    """A puppet whose `run` has said that it waits."""
    program = submit(bench, "--reserve", size, "--queue", *flags)
    wait_until(lambda: has_waited_in_line(program.stderr()))
    return program


def own_user(bench):
    (user,) = json.loads(bench.vramcap("status", "--json", check=True).stdout)["users"]
    return user


def labels_in_queue(bench):
    return [job["label"] for job in own_user(bench)["queue"]]


def wakeups(pid, thread="*"):
    """How often a process's threads have waited and woken. `run` does that once or twice a look."""
    total = 0
    for status in Path(f"/proc/{pid}/task").glob(f"{thread}/status"):
        with suppress(OSError):
            total += int(re.search(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", status.read_text())[1])
    return total


def wait_for_wakeups(pid, count, thread="*"):
    """For a test that something does not happen: `run` has had so many chances to do it."""
    goal = wakeups(pid, thread) + count
    wait_until(lambda: wakeups(pid, thread) >= goal)
