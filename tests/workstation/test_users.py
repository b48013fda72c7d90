"""Reserves, the order and stepping aside hold between users, who log in for real."""

import json
import os
import re
import signal
import subprocess

import pytest
from support import GIB, MIB, wait_until
from support.cards import LINUX
from support.groups import assert_room, background, get
from support.machine import PRELOAD, THREE_USERS, Machine
from support.waiters import NO_ROOM, queued

BARE = f"LD_PRELOAD={PRELOAD} exec ask"


@pytest.fixture
def machine(bench):
    return Machine(bench.configure(sim_cards="12GiB"))


def run(machine, flags, user):
    """An `ask` that has started."""
    program = machine.start(f"exec vramcap run {flags} -- ask", user)
    assert program.gets(0)
    return program


def line(machine, user=None):
    return [it["user"] for it in machine.status("" if user else "--all-users", user)["line"]]


def test_two_users_who_come_at_once_get_a_card_each(bench):
    machine = Machine(bench.configure(sim_cards="rtx4090,rtx4090"))
    for _ in range(5):
        script = "exec vramcap run --gpus 1 --reserve 16GiB --queue -- ask"
        jobs = [machine.start(script, user) for user in ("alice", "bob")]
        assert all(it.gets(15_000) for it in jobs)
        assert all(bench.judge.figure("used", card) > 15_000 * MIB for card in (0, 1))
        assert [it.finish() for it in jobs] == [0, 0]


def test_three_users_with_four_jobs_each_all_finish_and_take_turns(bench):
    machine = Machine(LINUX.set_up(bench))
    holder = run(machine, "--reserve 11GiB", None)
    jobs = {
        user: [machine.queued("--reserve 8GiB", user) for _ in range(4)] for user in THREE_USERS
    }
    assert line(machine) == [*THREE_USERS] * 4
    holder.finish()
    for turn in zip(*jobs.values(), strict=True):
        for job in turn:
            assert job.gets(7900) and job.finish() == 0
    assert bench.judge.figure("peak") <= 8 * GIB


def test_who_holds_the_least_goes_first_whatever_the_priorities(machine):
    run(machine, "--reserve 2GiB", "alice")
    holder = run(machine, "--reserve 9GiB", "chen")
    alice = machine.queued("--reserve 8GiB --priority 9", "alice")
    bob = machine.queued("--reserve 8GiB", "bob")
    assert line(machine, "chen") == ["bob", "alice"]
    late = machine.shell("vramcap run --reserve 512MiB -- true", "chen")
    assert late.returncode == NO_ROOM and "ahead in the queue" in late.stderr
    holder.finish()
    assert bob.gets(8192) and line(machine) == ["alice"]
    bob.finish()
    assert alice.gets(8192)


def test_a_user_who_waits_for_their_own_budget_holds_nobody_else_up(machine):
    machine.write_policy('[user.alice]\nlimit = "6GiB"')
    run(machine, "--reserve 4GiB", "alice")
    run(machine, "--reserve 5GiB", "bob")
    assert "the budget of user alice" in machine.queued("--reserve 3GiB", "alice").stderr()
    assert run(machine, "--reserve 3GiB", "bob").gets(3072)


def test_a_preemptible_job_steps_aside_for_another_users_waiter_but_not_for_a_priority(machine):
    sweep = run(machine, "--preemptible --reserve 8GiB", "alice")
    assert sweep.gets(8000)
    rival = machine.queued("--preemptible --priority 9 --reserve 8GiB", "bob")
    assert "stepping aside" not in rival.stderr()
    assert run(machine, "--label secret --queue --reserve 8GiB", "chen").gets(8192)
    assert sweep.process.wait(30) == NO_ROOM
    assert "stepping aside for a job of user chen" in sweep.stderr()
    assert "secret" not in sweep.stderr()


def test_another_user_cannot_take_a_reserve_and_is_told_so(machine):
    alice, bob = run(machine, "--reserve 8GiB", "alice"), machine.start(BARE, "bob")
    assert alice.gets(3000)
    assert not bob.gets(4098) and bob.gets(4096)
    assert "reserved for other users" in bob.stderr()
    assert alice.gets(8192 - 3000)


def test_reserves_and_the_queue_hold_between_state_folders(bench):
    holder = bench.under_run("--reserve", "8GiB")
    elsewhere = "--state-dir", bench.folder / "elsewhere"
    assert_room(bench.under_run(*elsewhere), 4 * GIB)
    waiter = queued(bench, "8GiB", *elsewhere)
    assert bench.vramcap("run", "--reserve", "1GiB", "--", "true").returncode == NO_ROOM
    holder.finish()
    waiter.use().alloc(8 * GIB)


@pytest.mark.parametrize("whose", ["a group's", "a user's"])
def test_a_reserve_is_never_taken_in_a_race(bench, machine, whose):
    if whose == "a user's":
        machine.write_policy('[user.alice]\nreserve = "9GiB"')
    else:
        run(machine, "--reserve 9GiB", "alice")
    machine.install("racer")
    script = "exec vramcap run -- racer 2048 3000"
    racers = [machine.start(script, user).process for user in ("bob", "chen")]
    assert [it.stdout.readline() for it in racers] == ["ready\n"] * 2
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert sum(int(it.stdout.readline()) for it in racers) > 100, "they did not race"
    assert bench.judge.figure("peak") == 2 * GIB


def test_of_two_users_who_bid_at_once_one_gets_the_reserve(machine):
    for _ in range(10):
        jobs = [
            machine.start("exec vramcap run --reserve 8GiB -- ask", it) for it in ("alice", "bob")
        ]
        wait_until(lambda jobs=jobs: any(it.process.poll() is not None for it in jobs))
        assert sorted(it.finish() for it in jobs) == [0, NO_ROOM]


def test_everybody_sees_the_line_and_each_users_part_and_only_their_own_names(bench, machine):
    machine.write_policy('[user."*"]\nlimit = "6GiB"')
    bare = machine.start(BARE, "bob")
    assert bare.gets(5000) and not bare.gets(2000) and not bare.gets(2000)
    run(machine, "--reserve 3GiB", "alice")
    machine.queued("--reserve 5GiB --label secret-name --group secret-group", "chen")
    for viewer, flags, sees_names in (
        ("alice", "", False),
        ("chen", "", True),
        (None, "--all-users", True),
    ):
        listing, text = (
            machine.status(flags, viewer),
            machine.shell(f"vramcap status {flags}", viewer).stdout,
        )
        shares = {it["name"]: it["devices"] for it in listing["users"]}
        figures = [shares["bob"][0][it] for it in ("used", "budget", "refusals")]
        assert figures == [5000 * MIB, 6 * GIB, 2] and shares["alice"][0]["weight"] == 3 * GIB
        assert [(it["user"], it["reserve"]) for it in listing["line"]] == [("chen", 5 * GIB)]
        assert re.search(r"0 +4.88 GiB +0 B +6 GiB +2  bob", text), text
        assert ("secret" in json.dumps(listing)) == ("secret-name" in text) == sees_names
        assert sees_names or "1. a job of user chen, for 5 GiB" in text
    assert machine.shell("grep -rl secret /dev/shm", "alice").stdout == ""

    command = machine.command("exec vramcap serve --listen 127.0.0.1:0", "alice")
    with background(bench, *command, env=machine.environment, stderr=subprocess.PIPE) as server:
        _, text = get(int(server.stderr.readline().rpartition(":")[2]), "/metrics")
        os.kill(*machine.pids("alice", "vramcap", "^vramcap serve"), signal.SIGTERM)
    for name, figure in (
        ("used_bytes", 5000 * MIB),
        ("budget_bytes", 6 * GIB),
        ("refusals_total", 2),
    ):
        assert re.search(rf'vramcap_user_{name}{{device="GPU-[\w-]+",user="bob"}} {figure}\n', text)
    assert f'vramcap_line_bytes{{position="1",user="chen"}} {5 * GIB}' in text
    assert "secret" not in text


@pytest.mark.parametrize("script", [BARE, "exec vramcap run -- ask"], ids=["bare", "under run"])
def test_an_edit_of_the_policy_reaches_a_running_job(machine, script):
    job = machine.start(script, "bob")
    assert job.ask(1024) == (True, 12_288)
    for text, total in ('[user.bob]\nlimit = "2GiB"', 2048), ('[user."*"]\nlimit = "5GiB"', 5120):
        machine.write_policy(text)
        wait_until(lambda total=total: job.ask(0)[1] == total)
        assert not job.gets(total - 1022)
    machine.write_policy("[user.bob]\nlimit = 9")
    wait_until(lambda: job.ask(0)[1] == 5120 and "keeping to the machine's policy" in job.stderr())
    machine.write_policy('[user.alice]\nreserve = "8GiB"')
    wait_until(lambda: job.ask(0)[1] == 12_288)
    assert not job.gets(3074) and job.gets(3072)


def test_an_edit_of_the_policy_reaches_a_waiter(machine):
    machine.write_policy('[user.bob]\nlimit = "6GiB"')
    run(machine, "--reserve 4GiB", "bob")
    first, second = machine.queued("--reserve 4GiB", "bob"), machine.queued("--reserve 6GiB", "bob")
    machine.write_policy('[user.bob]\nlimit = "8GiB"')
    assert first.gets(4096)
    machine.write_policy('[user.bob]\nlimit = "5GiB"')
    assert second.process.wait(30) == NO_ROOM and "can never fit" in second.stderr()


def test_what_can_never_fit_beside_users_reserves_is_said_at_once(machine):
    machine.write_policy('[user.alice]\nreserve = "8GiB"')
    done = machine.shell("vramcap run --queue --reserve 5GiB -- true", "bob")
    assert (
        done.returncode == NO_ROOM and "has 4 GiB beside the reserves of other users" in done.stderr
    )
    assert run(machine, "--reserve 10GiB", "alice").finish() == 0
    assert machine.shell("vramcap doctor", "bob").returncode == 0
    machine.write_policy('[user.alice]\nreserve = "8GiB"\n[user.bob]\nreserve = "50%"')
    doctor = machine.shell("vramcap doctor", "bob")
    assert doctor.returncode == 1 and "add up to 14 GiB, and GPU 0 has only 12 GiB" in doctor.stdout


def test_a_job_within_its_users_reserve_waits_for_no_other_user(machine):
    machine.write_policy('[user.alice]\nreserve = "4GiB"')
    run(machine, "--reserve 6GiB", "bob")
    machine.queued("--reserve 6GiB", "chen")
    assert run(machine, "--reserve 4GiB", "alice").gets(4096)


def test_a_member_that_changed_user_is_counted_inside_its_reserve(machine):
    changed = machine.start("exec vramcap run --reserve 8GiB -- setpriv --reuid 1234 ask")
    assert changed.gets(6000)

    def as_bob_sees_it():
        return [
            it["used"] // MIB
            for user in machine.status("", "bob")["users"]
            for it in user["devices"]
        ]

    wait_until(lambda: as_bob_sees_it() == [6000])
    bob = machine.start(BARE, "bob")
    assert bob.gets(4096) and not bob.gets(2)
