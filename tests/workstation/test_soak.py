"""200 mixed jobs on two cards, some of which are killed."""

import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support import MIB, VRAMCAP, wait_until
from support.cards import LINUX
from support.groups import background, fixture, groups
from support.waiters import wakeups


def draw(dice, number, keep):
    reserve = dice.choice([512, 1024, 2048, 3000, 5000, 9000])
    flags = ["--reserve", f"{reserve}MiB", "--queue", "--priority", dice.choice([-1, 0, 0, 0, 3])]
    flags += dice.choice([["--gpus", 1], ["--gpus", 1], ["--gpus", 2], []])
    is_preemptible = dice.random() < 0.1
    flags += ["--preemptible", "--grace", "0.2s"] * is_preemptible
    flags += dice.choice([[], ["--group", f"sweep/j{number}"], ["--group", f"a/b/j{number}"]])
    # Within its reserve, since a job that took more could hold up one that has to start.
    work = keep, reserve - LINUX.context // MIB, 1500 if is_preemptible else dice.choice([0, 20])
    return [VRAMCAP, "run", *flags, "--", *work], dice.random() < 0.15 and dice.randint(1, 60)


def test_each_job_runs_and_has_its_reserve_and_nothing_is_left(bench):
    LINUX.set_up(bench, sim_cards=f"{LINUX.card},{LINUX.card}")
    dice, keep = random.Random(24), fixture(bench, "keep")

    def see_through(job):
        command, killed_after = job
        if killed_after:
            with background(bench, *command, stderr=subprocess.DEVNULL) as victim:
                # Leaving this block kills it, at some step of its start, its wait or its work.
                wait_until(lambda: wakeups(victim.pid) >= killed_after or victim.poll() is not None)
        done = bench.execute(*command, timeout=300)
        assert done.returncode == 0 and "refused" not in done.stderr, (command, done.stderr)
        return "stepping aside for" in done.stderr

    with ThreadPoolExecutor(16) as submitters:
        assert any([*submitters.map(see_through, [draw(dice, it, keep) for it in range(200)])])
    assert groups(bench) == []
    assert [bench.judge.figure("used", card) for card in (0, 1)] == [0, 0]
    # A job that is killed while it makes its group leaves a draft, which is spared for an hour.
    for draft in bench.state_dir.glob(".vramcap-draft-*"):
        os.utime(draft, (0, 0))
    bench.vramcap("run", "--reserve", "11GiB", "--", "true", check=True)
    assert [*bench.state_dir.iterdir()] == []
