"""What only Podman has here: CDI devices, and more ways to map users."""

import pytest
from support.images import Engine
from support.podman import machine_with_podman

GROUPS = '[group.team]\nlimit = "4GiB"\n[group."team/ci"]\nlimit = "3GiB"\n'


@pytest.fixture
def machine(bench):
    return machine_with_podman(bench)


def test_a_cdi_device_puts_a_container_into_a_declared_group(machine):
    machine.write_policy(GROUPS)
    engine = Engine(machine, "podman", None)
    engine.shell("mkdir -p /etc/cdi; vramcap env --format cdi >/etc/cdi/vramcap.json", check=True)

    def start(device, flags=""):
        return engine.start(
            f"{engine.run(f'-i --device vramcap.local/group={device} {flags}')} ask"
        )

    ci = start("team.ci", "-e VRAMCAP_LIMIT=8GiB")
    assert ci.ask(2048) == (True, 3072)
    team = start("team")
    assert not team.gets(2050) and team.gets(2048)
    assert engine.groups() == {"team": 4096, "team/ci": 2048}
    ci.finish(), team.finish()
    machine.write_policy(GROUPS.replace("4GiB", "5GiB"))
    assert start("team").ask(5120) == (True, 5120)


def test_a_cdi_spec_is_printed_whole_or_not_at_all(bench):
    for flags, cause in ([], "give --group"), (["--group", "a@b"], "cannot be a CDI device"):
        done = bench.vramcap("env", "--format", "cdi", *flags)
        assert (done.returncode, done.stdout) == (125, "") and cause in done.stderr


@pytest.mark.parametrize("user", ["", "--user root"], ids=["own", "root"])
def test_with_keep_id_a_container_shares_groups_also_after_a_logout(machine, user):
    """Under keep-id, the container's root is another user, as it is under Docker."""
    machine.write_policy('[user.alice]\nlimit = "6GiB"')
    engine = Engine(machine, "podman", "alice", f"--userns=keep-id {user}")
    assert engine.shell(f"echo 2 | {engine.under_run('--limit 1GiB')} ask").stdout == "1 1024\n"
    inside = engine.start(f"{engine.with_env('--group g')} ask")
    assert inside.ask(4096) == (True, 6144) and engine.groups() == {"g": 4096}
    machine.shell("find /dev/shm -mindepth 1 -user alice -delete")
    outside = engine.start("vramcap run --group g -- ask")
    assert not outside.gets(2050) and outside.gets(2048) and engine.groups() == {"g": 6144}
    assert machine.shell("cat /dev/shm/vramcap-*/g/*", "bob").stdout == ""
    assert [it["user"] for it in machine.status("--all-users")["groups"] if it["name"] == "g"] == [
        "alice"
    ]
