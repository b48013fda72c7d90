"""What lies above and beside a group: its parents, its siblings, the policy and the card."""

from support import GIB, MIB
from support.groups import groups
from support.machine import Machine


def limit_of(listed, name):
    return next(it["devices"][0]["limit"] for it in listed if it["name"] == name)


def test_an_idle_group_has_its_parents_new_limit_at_once(bench):
    bench.capped(group="team", limit="4GiB")
    bench.capped(group="team/a/b").alloc(3900 * MIB)
    for limit, status in (16, 0), (2, 1), (8, 0):
        bench.vramcap("set", "team", "--limit", f"{limit}GiB")
        assert limit_of(groups(bench), "team/a/b") == min(limit, 12) * GIB
        assert bench.vramcap("health", "team/a/b", "--above", "90").returncode == status
    assert "8 GiB" in bench.vramcap("explain", "--group", "team/a/b").stdout


def test_an_idle_group_has_the_policys_new_limit_at_once(bench):
    machine = Machine(bench)
    machine.write_policy('[user."*"]\nlimit = "4GiB"')
    assert machine.start("vramcap run --group job -- ask", "bob").gets(3000)
    for limit, status in (3, 1), (8, 0):
        machine.write_policy(f'[user."*"]\nlimit = "{limit}GiB"')
        assert limit_of(machine.status(user="bob")["groups"], "job") == limit * GIB
        assert machine.shell("vramcap health job --above 90", "bob").returncode == status
    said = machine.shell("vramcap set job --limit 10GiB", "bob").stderr
    assert "no effect beyond the stricter 8GiB of user bob" in said


def test_set_says_when_a_parent_is_stricter(bench):
    bench.capped(group="team", limit="2GiB")
    bench.capped(group="team/a")
    for limit in "10GiB", "50%":
        said = bench.vramcap("set", "team/a", "--limit", limit).stderr
        assert f'--limit {limit} has no effect beyond the stricter 2GiB of group "team"' in said
    assert bench.vramcap("set", "team/a", "--limit", "1GiB", "--spill", "1GiB").stderr == ""
