"""What lies above and beside a group: its parents, its siblings, the policy and the card."""

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, wait_until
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


def complaint(bench, name, *flags):
    said = bench.vramcap("health", name, *flags)
    return said.stdout if said.returncode else ""


@pytest.mark.parametrize("rival", ["sibling", "reserve", "program", "headroom"])
def test_above_goes_by_the_room_that_is_really_left(bench, rival):
    bench.capped(group="team", limit="8GiB")
    headroom = {"headroom": "1GiB"} if rival == "headroom" else {}
    program = bench.capped(group="team/a", **headroom)
    program.alloc(1536 * MIB)
    assert not complaint(bench, "team/a", "--above", "70")
    if rival == "sibling":
        bench.capped(group="team/b").alloc(6 * GIB)
    elif rival == "reserve":
        bench.under_run("--reserve", "10GiB")
    else:
        bench.start().use().alloc((9 if headroom else 10) * GIB)
    place = 'in group "team"' if rival == "sibling" else "on the card"
    # A busy machine may not read the card in time at the first try.
    said = wait_until(lambda: complaint(bench, "team/a", "--above", "70"))
    assert f"1.5 GiB of 2 GiB on device 0, which is all that is left for it {place}" in said
    program.alloc(512 * MIB)
    assert program.try_alloc(2 * MIB) == OUT_OF_MEMORY


def test_a_groups_own_reserve_is_room(bench):
    bench.under_run("--group", "own", "--reserve", "8GiB").alloc(GIB)
    bench.under_run("--reserve", "4GiB")
    assert not complaint(bench, "own", "--above", "13")
    assert "1 GiB of 8 GiB" in complaint(bench, "own", "--above", "12")


def test_above_counts_the_users_other_groups(bench):
    machine = Machine(bench)
    machine.write_policy('[user."*"]\nlimit = "4GiB"')
    assert machine.start("vramcap run --group job -- ask", "bob").gets(1024)
    assert machine.start("vramcap run -- ask", "bob").gets(3000)
    assert "in the user's budget" in machine.shell("vramcap health job --above 90", "bob").stdout


def test_full_within_counts_a_sibling(bench):
    bench.capped(group="team", limit="8GiB").alloc(4 * GIB)
    program = bench.capped(group="team/a")

    def leak_and_ask():
        program.alloc(4 * MIB)
        return complaint(bench, "team/a", "--full-within", "100h")

    assert 'the 4 GiB that is left for it in group "team"' in wait_until(leak_and_ask)


def test_health_answers_while_nvml_hangs(bench):
    hang = bench.folder / "hang"
    bench.configure(sim_nvml_hangs_while=hang).capped(group="team", limit="1GiB").alloc(768 * MIB)
    hang.touch()
    assert "768 MiB of 1 GiB" in complaint(bench, "team", "--above", "70")
    hang.unlink()
