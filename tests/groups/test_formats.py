"""Processes of 0.1, whose state has format 1, beside this version's."""

import json
import shutil

import pytest
from support import DEPS, GIB, MIB, OUT_OF_MEMORY, wait_until
from support.groups import assert_room, kill
from support.machine import PRELOAD, Machine
from support.processes import has_ended

FIRST, LAST = DEPS / "released/bin/vramcap", DEPS / "released-0.1/bin/vramcap"
pytestmark = pytest.mark.skipif(not LAST.exists(), reason="0.1 is not in this clone's history")
each_release = pytest.mark.parametrize("old", [FIRST, LAST], ids=["first", "last"])


@each_release
@pytest.mark.parametrize("group", ["g", "g/child"])
def test_a_group_of_older_processes_is_not_shared_and_they_are_named(bench, old, group):
    veteran = bench.start(old, "run", "--group", "g", "--limit", "4GiB", "--").use()
    refused = bench.vramcap("run", "--group", group, "--", "echo", "started")
    assert (refused.returncode, refused.stdout) == (125, "")
    bare = bench.start(env=bench.environment(preload=True, group=group))
    assert bare.code("cuInit", 0) != 0
    for said in refused.stderr, bare.stderr(), bench.vramcap("health", "g").stdout:
        assert "older vramcap" in said and "restart them" in said
        # The first release keeps no descriptor open, by which its processes could be found.
        assert old == FIRST or f"(pid {veteran.pid()})" in said
    assert_room(veteran, 4 * GIB)
    veteran.finish()
    assert_room(bench.under_run("--group", group, "--limit", "2GiB"), 2 * GIB)


@each_release
def test_what_an_older_group_left_behind_is_removed(bench, old):
    veteran = bench.start(old, "run", "--group", "g", "--limit", "4GiB", "--").use()
    pid = veteran.pid()
    kill(veteran)
    wait_until(lambda: has_ended(pid))
    assert list(bench.state_dir.glob("g/*.ledger"))
    bench.vramcap("run", "--group", "g", "--", "true", check=True)
    assert not list(bench.state_dir.glob("*/*.ledger"))


@each_release
def test_an_older_job_cannot_enter_a_group_of_this_version(bench, old):
    member = bench.under_run("--group", "g", "--limit", "4GiB")
    refused = bench.execute(old, "run", "--group", "g", "--", "true")
    assert refused.returncode == 125 and "format version 2" in refused.stderr
    member.finish()
    assert bench.execute(old, "run", "--group", "g", "--", "true").returncode == 0


@each_release
def test_any_other_job_runs_and_takes_them_for_outside_programs(bench, old):
    bench.start(old, "run", "--group", "g", "--").use().alloc(4 * GIB)
    assert bench.vramcap("run", "--reserve", "9GiB", "--", "true").returncode == 75
    holder = bench.under_run("--group", "h", "--reserve", "6GiB")
    other = bench.under_run()
    assert other.try_alloc(2 * GIB + 2 * MIB) == OUT_OF_MEMORY
    holder.alloc(6 * GIB)
    assert holder.stderr() == ""


def test_an_older_job_with_nothing_to_share_runs_beside_this_version(bench):
    bench.under_run("--group", "g")
    assert_room(bench.start(LAST, "run", "--limit", "1GiB", "--").use(), GIB)
    listing = json.loads(bench.vramcap("status", "--json").stdout)
    assert "g" in [group["name"] for group in listing["groups"]]


@pytest.mark.parametrize("logs_out", [False, True], ids=["logged in", "logged out"])
@pytest.mark.parametrize("first", ["old", "new"])
def test_neither_version_lifts_a_users_budget(bench, first, logs_out):
    machine = Machine(bench)
    shutil.copy(LAST, bench.folder / "local/bin/vramcap-0.1")
    machine.append("vramcap/config.toml", '[user."*"]\nlimit = "4GiB"')
    old, new = "vramcap-0.1 run -- ask", "vramcap run -- ask"
    living = machine.start(old if first == "old" else new, "bob")
    assert living.gets(3000)
    if logs_out:
        machine.shell("rm -rf /dev/shm/*", check=True)
    later = [new, f"LD_PRELOAD={PRELOAD} ask"] if first == "old" else [old]
    for script in later:
        done = machine.shell(f"echo 3000 | {script}", "bob")
        assert done.returncode != 0 and not done.stdout.startswith("1")
        cause = "restart them under this version: " if first == "old" else "format version 2"
        assert "the budget of user bob" in done.stderr and cause in done.stderr, done.stderr
    assert machine.start(later[0], "alice").gets(3000)
    living.finish()
    assert machine.start(later[0], "bob").gets(3000)
