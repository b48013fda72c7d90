"""Declared groups and a user's reserve stand whether or not anything runs."""

import pytest
from support import GIB, MIB, OUT_OF_MEMORY
from support.cards import LINUX, every_kind, fill
from support.groups import groups
from support.machine import Machine


def declare(bench, text):
    file = bench.folder / ".config/vramcap/config.toml"
    file.parent.mkdir(parents=True)
    file.write_text(text)


@every_kind
def test_a_declared_limit_outlasts_its_members(bench, kind):
    declare(kind.set_up(bench), '[group.nb]\nlimit = "4GiB"')
    alice = bench.under_run("--group", "nb/alice")
    assert alice.info()[1] == 4 * GIB
    bench.vramcap("set", "nb", "--limit", "6GiB", check=True)
    assert alice.info()[1] == 6 * GIB
    alice.finish()
    assert groups(bench) == []
    bob, bare = bench.under_run("--group", "nb/bob"), bench.capped(group="nb/bare")
    assert bob.info()[1] == 4 * GIB
    fill(bob)
    assert bare.try_alloc(16 * MIB) == OUT_OF_MEMORY
    assert 4 * GIB - 16 * MIB < bench.judge.figure("used") <= 4 * GIB


def test_a_declared_group_may_be_nested_and_have_a_reserve(bench):
    declare(LINUX.set_up(bench), '[group."team/ci"]\nlimit = "9GiB"\nreserve = "8GiB"')
    ci = bench.under_run("--group", "team/ci/job", "--limit", "10GiB")
    assert ci.info()[1] == 9 * GIB
    assert fill(bench.under_run()) < 4 * GIB
    ci.alloc(8 * GIB - LINUX.context)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[group.nb]\nlimit = "8"', "invalid limit"),
        ('[group.nb]\nlog = "info"', "log cannot be set"),
        ('[group."a b"]\nlimit = "1GiB"', "a b"),
        ("[group]\nnb = 3", "table"),
    ],
)
def test_a_bad_declaration_names_its_cause(bench, text, cause):
    declare(bench, text)
    done = bench.vramcap("run", "--", "true")
    assert done.returncode == 125 and cause in done.stderr, done.stderr


def test_the_machines_declaration_holds_beside_a_users_own_file(bench):
    machine = Machine(LINUX.set_up(bench))
    machine.append("vramcap/config.toml", '[group.nb]\nlimit = "4GiB"')
    machine.shell(
        "mkdir -p .config/vramcap; echo 'log = \"info\"' >.config/vramcap/config.toml", "bob"
    )
    assert machine.start("vramcap run --group nb/x -- ask", "bob").ask(0) == (True, 4096)


@every_kind
def test_a_users_reserve_stands_while_they_run_nothing(bench, kind):
    machine = Machine(kind.set_up(bench, sim_desktop=0))
    machine.append("vramcap/config.toml", '[user.alice]\nreserve = "8GiB"')
    bob = machine.start("vramcap run -- ask", "bob")
    assert not bob.gets(6000) and bob.gets(2000)
    assert machine.shell("vramcap run --reserve 4GiB -- true", "bob").returncode == 75
    assert "8GiB" in machine.shell("vramcap doctor", "alice").stdout
    alice = machine.start("vramcap run -- ask", "alice")
    assert alice.gets(4000)
    # What she uses of it is not kept free a second time.
    assert bob.gets(1000) and not bob.gets(1000)
    assert alice.gets(8192 - 4000 - kind.context // MIB)
    alice.finish()
    assert not bob.gets(1000)
