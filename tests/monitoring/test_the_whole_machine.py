"""Root's view of several state folders, and a policy that cannot be read."""

import re
import subprocess

from support import GIB
from support.groups import background, get
from support.machine import Machine


def metrics(machine, flags):
    command = machine.command(f"exec vramcap serve --listen 127.0.0.1:0 {flags}", None)
    options = {"env": machine.environment, "stderr": subprocess.PIPE}
    with background(machine.bench, *command, **options) as server:
        return get(int(server.stderr.readline().rpartition(":")[2]), "/metrics")[1]


def test_groups_of_one_name_in_two_folders_have_a_series_each(bench):
    machine = Machine(bench)
    for flags, mib in ("llm", 1000), ("llm --state-dir ~/own", 100), ("only --state-dir ~/own", 2):
        assert machine.start(f"vramcap run --limit 1GiB --group {flags} -- ask", "bob").gets(mib)
    text = metrics(machine, "--all-users --above 90")
    assert set(re.findall(r'^vramcap_healthy{(.*),user="bob"} (.)$', text, re.MULTILINE)) == {
        ('group="llm"', "0"),
        ('group="llm",state_dir="/home/bob/own"', "1"),
        ('group="only"', "1"),
    }


def test_a_policy_that_cannot_be_read_is_not_shown_as_none(bench):
    machine = Machine(bench)
    machine.write_policy('[user."*"]\nlimit = "4GiB"')
    assert machine.start("vramcap run --group job -- ask").gets(1024)
    machine.write_policy('[user."*"]\nlimt = "3GiB"')
    for flags in "", "--all-users":
        status = machine.shell(f"vramcap status {flags}")
        assert status.returncode == 125 and "limt" in status.stderr
        assert "unknown" in status.stdout and "none" not in status.stdout
    listing = machine.status()
    assert "limt" in listing["policy_error"]
    assert listing["groups"][0]["devices"][0]["limit"] == 4 * GIB
    health = machine.shell("vramcap health job")
    assert health.returncode == 0 and "limt" in health.stderr
    assert "vramcap_policy_valid 0" in metrics(machine, "")
