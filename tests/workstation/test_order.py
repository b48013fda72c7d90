"""Which job starts, and on which card."""

import signal

import pytest
from support import GIB, VRAMCAP, wait_until
from support.cards import LINUX, every_kind
from support.groups import get, kill, serving
from support.program import OUT
from support.waiters import NO_ROOM, labels_in_queue, own_user, queued, submit


def card_of(program):
    assert program.use().ok("cuDeviceGetCount", OUT) == 1
    return program.python("result = os.environ['CUDA_VISIBLE_DEVICES']")


@every_kind
def test_eight_jobs_run_four_at_a_time_each_on_one_card(bench, kind):
    kind.set_up(bench, sim_cards=f"{kind.card},{kind.card}", sim_desktop=0)
    running = [bench.under_run("--gpus", 1, "--reserve", "5GiB", "--queue") for _ in range(4)]
    waiting = [queued(bench, "5GiB", "--gpus", 1) for _ in range(4)]
    cards = [*map(card_of, running)]
    assert cards[0] != cards[1] and sorted(map(cards.count, cards)) == [2] * 4
    for job in running:
        job.alloc(5 * GIB - kind.context)
    assert [bench.judge.figure("used", card) for card in (0, 1)] == [10 * GIB] * 2
    for ended, card, waiter in zip(running, cards, waiting, strict=True):
        kill(ended)
        assert card_of(waiter) == card
        waiter.alloc(5 * GIB - kind.context)


def test_gpus_takes_the_cards_with_most_room_among_the_visible(bench):
    bench.configure(sim_cards="rtx3060,rtx4090,rtx3060,a100", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    bench.start().use(0).alloc(GIB)
    job = bench.configure(CUDA_VISIBLE_DEVICES="0,1,2").under_run("--gpus", 2)
    assert job.ok("cuDeviceGetCount", OUT) == 2
    job.use(1)
    assert [bench.judge.figure("used", card) > 0 for card in (1, 2, 3)] == [True, True, False]


def shown_to(job):
    return job.python(
        "result = [os.environ[f'CUDA_{it}'] for it in ('VISIBLE_DEVICES', 'DEVICE_ORDER')]"
    )


def cards_in_use(bench, count):
    return [card for card in range(count) if bench.judge.figure("used", card)]


@pytest.mark.parametrize(
    ("inherited", "picked"),
    [
        ({}, 2),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, 0),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a1"}, 1),
    ],
    ids=str,
)
def test_gpus_gives_nvidia_smis_number_whatever_was_inherited(bench, inherited, picked):
    # Fastest first, these are 2, 1 and 0.
    job = bench.configure(sim_cards="rtx3060,l4,h100", **inherited).under_run("--gpus", 1)
    assert shown_to(job) == [str(picked), "PCI_BUS_ID"]
    assert cards_in_use(bench, 3) == [picked]


def test_gpus_inside_gpus_picks_among_the_outer_runs_cards(bench):
    bench.configure(sim_cards="rtx3060,l4,h100")
    job = bench.start(VRAMCAP, "run", "--gpus", 2, "--", VRAMCAP, "run", "--gpus", 2, "--")
    assert sorted(shown_to(job)[0].split(",")) == ["1", "2"]
    job.use(0).use(1)
    assert cards_in_use(bench, 3) == [1, 2]


def test_an_urgent_job_that_fits_passes_a_waiter_that_does_not(bench):
    holder = LINUX.set_up(bench).under_run("--reserve", "8GiB")
    large = queued(bench, "8GiB", "--label", "large")
    queued(bench, "1GiB", "--label", "small")
    bench.under_run("--reserve", "2GiB", "--priority", 1).alloc(GIB)
    urgent = queued(bench, "9GiB", "--label", "urgent", "--priority", 5)
    assert labels_in_queue(bench) == ["urgent", "large", "small"]
    holder.finish()
    urgent.use().finish()
    large.use()


def test_a_waiter_that_only_other_programs_hold_up_blocks_nobody(bench):
    LINUX.set_up(bench).start().use().alloc(6 * GIB)
    assert "only other programs" in queued(bench, "8GiB").stderr()
    assert bench.vramcap("run", "--reserve", "2GiB", "--", "true").returncode == 0


def test_a_users_whole_tree_has_one_order(bench):
    first = LINUX.set_up(bench).under_run("--group", "sweep/j0", "--reserve", "8GiB")
    second = queued(bench, "8GiB", "--group", "sweep/j1", "--label", "j1")
    later = queued(bench, "3584MiB", "--label", "later")
    assert labels_in_queue(bench) == ["j1", "later"]
    first.finish()
    assert second.pid() and later.pid()


def test_a_second_job_in_a_group_is_told_that_it_shares_the_reserve(bench):
    flags = "--group", "train", "--reserve", "8GiB", "--queue"
    assert LINUX.set_up(bench).under_run(*flags).stderr() == ""
    said = bench.under_run(*flags).stderr()
    assert "shares" in said and "--group train/NAME" in said


def test_a_stopped_run_strands_no_reserve(bench):
    holder = LINUX.set_up(bench).under_run("--reserve", "10GiB")
    waiter = queued(bench, "10GiB")
    holder.process.send_signal(signal.SIGSTOP)
    holder.process.stdin.close()
    waiter.use().alloc(9 * GIB)


def test_the_queue_is_shown_in_order_with_what_each_job_waits_for(bench):
    LINUX.set_up(bench).under_run("--reserve", "10GiB")
    queued(bench, "3GiB", "--label", 'a "b"\\', "--priority", -1, "--group", "low")
    queued(bench, "8GiB", "--label", "high", "--priority", 2, "--group", "high")
    wait_until(lambda: own_user(bench)["queue"][1]["awaited"] == "earlier_jobs")
    shown = [(it["group"], it["priority"], it["awaited"]) for it in own_user(bench)["queue"]]
    assert shown == [("high", 2, "room"), ("low", -1, "earlier_jobs")]
    lines = bench.vramcap("status").stdout.partition("Queue:\n")[2].splitlines()
    assert lines[0].startswith("  1. high") and "waits for a reserve of 8 GiB" in lines[1]
    assert "priority -1" in lines[2] and "1 job is ahead" in lines[3]
    with serving(bench) as server:
        _, text = get(server.port, "/metrics")
    labels = r'awaited="earlier_jobs",group="low",label="a \"b\"\\",position="2",priority="-1"'
    assert f"vramcap_queued_reserve_bytes{{{labels}}} {3 * GIB}" in text


def test_what_a_waiter_lacks_is_kept_up_to_date(bench):
    holder = LINUX.set_up(bench).capped(group="holder")
    holder.alloc(6 * GIB)
    assert "has 5.46 GiB" in queued(bench, "8GiB").stderr()
    holder.alloc(GIB)
    wait_until(lambda: "has 4.46 GiB" in own_user(bench)["queue"][0]["waits_for"])


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--gpus 0", 125, "--gpus"),
        ("--gpus 2", 125, "more cards than the 1"),
        ("--gpus 1 --reserve 13GiB --queue", NO_ROOM, "can never fit"),
        ("--priority high --reserve 1GiB", 125, "--priority"),
        ("--priority 1", 125, "give --reserve"),
        ("--queue", 125, "give --reserve"),
        ("--grace 5s", 125, "--preemptible or --kill-orphans"),
        ("--preemptible --grace soon", 125, "--grace"),
        ("--wait --kill-orphans", 125, "cannot be used with"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(bench, flags, status, cause):
    job = submit(LINUX.set_up(bench), *flags.split())
    assert job.process.wait(30) == status and cause in job.stderr(), job.stderr()
