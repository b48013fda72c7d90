"""Budgets, reserves, `set`, the machine's policy and changed users, combined. The card has 12 GiB."""

import fcntl
import shlex
import tarfile
from contextlib import ExitStack

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, VRAMCAP
from support.compile import FIXTURES
from support.groups import assert_room, groups, kill
from support.jobs import job
from support.machine import PRELOAD, Machine
from support.program import OUT
from support.waiters import queued


def settings(bench, name):
    return next(group["settings"] for group in groups(bench) if group["name"] == name)


def test_a_limit_wins_over_the_reserves_inside_it(bench):
    jobs = [bench.under_run("--group", f"t/{name}", "--reserve", "4GiB") for name in "jk"]
    done = bench.vramcap("set", "t", "--limit", "4GiB", check=True)
    assert "the limit of 4 GiB cuts the 8 GiB that is reserved" in done.stderr
    assert [it.try_alloc(3500 * MIB) for it in jobs] == [0, OUT_OF_MEMORY]
    assert_room(bench.under_run("--group", "other"), 8 * GIB)


def test_a_member_that_changed_user_keeps_to_reserves_and_has_its_own(bench):
    machine, changed = Machine(bench), "setpriv --reuid 1234 ask"
    visitor = machine.start(f"vramcap run --group t --limit 4GiB -- {changed}")
    assert visitor.gets(0)
    owner = machine.start(f"vramcap run --group t/j --reserve 3GiB -- {changed}")
    assert owner.gets(0) and not visitor.gets(3000) and visitor.gets(1024)
    assert machine.start("vramcap run -- ask").gets(8192)
    assert owner.gets(3072) and not owner.gets(2)


@pytest.mark.parametrize("reserve", ["6GiB", "11GiB"], ids=["no room", "above the limit"])
def test_a_set_that_fails_changes_nothing(bench, reserve):
    bench.under_run("--group", "a", "--reserve", "8GiB")
    member = bench.under_run("--group", "b", "--limit", "2GiB")
    assert bench.vramcap("set", "b", "--limit", "10GiB", "--reserve", reserve).returncode in (
        75,
        125,
    )
    assert settings(bench, "b") == {"limit": "2GiB"}
    assert_room(member, 2 * GIB)


def test_giving_back_does_not_wait_behind_the_job_that_needs_it(bench):
    bench.under_run("--group", "a", "--reserve", "6GiB")
    waiter = queued(bench, "10GiB")
    bench.vramcap("set", "a", "--reserve", "1GiB", check=True)
    waiter.use().alloc(10 * GIB)


def test_an_idle_pool_and_a_dead_member_both_make_room(bench):
    bench.configure(group="g", limit="4GiB")
    program, doomed = bench.capped(), bench.capped()
    program.ok(
        "cuMemPoolSetAttribute", program.ok("cuDeviceGetDefaultMemPool", OUT, 0), 4, b"\xff" * 8
    )
    program.ok("cuMemFreeAsync", program.alloc_async(3 * GIB, 0), 0)
    program.ok("cuCtxSynchronize")
    doomed.alloc(600 * MIB)
    kill(doomed)
    program.alloc(3584 * MIB)


@pytest.mark.parametrize("variables", ["", "VRAMCAP_STATE_DIR=~/s VRAMCAP_GROUP=g"])
def test_a_process_that_began_before_the_policy_is_in_the_budget(bench, variables):
    machine = Machine(bench)
    early = machine.start(f"{variables} LD_PRELOAD={PRELOAD} ask", "bob")
    assert early.gets(3000)
    machine.append("vramcap/config.toml", '[user."*"]\nlimit = "4GiB"')
    late = machine.start("vramcap run -- ask", "bob")
    assert not late.gets(2000) and late.gets(1096) and not early.gets(2)


@pytest.mark.parametrize("table", ['users."*"', "User.bob", "usr"])
def test_a_mistyped_policy_fails_closed_for_a_user_with_a_file_of_their_own(bench, table):
    machine = Machine(bench)
    machine.append("vramcap/config.toml", f'[{table}]\nlimit = "4GiB"')
    machine.shell("mkdir -p .config/vramcap; touch .config/vramcap/config.toml", "bob")
    for script in (f"LD_PRELOAD={PRELOAD} ask", "vramcap run -- true"):
        done = machine.shell(script, "bob")
        assert done.returncode != 0 and "/etc/vramcap/config.toml" in done.stderr


def test_groups_that_have_ended_do_not_fill_the_state_folder(bench):
    machine = Machine(bench)
    machine.shell("mount -o remount,size=32m /dev/shm", check=True)
    one = f"echo 2 | VRAMCAP_GROUP=g$n VRAMCAP_LIMIT=1GiB LD_PRELOAD={PRELOAD} ask"
    assert machine.shell(f"for n in $(seq 150); do {one}; done").stdout == "1 1024\n" * 150


def test_a_nested_run_caps_its_whole_process_tree(bench):
    rank = shlex.join(map(str, job("probe=1500", "say", "sleep=60000")))
    launcher = f"for _ in 1 2 3 4; do {rank} & done | head -4 | xargs kill"
    inner = VRAMCAP, "run", "--limit", "2GiB", "--", "sh", "-c", launcher
    bench.judge.figure("used")
    bench.vramcap("run", "--limit", "10GiB", "--", *inner, check=True)
    assert bench.judge.figure("peak") == 1500 * MIB


def test_state_of_format_2_still_means_the_same(bench):
    """If this fails, a field has moved, and the layout needs a new format version.

    `team` has a limit of 10 GiB, and `team/job` in it a reserve of 6 GiB. Its
    member "trainer" holds 1 GiB, and was refused 20 GiB in the phase "load". "second" waits for 8.
    """
    bench.configure(sim_serial=1)
    with tarfile.open(FIXTURES / "groups/format-2.tar.xz") as archive:
        archive.extractall(bench.state_dir, filter="tar")
    with ExitStack() as files:
        # Stands in for the members, each of which is alive while its ticket's byte is locked.
        for path in bench.state_dir.glob("*/*.ledger"):
            file = files.enter_context(path.open("r+b"))
            tickets = int.from_bytes(file.read(24)[16:], "little")
            fcntl.lockf(file, fcntl.LOCK_EX, tickets, 1)
        found = {group["name"]: group for group in groups(bench)}
        assert found["team"]["settings"] == {"limit": "10GiB"}
        (device,), (member,) = found["team/job"]["devices"], found["team/job"]["members"]
        assert (device["reserve"], device["used"], device["limit"]) == (6 * GIB, GIB, 10 * GIB)
        assert (member["label"], device["largest_refused"]) == ("trainer", 20 * GIB)
        assert [(it["label"], it["reserve"]) for it in found["late"]["waiting"]] == [
            ("second", 8 * GIB)
        ]
        assert '"load"' in bench.vramcap("explain", "--group", "team/job").stdout
        assert_room(bench.capped(group="team"), 4 * GIB)
        assert_room(bench.capped(group="other", limit="none"), 6 * GIB)
        assert_room(bench.capped(group="team/job"), 9 * GIB)


def test_a_refusal_by_a_users_budget_looks_no_name_up(bench):
    """A directory service can take any time to answer."""
    machine = Machine(bench)
    machine.append("vramcap/config.toml", '[user."*"]\nlimit = "4GiB"')
    program = machine.start(f"LD_PRELOAD={PRELOAD} ask", "bob")
    assert program.gets(2)
    machine.shell("rm /etc/passwd; mkfifo /etc/passwd", check=True)
    assert not program.gets(5000)
    assert "in the budget of user bob" in program.stderr()
