"""A reserve is a promise, and a queue waits for one."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import GIB, MIB, VRAMCAP, wait_until
from support.clients import pytorch
from support.groups import assert_room, background, fixture, groups, kill
from support.jobs import job
from support.waiters import NO_ROOM, has_waited_in_line, queued, without_the_drivers_delays


def waiting(bench):
    return [waiter for group in groups(bench) for waiter in group["waiting"]]


def test_siblings_cannot_take_a_reserve_and_its_free_does_not_move(bench):
    owner = bench.under_run("--group", "a", "--reserve", "4GiB", "--limit", "10GiB")
    other = bench.under_run("--group", "b")
    before = owner.info()
    assert_room(other, 8 * GIB)
    assert_room(bench.capped(limit="none"), 8 * GIB)
    pointer = other.alloc(7 * GIB)
    assert owner.info() == before
    owner.alloc(4 * GIB)
    assert_room(owner, GIB)
    other.free(pointer)
    assert_room(owner, 6 * GIB)
    owner.finish()
    assert_room(other, 12 * GIB)


def test_a_reserve_that_cannot_be_kept_exits_75(bench):
    def ask(size, *flags):
        done = bench.vramcap("run", "--reserve", size, *flags, "--", "true")
        return done.returncode, done.stderr

    code, said = ask("13GiB", "--queue")
    assert code == NO_ROOM and "can never fit" in said
    code, said = ask("2GiB", "--limit", "1GiB")
    assert code == 125 and "above the limit" in said
    bench.start().use().alloc(9 * GIB)
    code, said = ask("4GiB")
    assert code == NO_ROOM and "has 3 GiB" in said
    code, said = ask("4GiB", "--queue-timeout", "1s")
    assert code == NO_ROOM and "gave up" in said
    assert ask("3GiB") == (0, "")


def test_a_reserve_can_be_for_one_card_and_be_changed(bench):
    bench.configure(sim_cards="12GiB,12GiB")
    bench.under_run("--group", "a", "--reserve", "1=8GiB")
    other = bench.under_run()
    assert_room(other, 12 * GIB)
    assert_room(other.use(1), 4 * GIB)
    bench.vramcap("set", "a", "--reserve", "1=2GiB", check=True)
    assert_room(other, 10 * GIB)


def test_a_failure_well_within_a_small_reserve_is_not_put_down_to_memory(bench):
    failed = bench.vramcap("run", "--reserve", "1GiB", "--", *job("hold=64", "look", "exit=1"))
    assert (failed.returncode, failed.stderr) == (1, "")


def naps(pid):
    """How often the process has given up its core by itself."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])


def test_a_waiter_says_so_once_is_shown_idles_and_starts_when_the_holder_is_killed(bench):
    holder = bench.under_run("--reserve", "10GiB")
    waiter = queued(bench, "4GiB", "--label", "second")
    before = naps(waiter.process.pid)
    wait_until(lambda: naps(waiter.process.pid) >= before + 8)
    assert [(it["label"], it["reserve"]) for it in waiting(bench)] == [("second", 4 * GIB)]
    assert "waits for 4 GiB" in bench.vramcap("status").stdout
    kill(holder)
    waiter.use().alloc(4 * GIB)
    after_it_said_so = waiter.stderr().partition("waiting for a reserve")[2]
    assert without_the_drivers_delays(after_it_said_so).count("\n") == 1 and waiting(bench) == []


def test_a_killed_waiter_leaves_and_a_stopped_one_is_passed_by(bench):
    bench.under_run("--reserve", "10GiB")
    killed, stopped = queued(bench, "8GiB"), queued(bench, "8GiB")
    small = queued(bench, "1GiB")
    assert "2 jobs are ahead" in small.stderr()
    kill(killed)
    assert [it["position"] for it in sorted(waiting(bench), key=lambda it: -it["reserve"])] == [
        1,
        2,
    ]
    stopped.process.send_signal(signal.SIGSTOP)
    small.use().alloc(GIB)


def test_fifty_jobs_of_mixed_sizes_all_finish_in_order(bench):
    holder = bench.under_run("--reserve", "12GiB")
    sizes = random.Random(1).choices([512, 1024, 3000, 5000, 8000, 12288], k=50)
    # The order is that of the starts, which a process's id keeps and its first words may not.
    script = 'echo "$(cut -d" " -f22 /proc/$$/stat) $0" >>order; exec "$@"'
    with ExitStack() as stack:
        jobs = []
        for number, size in enumerate(sizes):
            flags = "--reserve", f"{size}MiB", "--limit", f"{size}MiB", "--queue", "--overhead", 0
            command = "sh", "-c", script, number, *job(f"hold={size}", "sleep=50")
            started = background(bench, VRAMCAP, "run", *flags, "--", *command, stderr=-1)
            jobs.append(stack.enter_context(started))
            said = jobs[-1].stderr.readline()
            if "waiting for the driver" in said:
                said = jobs[-1].stderr.readline()
            assert has_waited_in_line(said), said
        holder.finish()
        assert [it.wait(120) for it in jobs] == [0] * 50
        assert [without_the_drivers_delays(it.stderr.read()) for it in jobs] == [""] * 50
    lines = (bench.folder / "order").read_text().splitlines()
    assert [number for _, number in sorted(tuple(map(int, it.split())) for it in lines)] == [
        *range(50)
    ]
    assert bench.judge.figure("peak") <= 12 * GIB


@pytest.mark.parametrize("reserve", [0, 128 * MIB])
def test_no_level_is_passed_and_no_reserve_broken_while_members_are_killed_and_stopped(
    bench, reserve
):
    team, each = 512 * MIB, 320 * MIB
    bench.configure(overhead=0, log="error")
    bench.under_run("--group", "team", "--limit", team)
    owner = bench.under_run("--group", "team/owner", "--reserve", reserve)

    def race(stack, group, seed):
        environment = bench.environment(preload=True, group=group, limit=each)
        racers = background(bench, fixture(bench, "race"), 16, 200, seed, env=environment)
        return stack.enter_context(racers)

    # Alone, the racers meet their own group's limit; beside others, the team's.
    for names, most in ((["team/a/b"], each + reserve), (["team/a/b", "team/c"], team)):
        with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
            races = [race(stack, name, seed) for seed, name in enumerate(names, 1)]
            lines = [threads.submit(it.stdout.readline) for it in races]
            while reserve and not all(line.done() for line in lines):
                for pointer in [owner.alloc(reserve // 4) for _ in range(4)]:
                    owner.free(pointer)
            assert all(min(json.loads(line.result()).values()) > 10 for line in lines)
            assert most - reserve - 64 * MIB < bench.judge.figure("peak") <= most
        # The card has a dying racer's memory back before the ledgers do.
        wait_until(lambda: [len(it["members"]) for it in groups(bench)] == [2, 1])
        assert bench.judge.figure("used") == 0
    assert_room(owner, team)


@pytest.mark.clients
def test_two_pytorch_jobs_share_a_card_by_their_reserves(bench):
    flags = "--simulate", "12GiB", "--reserve", "4GiB", "--limit", "10GiB"
    first, second = pytorch(bench, *flags), pytorch(bench, *flags)
    assert [first.hold(name, GIB) for name in range(10)] == [True] * 8 + [False] * 2
    assert [second.hold(name, GIB) for name in range(5)] == [True] * 4 + [False]
    first.python("held.clear()")
    first.empty_cache()
    assert second.hold("more", 4 * GIB) and not second.hold("too much", GIB)
    assert first.hold("again", 4 * GIB)
    assert bench.judge.figure("peak") == 12 * GIB
