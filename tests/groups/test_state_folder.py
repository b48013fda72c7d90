"""The default state folder, which a logout deletes and anybody can make first."""

import json

import pytest
from support import MIB
from support.machine import PRELOAD, USERS, Machine

BOBS = f"/dev/shm/vramcap-{USERS['bob']}"
LOG_OUT = "find /dev/shm -mindepth 1 -user bob -delete"
# Who takes the name, and how.
SQUATTERS = {
    "folder": ("alice", f"mkdir {BOBS}"),
    "open folder": ("alice", f"mkdir -m 777 {BOBS}"),
    "closed folder": ("alice", f"mkdir -m 0 {BOBS}"),
    "docker": (None, f"mkdir {BOBS}"),
    "file": ("alice", f"touch {BOBS}"),
    "symlink": ("alice", f"ln -s /home/bob {BOBS}"),
    "spare": ("alice", f"mkdir -m 777 {BOBS} {BOBS}.spare-0 {BOBS}.draft-0"),
}


@pytest.fixture
def machine(bench):
    machine = Machine(bench)
    machine.append("vramcap/config.toml", '[user."*"]\nlimit = "4GiB"')
    return machine


def used_by_bob(machine):
    listing = machine.status("--all-users")
    assert listing["unreadable"] == []
    (user,) = (it for it in listing["users"] if it["name"] == "bob")
    return [it["name"] for it in listing["groups"]], sum(user["used"].values()) // MIB


@pytest.mark.parametrize("squatter", SQUATTERS)
def test_a_name_that_is_taken_locks_nobody_out_and_lifts_no_budget(machine, squatter):
    user, script = SQUATTERS[squatter]
    machine.shell(script, user, check=True)
    first = machine.start("vramcap run --group g --limit 3GiB -- ask", "bob")
    assert first.gets(2048) and first.stderr() == ""
    second = machine.start(f"VRAMCAP_GROUP=g LD_PRELOAD={PRELOAD} ask", "bob")
    assert not second.gets(1026) and second.gets(1024)
    assert used_by_bob(machine) == (["g"], 3072)
    assert machine.shell(f"find {BOBS} /home/bob -name '*.ledger'").stdout == ""
    # Neither does giving the name back, or giving the folder to its user.
    for script in f"rm -r {BOBS}", f"install -d -m 700 -o bob {BOBS}":
        machine.shell(script, check=True)
        third = machine.start("vramcap run -- ask", "bob")
        assert not third.gets(1026) and third.gets(1024)
        third.finish()


def test_many_that_start_together_agree_on_one_folder(machine):
    machine.shell(f"mkdir {BOBS}", "alice", check=True)
    for _ in range(5):
        # Each waits for a line, and all the lines come at once.
        each = "(read -r _ <&3; exec vramcap run --group g -- true) &"
        race = f"mkfifo gate; exec 3<>gate; rm gate; for _ in $(seq 12); do {each} done"
        done = machine.shell(f"{race}; yes '' | head -12 >&3; wait", "bob")
        assert (done.returncode, done.stderr) == (0, "")
        assert len(machine.shell("find /dev/shm -maxdepth 1 -user bob").stdout.split()) == 1
        machine.shell(LOG_OUT, check=True)


@pytest.mark.parametrize("taken", ["never", "before", "after"])
def test_state_outlasts_a_logout_and_root_still_sees_it(machine, taken):
    if taken == "before":
        machine.shell(f"mkdir {BOBS}", "alice", check=True)
    assert machine.start("vramcap run --group g --limit 3GiB -- ask", "bob").gets(2048)
    machine.shell(LOG_OUT, check=True)
    if taken == "after":
        machine.shell(f"mkdir {BOBS}", "alice", check=True)
    assert used_by_bob(machine) == (["g"], 2048)
    member = machine.start("vramcap run --group g -- ask", "bob")
    assert not member.gets(1026) and member.gets(1024)
    other = machine.start("vramcap run --group h -- ask", "bob")
    assert not other.gets(1026) and other.gets(512)
    assert used_by_bob(machine) == (["g", "h"], 3584)


def test_a_simulated_and_traced_run_keeps_its_files_out_of_a_taken_folder(machine):
    machine.shell(f"mkdir {BOBS}", "alice", check=True)
    script = "unset VRAMCAP_SIM_DIR; echo 512 | vramcap run --simulate l4 --report r.json -- ask"
    done = machine.shell(f"{script} >&2 && cat r.json", "bob")
    assert json.loads(done.stdout)["devices"][0]["peak"] >= 512 * MIB, done.stderr


def test_a_container_that_is_given_another_users_folder_does_not_start_a_second_budget(machine):
    machine.shell(f"mkdir {BOBS}; mount -t tmpfs -o mode=755 none {BOBS}", check=True)
    done = machine.shell("vramcap run --group g -- true", "bob")
    assert done.returncode == 125 and "belongs to another user" in done.stderr


def test_a_group_on_overlayfs_has_one_budget(machine):
    """That is what a container's root is."""
    layers = "lowerdir=lower,upperdir=upper,workdir=work"
    mount = f"cd /var/tmp; mkdir lower upper work state; mount -t overlay -o {layers} none state"
    machine.shell(mount, check=True)
    script = "vramcap run --group g --limit 2GiB --state-dir /var/tmp/state -- ask"
    first = machine.start(script)
    assert first.gets(1024)
    second = machine.start(script)
    assert not second.gets(1026) and second.gets(1024)
    first.finish()
    assert second.gets(1024)
