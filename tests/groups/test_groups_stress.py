"""Groups under crowds, kills and stops."""

import json
import time
from pathlib import Path

import pytest
from support import GIB, MIB, VRAMCAP, wait_until
from support.groups import assert_room, background, fixture, groups, only_group, used


def test_racers_never_pass_the_limit_while_they_are_killed_and_stopped(bench):
    limit = 512 * MIB
    # Amid this traffic a measured overhead is exact only after its member's next call.
    bench.configure(group="race", limit=limit, overhead=0, log="error")
    environment = bench.environment(preload=True)
    with background(bench, fixture(bench, "race"), 32, 1000, 1, env=environment) as race:
        figures = json.loads(race.stdout.readline())
        assert min(figures.values()) > 300
        assert limit - 64 * MIB < bench.judge.figure("peak") <= limit
        assert len(only_group(bench)["members"]) == 32 + 1
        assert used(bench) == figures["held"]
        heir = bench.capped()
        assert heir.info() == (limit - figures["held"], limit)
    wait_until(lambda: len(only_group(bench)["members"]) == 1)
    assert_room(heir, limit)


def test_a_members_locks_are_mapped_where_they_outlast_the_drivers(bench):
    """The race above shows the wrong order only on a busy machine."""
    maps = Path(f"/proc/{bench.capped(group='a/b', limit='1GiB').pid()}/maps").read_text()
    pages = [line for line in maps.splitlines() if str(bench.folder) in line]
    assert all(line.endswith(".ledger") for line in pages[:4])
    sizes = [int(line[13:25], 16) - int(line[:12], 16) for line in pages[:4]]
    assert sizes == [4096] * 4


def test_a_group_that_keeps_ending_and_starting_is_never_there_twice(bench):
    bench.configure(group="churn", limit="256MiB", log="error")
    script = """repeat() { for turn in $(seq 150); do "$@" >/dev/null || echo failed; done; }
        repeat "$0" . & repeat "$0" . & repeat "$0" . & repeat "$1" status; wait"""
    environment = bench.environment(preload=True)
    churn = bench.execute("sh", "-c", script, fixture(bench, "grab"), VRAMCAP, env=environment)
    assert (churn.stdout, churn.stderr) == ("", "")
    assert bench.judge.figure("peak") == 256 * MIB
    assert groups(bench) == [] and list(bench.state_dir.iterdir()) == []


@pytest.mark.parametrize("nvml_pids", ["own", "none"])
def test_300_join_at_once_without_queueing_for_their_contexts(bench, nvml_pids):
    context_seconds = 2
    bench.configure(group="crowd", limit="11GiB", sim_nvml_pids=nvml_pids)
    bench.configure(sim_context="16MiB", sim_context_ms=1000 * context_seconds)
    crowd, environment = fixture(bench, "crowd"), bench.environment(preload=True)
    started = time.monotonic()
    with background(bench, crowd, 300, env=environment) as process:
        assert int(process.stdout.readline()) == 300
        # A queue would take 300 turns.
        assert time.monotonic() - started < 50 * context_seconds
        assert len(only_group(bench)["members"]) == 300
        if nvml_pids == "own":
            assert used(bench) == 300 * (16 + 2) * MIB


def test_one_member_past_the_maximum_is_refused_until_another_leaves(bench):
    bench.configure(group="crowd", limit="4GiB", overhead=0)
    environment = bench.environment(preload=True)
    with background(bench, fixture(bench, "crowd"), 1023, env=environment) as crowd:
        assert int(crowd.stdout.readline()) == 1023
        last = bench.capped()
        last.alloc(2 * MIB)
        extra = bench.start(env=environment)
        assert extra.code("cuInit", 0) != 0
        assert "at most 1024 members" in extra.stderr()
        assert extra.try_alloc(2 * MIB) != 0
        assert used(bench) == 2 * GIB
        last.finish()
        assert bench.capped().try_alloc(2 * GIB) == 0
