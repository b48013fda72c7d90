"""What one user reads of another is not trusted, and costs little. The card has 12 GiB."""

import os
import re
import signal
from pathlib import Path

import pytest
from support import wait_until
from support.machine import PRELOAD, Machine
from support.processes import children, has_ended

BARE = f"LD_PRELOAD={PRELOAD} exec ask"
NOTICES = "/dev/shm/vramcap-notice-*"


@pytest.fixture
def machine(bench):
    return Machine(bench.configure(sim_cards="12GiB"))


def idle_holder(machine, reserve):
    """Alice's, with no `run` that would mend its notice."""
    holder = machine.start(f"VRAMCAP_RESERVE={reserve} {BARE}", "alice")
    assert holder.gets(1024)
    return holder


DAMAGE = {
    "empty": "truncate -s 0 $it",
    "cut short": "truncate -s 5000 $it",
    "huge": "truncate -s 1T $it",
    "noise": "head -c 600000 /dev/urandom | dd of=$it conv=notrunc",
    "noise in its rows": "head -c 600000 /dev/urandom | dd of=$it bs=536 seek=1 conv=notrunc",
    "all ones": r"head -c 600000 /dev/zero | tr '\0' '\377' | dd of=$it bs=272 seek=1 conv=notrunc",
    "fifo": "rm $it; mkfifo $it",
    "symlink": "rm $it; ln -s /dev/zero $it",
    "folder": "rm $it; mkdir $it",
    "open to others": "chmod 666 $it",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_notice_is_passed_by(machine, damage):
    machine.write_policy('[user.alice]\nreserve = "2GiB"')
    idle_holder(machine, "8GiB")
    bob = machine.start(BARE, "bob")
    assert not bob.gets(4098)
    script = f"set -e; for it in $(find {NOTICES} -user alice); do {damage}; done"
    machine.shell(script, "alice", check=True)
    # Her use is then an outside program's, and all that the policy gives her is left free.
    wait_until(lambda: bob.gets(9 * 1024))
    assert not bob.gets(2)
    bob.finish()
    assert machine.shell("vramcap run --reserve 9GiB --queue -- true", "bob").returncode == 0
    assert machine.status("", "bob")["line"] == []


def test_a_notice_counts_only_up_to_its_users_budget(machine):
    idle_holder(machine, "10GiB")
    machine.write_policy('[user.alice]\nlimit = "3GiB"')
    bob = machine.start(BARE, "bob")
    assert not bob.gets(9 * 1024 + 2) and bob.gets(9 * 1024)


@pytest.mark.parametrize("company", ["none", "an idle process", "a reader's lock"])
def test_what_a_killed_job_left_counts_for_nothing(machine, company):
    if company == "an idle process":
        assert machine.start(BARE, "alice").gets(0)
    job = machine.start("exec vramcap run --reserve 10GiB -- ask", "alice")
    assert job.gets(1024)
    if company == "a reader's lock":
        machine.install("read_lock")
        locker = machine.start(f"exec read_lock {NOTICES}", "chen")
        assert locker.process.stdout.readline()
    (run,) = children(job.process.pid)
    tree = children(run)
    os.kill(run, signal.SIGKILL)
    job.process.wait(30)
    wait_until(lambda: all(map(has_ended, tree)))
    assert len(machine.pids("alice", "ask")) == (company == "an idle process")
    assert machine.shell(f"ls {NOTICES}").stdout
    assert machine.start(BARE, "bob").gets(12 * 1024)


def test_a_reserve_outlasts_a_logout_that_deletes_its_notice(machine):
    assert machine.start("exec vramcap run --reserve 8GiB -- ask", "alice").gets(2048)
    machine.shell("rm -rf /dev/shm/*", check=True)
    wait_until(
        lambda: (
            [
                it["weight"] >> 30
                for user in machine.status("", "bob")["users"]
                for it in user["devices"]
            ]
            == [8]
        )
    )
    bob = machine.start(BARE, "bob")
    assert not bob.gets(4098) and bob.gets(4096)


def test_a_notice_goes_with_its_last_run(machine):
    machine.shell("echo 1 | vramcap run --reserve 1GiB -- ask", "alice", check=True)
    assert machine.shell(f"ls {NOTICES}").stdout == ""


def test_a_request_costs_no_more_after_other_users_processes_have_ended(machine):
    machine.write_policy('[user.alice]\nreserve = "4GiB"')
    assert machine.start(BARE, "alice").gets(1024)
    bob = machine.start(BARE, "bob")
    assert bob.gets(2)
    (pid,) = machine.pids("bob", "ask")

    def reads():
        return int(re.search(r"syscr: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])

    def reads_per_request():
        before = reads()
        assert all(bob.gets(2) for _ in range(300))
        return (reads() - before) / 300

    at_first = reads_per_request()
    crowd = f"for n in $(seq 100); do echo 2 | LD_PRELOAD={PRELOAD} ask & done; wait"
    machine.shell(crowd, "alice", check=True)
    # Each answer takes an allocation and a query. On a slow machine, each may list the notices too.
    # A look at a page takes three reads: one for its head, and two that agree for its rows.
    assert reads_per_request() < at_first + 2 < 21
