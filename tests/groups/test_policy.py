"""The machine's policy and root's view, with real logins of two users."""

import json
import re
import subprocess

import pytest
from support import GIB, OUT_OF_MEMORY, ROOT
from support.groups import background, get
from support.machine import USERS, Machine
from support.program import OUT

POLICY = ROOT / "examples/deploy/desktop.toml"


def log_in_capped(machine):
    """As the recipe does."""
    assert "`sudo vramcap preload on`" in (ROOT / "docs/recipes.md").read_text()
    machine.shell("vramcap preload on", check=True)


@pytest.fixture
def machine(bench):
    """The desktop recipe: 40% for everybody, and 6 GiB for alice."""
    machine = Machine(bench.configure(sim_cards="10GiB"))
    machine.append("vramcap/config.toml", POLICY.read_text())
    log_in_capped(machine)
    return machine


def test_each_user_has_one_budget_whatever_they_set(bench, machine):
    machine.shell(
        "mkdir -p .config/vramcap; echo 'log = \"info\"' >.config/vramcap/config.toml", "bob"
    )
    quick = machine.start("vramcap run --limit 1GiB -- ask", "bob")
    assert quick.ask(1024) == (True, 1024)
    plain = machine.start("ask", "bob")
    assert plain.ask(1024) == (True, 4096)
    escape = "VRAMCAP_CONFIG=/dev/null vramcap run --group own --state-dir ~/s --limit 9GiB -- ask"
    own = machine.start(escape, "bob")
    assert own.ask(2048) == (True, 4096) and not own.gets(2) and not plain.gets(2)
    assert "user bob" in plain.stderr()
    alice = machine.start("ask", "alice")
    assert alice.ask(6144) == (True, 6144) and not alice.gets(2)
    assert bench.judge.figure("peak") == 10 * GIB
    own.finish()
    assert plain.gets(2048)


def test_no_variable_of_ours_lifts_the_budget(bench, machine):
    sources = (
        it
        for folder in ("src", "crates/core/src", "crates/cli/src")
        for it in (ROOT / folder).rglob("*.rs")
    )
    names = {name for it in sources for name in re.findall(r'"(VRAMCAP_\w+)"', it.read_text())}
    names = {it for it in names if "_SIM_" not in it}
    assert "VRAMCAP_CARD_READER" in names
    for name in sorted(names):
        answer = machine.shell(f"echo 4098 | {name}=1 ask", "bob").stdout
        # A value that makes no sense keeps CUDA from starting.
        assert answer in ("0 4096\n", ""), name
    assert bench.judge.figure("peak") == 0


def test_managed_memory_cannot_be_ignored_under_a_budget(bench):
    machine = Machine(bench)
    machine.write_policy('[user.root]\nlimit = "4GiB"')
    program = bench.start(
        *machine.enter, env=bench.environment(preload=True, managed="ignore")
    ).use()
    assert program.code("cuMemAllocManaged", OUT, 4 * GIB + 1, 1) == OUT_OF_MEMORY
    program.ok("cuMemAllocManaged", OUT, 4 * GIB, 1)
    assert "managed memory is charged" in program.stderr()
    assert program.info()[0] == 0 and bench.judge.figure("peak") == 4 * GIB


def test_fit_gates_and_doctor_work_under_it(machine):
    assert machine.start("ask", "bob").gets(2048)
    fit = machine.shell("vramcap fit -- sh -c 'echo 512 | ask | grep -q ^1'", "bob")
    assert fit.stdout == "512MiB\n", fit.stderr
    gate = machine.shell("echo 512 | vramcap run --strict --fail-if-peak 1GiB -- ask", "bob")
    assert gate.returncode == 0, gate.stderr
    failed = machine.shell("vramcap run -- sh -c 'echo 3000 | ask | grep -q ^1'", "bob")
    assert "The budget of user bob was hit" in failed.stderr and "--limit" not in failed.stderr
    doctor = machine.shell("vramcap doctor", "bob")
    assert doctor.returncode == 0 and re.search(r"user bob.*\n +limit +40%", doctor.stdout), (
        doctor.stdout
    )


def test_the_wsl_recipe_leaves_windows_its_share(bench):
    machine = Machine(bench.configure(sim_cards="rtx5070-wsl", sim_desktop="3GiB"))
    machine.append("vramcap/config.toml", (ROOT / "examples/deploy/wsl.toml").read_text())
    log_in_capped(machine)
    first = machine.start("ask", "alice")
    assert first.ask(8192) == (True, 8642)
    assert not first.gets(152) and first.gets(150)
    assert bench.judge.figure("peak") == 8642 << 20
    assert machine.shell("echo 256 | ask", "bob").stdout.split()[:1] != ["1"]


def test_root_sees_and_sets_everybodys_groups(machine):
    alice = machine.start("vramcap run --group job -- ask", "alice")
    assert alice.gets(1024) and machine.start("vramcap run --group job -- ask", "bob").gets(512)
    assert machine.start("ask", "bob").gets(256)
    listing = machine.status("--all-users")
    shown = {(it["user"], it["name"]): it["devices"][0]["used"] >> 20 for it in listing["groups"]}
    assert shown == {("alice", "job"): 1024, ("bob", "job"): 512}
    used = {it["name"]: sum(it["used"].values()) >> 20 for it in listing["users"]}
    assert (used["alice"], used["bob"]) == (1024, 768)
    machine.shell("vramcap set --user alice job --limit 1GiB", check=True)
    assert not alice.gets(2)
    assert machine.shell("vramcap health --user bob job").returncode == 0
    assert machine.shell("vramcap health --user bob other").returncode == 1
    for script, user, cause in (
        ("vramcap set --user carol job --limit 1GiB", None, 'no user "carol"'),
        ("vramcap status --all-users", "bob", "needs root"),
        ("vramcap set --user alice job --limit 9GiB", "bob", "needs root"),
    ):
        done = machine.shell(script, user)
        assert done.returncode == 125 and cause in done.stderr, done.stderr


def test_serve_labels_everybodys_groups_by_user(bench, machine):
    for user in USERS:
        assert machine.start("vramcap run --group job -- ask", user).gets(64)
    command = machine.command("exec vramcap serve --all-users --listen 127.0.0.1:0", None)
    with background(bench, *command, env=machine.environment, stderr=subprocess.PIPE) as server:
        _, text = get(int(server.stderr.readline().rpartition(":")[2]), "/metrics")
    users = re.findall(rf'^vramcap_used_bytes{{.*user="(\w+)"}} {64 << 20}$', text, re.MULTILINE)
    assert sorted(users) == list(USERS)


@pytest.mark.parametrize(
    "damage",
    [
        "head -c 300000 /dev/urandom | dd of=$ledger bs=64 seek=1 conv=notrunc",
        "truncate -s 100 $ledger",
        "rm $ledger; mkfifo $ledger",
        "rm $ledger; ln -s /etc/shadow $ledger",
    ],
    ids=["noise", "truncated", "fifo", "symlink"],
)
def test_another_users_damaged_state_does_not_stop_the_reader(machine, damage):
    for user in USERS:
        assert machine.start("vramcap run --group job -- ask", user).gets(64)
    find = f"ledger=$(find /dev/shm/vramcap-{USERS['bob']}/job -maxdepth 1 -type f -size +8k)"
    machine.shell(f"set -e; {find}; test -f $ledger; {damage}", "bob", check=True)
    done = machine.shell("vramcap status --all-users --json", timeout=30)
    listing = json.loads(done.stdout)
    assert ("alice", "job") in {(it["user"], it["name"]) for it in listing["groups"]}
    assert "bob" in {it["user"] for it in listing["unreadable"] + listing["groups"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[user.bob]\nspill = "1GiB"', "spill cannot be set"),
        ('[user.bob]\nlimit = "8"', "invalid limit"),
        ("user = 3", "a table for each user"),
    ],
)
def test_a_bad_policy_fails_closed(bench, text, cause):
    machine = Machine(bench)
    log_in_capped(machine)
    machine.append("vramcap/config.toml", text)
    for script in ("ask", "vramcap run -- true", "VRAMCAP_CONFIG=/dev/null ask"):
        done = machine.shell(script, "bob")
        assert done.returncode != 0 and cause in done.stderr, done.stderr


def test_doctor_names_a_user_that_does_not_exist(machine):
    machine.append("vramcap/config.toml", '[user.alcie]\nlimit = "1GiB"')
    assert "alcie" in machine.shell("vramcap doctor", "bob").stdout


def test_a_policy_in_a_personal_file_is_refused(bench):
    (bench.folder / "own.toml").write_text('[user."*"]\nlimit = "1GiB"')
    done = bench.vramcap("run", "--config", "own.toml", "--", "true")
    assert done.returncode == 125 and "/etc/vramcap/config.toml" in done.stderr
