"""`vramcap preload`, on a machine with an /etc of its own."""

import json

import pytest
from support import GIB
from support.machine import Machine

OTHERS = "# Ours.\nlibm.so.6\n"


@pytest.fixture
def machine(bench):
    machine = Machine(bench)
    machine.write_policy('[user."*"]\nlimit = "4GiB"')
    return machine


def test_it_caps_every_process_until_it_is_turned_off(machine):
    listed = machine.etc / "ld.so.preload"
    assert machine.shell("vramcap preload", "bob").returncode == 1
    machine.shell("umask 077; vramcap preload on; vramcap preload on", check=True)
    assert len(listed.read_text().split()) == 1
    assert machine.shell("vramcap preload", "bob").stdout.startswith("on: ")
    program = machine.start("ask", "bob")
    assert program.ask(0) == (True, 4096) and program.stderr() == "" and not program.gets(4098)
    assert machine.start("vramcap run --limit 1GiB -- ask", "bob").ask(1024) == (True, 1024)
    assert machine.bench.judge.figure("used") == GIB and program.gets(3072)
    machine.shell("vramcap preload off", check=True)
    assert not listed.exists() and machine.start("ask", "bob").ask(2) == (True, 12288)


def test_the_command_still_sees_the_real_card(machine):
    def doctor():
        done = machine.shell("vramcap doctor --json", "bob")
        return json.loads(done.stdout)["devices"], done.returncode

    before = doctor()
    machine.shell("vramcap preload on", check=True)
    assert doctor() == before
    assert machine.start("vramcap run --reserve 3GiB -- ask", "bob").gets(3072)
    # On a card of 4 GiB, alice could not have this beside bob's.
    assert machine.start("vramcap run --reserve 4GiB -- ask", "alice").gets(4096)


def test_other_entries_stay_and_an_older_copy_goes(machine):
    listed = machine.etc / "ld.so.preload"
    listed.write_text(f"{OTHERS}/usr/local/lib/libvramcap.so\n")
    machine.shell("vramcap preload on", check=True)
    assert listed.read_text().startswith(f"{OTHERS}/usr/local/lib/vramcap/")
    machine.shell("vramcap preload off", check=True)
    assert listed.read_text() == OTHERS


def test_it_stays_off_without_root_or_with_a_mistake_in_the_policy(machine):
    assert "needs root" in machine.shell("vramcap preload on", "bob").stderr
    for mistake in '[user.bob]\nlimt = "4GiB"', 'headroom = "8"':
        machine.write_policy(mistake)
        done = machine.shell("vramcap preload on")
        assert done.returncode == 125 and "config.toml" in done.stderr
    assert not (machine.etc / "ld.so.preload").exists()


def test_root_sees_a_group_in_any_state_folder(machine):
    assert machine.start("vramcap run --group a --state-dir ~/state -- ask", "bob").gets(1024)
    assert machine.start("vramcap run --group b -- ask", "bob").gets(512)
    listing = machine.status("--all-users")
    assert sorted((it["user"], it["name"]) for it in listing["groups"]) == [
        ("bob", "a"),
        ("bob", "b"),
    ]
    assert [(it["name"], sum(it["used"].values())) for it in listing["users"]] == [
        ("bob", 3 * GIB // 2)
    ]
