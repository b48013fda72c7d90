"""Groups inside groups."""

import pytest
from support import GIB, MIB, VRAMCAP
from support.groups import assert_room, groups, kill
from support.jobs import job, run_reported


def used(bench):
    return {group["name"]: sum(it["used"] for it in group["devices"]) for group in groups(bench)}


def test_a_process_is_charged_at_every_level_and_the_tightest_wins(bench):
    lead = bench.under_run("--group", "team", "--limit", "6GiB")
    first = bench.under_run("--group", "team/a", "--limit", "4GiB")
    second = bench.under_run("--group", "team/b/deep", "--limit", "8GiB")
    assert 'there was no group "team/b"' in second.stderr() and first.stderr() == ""
    assert (first.info()[1], second.info()[1]) == (4 * GIB, 6 * GIB)
    first.alloc(3 * GIB), second.alloc(GIB), lead.alloc(512 * MIB)
    assert used(bench) == {"team": 4608 * MIB, "team/a": 3 * GIB, "team/b": GIB, "team/b/deep": GIB}
    assert_room(first, GIB)
    assert_room(second, 1536 * MIB)
    assert "in use in group team\n" in second.stderr()
    assert bench.vramcap("set", "team/b", "--limit", "2GiB").returncode == 0
    assert_room(second, GIB)
    assert bench.vramcap("health", "team/b/deep").returncode == 0
    first.finish()
    assert_room(lead, 4608 * MIB)
    assert bench.judge.figure("peak") == 6 * GIB


def test_a_verdict_names_the_parent_and_its_command_works(bench):
    bench.under_run("--group", "team", "--limit", "2GiB")
    ran, report = run_reported(bench, job("hold=3072"), "--group", "team/job")
    assert (ran.returncode, report["group"]) == (1, "team/job")
    assert "The budget of group team was hit" in ran.stderr
    assert "Try `vramcap set team --limit 3264MiB`" in ran.stderr
    bench.vramcap("set", "team", "--limit", "3264MiB", check=True)
    assert run_reported(bench, job("hold=3072"), "--group", "team/job")[0].returncode == 0


def test_env_and_a_bare_preload_nest_too(bench):
    bench.capped(group="team", limit="2GiB").alloc(GIB)
    script = 'eval "$("$0" env --group team/job --limit 4GiB)"; exec "$@"'
    assert_room(bench.start("sh", "-c", script, VRAMCAP).use(), GIB)


def test_a_nested_run_may_make_a_group_inside_its_own(bench):
    inner = [VRAMCAP, "run", "--group", "team/job", "--limit", "1GiB", "--"]
    program = bench.start(VRAMCAP, "run", "--group", "team", "--limit", "4GiB", "--", *inner).use()
    assert_room(program, GIB)
    assert set(used(bench)) == {"team", "team/job"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a//b", "one /"), ("a/", "one /"), ("/a", "one /"), ("../x", "start"), ("a/b/c/d/e", "4")],
)
def test_a_bad_path_is_refused(bench, name, cause):
    for words in (["run", "--group", name, "--", "true"], ["set", name, "--limit", "1GiB"]):
        done = bench.vramcap(*words)
        assert done.returncode == 125 and cause in done.stderr, done.stderr


def test_headroom_lets_go_of_a_neighbour_that_has_left(bench):
    neighbour = bench.start().use()
    neighbour.alloc(9000 * MIB)
    early = bench.under_run("--group", "g", "--headroom", "512MiB")
    assert early.info()[1] == 2776 * MIB
    kill(neighbour)
    assert bench.under_run("--group", "g").info()[1] == (12288 - 512) * MIB
    assert early.info()[1] == 2776 * MIB
