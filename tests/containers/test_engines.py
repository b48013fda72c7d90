"""The cap follows a job into a container. Podman runs these here; `scripts/test-host` runs them
with Docker too."""

import json
import shlex
import socket
from signal import SIGKILL, SIGTERM

import pytest
from support import GIB, MIB, wait_until
from support.images import Engine
from support.machine import COMMAND
from support.podman import machine_with_podman
from support.waiters import NO_ROOM

POLICY = '[user."*"]\nlimit = "9GiB"\n[user.alice]\nlimit = "6GiB"\n'
SAVES = "sh -c 'exec 3<&0; trap \"echo saved; exit 0\" TERM; ask <&3 & wait'"
HOLDS = "sh -c 'trap \"exit 0\" TERM; { echo 1024; sleep 999; } | ask & wait'"
AWKWARD = 'it\'s "100%", $HOME `id` \\ ;:\n*'


@pytest.fixture
def cards():
    return "12GiB"


@pytest.fixture
def engine(bench, cards):
    machine = machine_with_podman(bench.configure(sim_cards=cards, sim_nvml_pids="host"))
    return Engine(machine, "podman", "alice")


def used(engine, card=0):
    """By the driver's own count, in MiB."""
    return engine.machine.bench.judge.figure("used", card) // MIB


def test_run_carries_the_cap_in_and_reports(engine):
    command = engine.under_run("--group g --limit 2GiB --strict --report r.json")
    inside = engine.start(f"{command} ask")
    assert inside.ask(10240) == (False, 2048) and inside.gets(1024)
    outside = engine.start("vramcap run --group g -- ask")
    assert not outside.gets(1026) and outside.gets(512)
    assert engine.groups() == {"g": 1536} and used(engine) == 1536
    outside.finish()
    assert inside.finish() == 0
    (device,) = json.loads(engine.shell("cat r.json").stdout)["devices"]
    assert (device["peak"], device["largest_refused"]) == (1536 * MIB, 10 * GIB)
    left = engine.shell("find /dev/shm .local/share/vramcap -name '*handover*' -o -name '*.json'")
    assert left.stdout == engine.shell("ls .local/share/vramcap/jobs", check=True).stdout == ""


@pytest.mark.parametrize("image", ["plain", "user"])
def test_by_default_a_container_is_in_the_job_and_sees_none_of_the_hosts_files(engine, image):
    engine.shell("umask 0; touch /dev/shm/others log others", check=True)
    lists = "sh -c 'echo /vramcap/*/others /dev/shm/other*; exec ask'"
    command = engine.under_run(
        "--limit 2GiB --report r.json --log info --log-file log", image=image
    )
    inside = engine.start(f"{command} {lists}")
    assert inside.process.stdout.readline() == "/vramcap/*/others /dev/shm/other*\n"
    assert inside.ask(2050) == (False, 2048) and inside.gets(2048)
    assert list(engine.groups().values()) == [2048]
    assert inside.finish() == 0 and "refused" in engine.shell("cat log").stdout
    assert json.loads(engine.shell("cat r.json").stdout)["devices"][0]["peak"] == 2048 * MIB


@pytest.mark.parametrize("flags", ["", "--volume /dev/shm:/dev/shm"], ids=["plain", "host's ipc"])
def test_such_a_container_keeps_reserves_and_is_seen_by_other_users(engine, flags):
    machine = engine.machine
    bobs = machine.start("vramcap run --reserve 4GiB -- ask", "bob")
    own = engine.start("vramcap run --reserve 2GiB -- ask")
    assert bobs.gets(1024) and own.gets(2)
    inside = engine.start(f"{engine.under_run('--limit 10GiB', f'-i --rm {flags}')} ask")
    assert not inside.gets(6146) and inside.gets(6144)
    wait_until(lambda: "0 B of 6 GiB in use, and the rest is reserved" in inside.stderr())
    assert bobs.gets(3072) and own.gets(2046) and used(engine) == 12288
    bobs.finish()
    wait_until(lambda: inside.gets(4096))

    def alices():
        (user,) = (it for it in machine.status(user="chen")["users"] if it["name"] == "alice")
        return sum(user["used"].values())

    wait_until(lambda: alices() == 12 * GIB)


def test_once_its_run_has_ended_such_a_container_has_its_limit_to_itself_and_says_so(engine):
    command = engine.under_run("--limit 2GiB", "-i --name kept")
    assert engine.shell(f"{command} ask").returncode == 0
    engine.machine.shell("rm -rf /dev/shm/vramcap*", check=True)
    again = engine.start(f"{engine.tool} start --attach --interactive kept")
    assert again.ask(2050) == (False, 2048) and again.gets(2048)
    wait_until(lambda: "has its limit to itself" in again.stderr())


def test_a_containers_own_variables_only_tighten(engine):
    for way in engine.under_run, engine.with_env:
        for limit, total in ("1GiB", 1024), ("8GiB", 2048):
            flags = f"-i --rm -e VRAMCAP_LIMIT={limit} -e VRAMCAP_STATE_DIR=/elsewhere"
            program = engine.start(f"{way('--group g --limit 2GiB', flags)} ask")
            assert program.ask(512) == (True, total) and engine.groups() == {"g": 512}
            program.finish()


def test_the_cap_outlasts_an_emptied_environment(engine):
    card = " ".join(f"{name}={value}" for name, value in engine.machine.variables.items())
    program = engine.start(f"{engine.with_env('--limit 2GiB')} env -i {card} /bin/ask")
    assert program.ask(2050) == (False, 2048)


def test_a_users_budget_and_reserve_cover_their_containers(engine):
    machine = engine.machine
    machine.write_policy(POLICY + 'reserve = "6GiB"\n')
    inside = engine.start(f"{engine.with_env('--limit 20GiB')} ask")
    assert inside.ask(4096) == (True, 6144)
    outside = engine.start("vramcap run -- ask")
    assert not outside.gets(2050) and outside.gets(1024) and not inside.gets(1026)
    # All that is not alice's reserve: what her container holds lies within that.
    bobs = machine.start("vramcap run -- ask", "bob")
    assert not bobs.gets(6146) and bobs.gets(6144) and inside.gets(1024)
    machine.write_policy(POLICY.replace("6GiB", "3GiB"))
    wait_until(lambda: inside.ask(0)[1] == 3072)


def test_a_container_keeps_other_users_reserves_and_they_keep_its(engine):
    machine = engine.machine
    machine.write_policy('[user.bob]\nreserve = "4GiB"\n')
    assert machine.start("vramcap run -- ask", "bob").gets(3072)
    inside = engine.start(f"{engine.with_env('--group g --reserve 5GiB')} ask")
    assert inside.gets(2)
    chens = machine.start("vramcap run -- ask", "chen")
    assert not chens.gets(3074) and chens.gets(2048)
    assert not inside.gets(6144) and inside.gets(6142)


def test_a_container_from_before_the_policy_is_bound_by_it_and_lifts_nothing(engine):
    waits = "sh -c 'echo 1 0; read -r _; exec ask'"
    inside = engine.start(f"{engine.with_env('--group g')} {waits}")
    inside.answer()
    engine.machine.write_policy(POLICY)
    assert engine.start("vramcap run -- ask").gets(4096)
    inside.begin_to_ask("go")
    assert inside.ask(2050) == (False, 6144)


def test_an_image_keeps_its_preload_and_a_musl_one_starts(engine):
    for way in engine.under_run, engine.with_env:
        script = "sh -c 'printenv LD_PRELOAD; echo 2050 | ask'"
        done = engine.shell(f"{way('--limit 2GiB', '--rm', 'preload')} {script}")
        assert done.stdout == "libm.so.6\n0 2048\n", done.stderr
        done = engine.shell(f"{way('--limit 2GiB', '--rm', 'musl')} hello")
        assert (done.returncode, done.stdout) == (0, "hello\n"), done.stderr


def test_an_images_user_stays_and_is_in_the_job(engine):
    engine.machine.write_policy(POLICY)
    as_user = "sh -c 'echo 1 $(id -u); exec ask'"
    inside = engine.start(f"{engine.under_run('--group g --limit 20GiB', image='user')} {as_user}")
    assert inside.answer() == (True, 1000)
    assert inside.ask(4096) == (True, 6144) and engine.groups() == {"g": 4096}
    assert not engine.start("vramcap run -- ask").gets(2050)
    assert "cannot open the groups" not in inside.stderr()


def test_with_no_run_such_a_user_has_the_limits_to_itself_and_says_so(engine):
    engine.machine.write_policy(POLICY)
    two = "sh -c '{ echo 4096; sleep 999; } | ask & read -r _; exec ask'"
    inside = engine.start(f"{engine.with_env('--group g --limit 20GiB', image='user')} {two}")
    assert inside.answer() == (True, 6144)
    inside.begin_to_ask("go")
    assert not inside.gets(2050) and inside.gets(2048)
    assert "user 1000 of this container cannot open the groups of alice" in inside.stderr()


@pytest.mark.parametrize("cards", ["8GiB,12GiB"])
def test_the_picked_card_is_passed_in_and_reserved(engine):
    inside = engine.start(f"{engine.under_run('--gpus 1 --reserve 10GiB')} ask")
    assert inside.gets(9216) and (used(engine, 0), used(engine, 1)) == (0, 9216)
    bobs = engine.machine.start("CUDA_VISIBLE_DEVICES=1 vramcap run -- ask", "bob")
    assert not bobs.gets(2050) and bobs.gets(2048) and inside.gets(1024)
    assert "vramcap" not in inside.stderr()


def test_a_container_steps_aside_saves_and_comes_back(engine):
    inside = engine.start(f"{engine.under_run('--preemptible --queue --reserve 8GiB')} {SAVES}")
    assert inside.gets(8192)
    urgent = engine.machine.start("exec vramcap run --queue --reserve 8GiB -- ask", "bob")
    assert urgent.gets(8192) and inside.process.stdout.readline() == "saved\n"
    assert engine.running() == []
    urgent.finish()
    wait_until(engine.running)
    assert inside.gets(8192)


def test_one_that_ignores_the_signal_is_killed_after_the_grace(engine):
    # As PID 1 with no handler, `ask` never gets SIGTERM.
    inside = engine.start(f"{engine.under_run('--preemptible --grace 1s --reserve 8GiB')} ask")
    assert inside.gets(8192)
    assert engine.machine.start("vramcap run --queue --reserve 8GiB -- ask", "bob").gets(8192)
    assert inside.process.wait(30) == NO_ROOM and engine.running() == []


def detached(engine, settings):
    """Its `run`, and that one's PID."""
    job = engine.start(f"echo 1 $$; {engine.under_run(settings, '--detach')} {HOLDS}")
    pid = job.answer()[1]
    wait_until(lambda: used(engine) == 1024)
    # The container starts before the tool has listed it and ended. Until then, `run` would pass a
    # signal to the tool.
    names = f"for it in $(cat /proc/{pid}/task/{pid}/children); do cat /proc/$it/comm; done"
    wait_until(lambda: engine.tool not in engine.shell(names).stdout.splitlines())
    return job, pid


def test_a_detached_container_is_waited_for_and_signalled(engine):
    job, pid = detached(engine, "--wait --limit 2GiB")
    engine.shell(f"kill -{SIGTERM} {pid}", check=True)
    assert job.process.wait(30) == 0 and engine.running() == []
    job, _ = detached(engine, "--report r.json")
    engine.shell(f"{engine.tool} kill {engine.running()[0]}", check=True)
    assert job.process.wait(30) == 128 + SIGKILL


@pytest.mark.parametrize("tidying", ["true", "rm .local/share/vramcap/jobs/*/relay"])
def test_a_reserve_that_an_ended_run_told_of_does_not_bind_its_container_for_ever(engine, tidying):
    bobs = engine.machine.start("vramcap run --reserve 8GiB -- ask", "bob")
    assert bobs.gets(2)
    keeps_asking = "sh -c '{ echo 2; while sleep 0.1; do echo 6144; done; } | ask'"
    command = engine.under_run("--wait --limit 10GiB", "--detach")
    job = engine.start(f"echo 1 $$; {command} {keeps_asking}")
    pid = job.answer()[1]
    wait_until(lambda: used(engine) == 4)
    engine.shell(f"kill -{SIGKILL} {pid}; {tidying}", check=True)
    bobs.finish()
    wait_until(lambda: used(engine) == 6146)


def test_a_detached_container_steps_aside(engine):
    job, _ = detached(engine, "--wait --preemptible --reserve 8GiB")
    assert engine.machine.start("vramcap run --queue --reserve 12GiB -- ask", "bob").gets(12288)
    assert job.process.wait(30) == NO_ROOM and engine.running() == []


@pytest.mark.parametrize("way", ["under_run", "with_env"])
def test_a_container_comes_back_capped_after_a_logout(engine, way):
    command = getattr(engine, way)("--group g --limit 2GiB", "-i --name kept")
    assert engine.shell(f"{command} ask").returncode == 0
    engine.machine.shell("rm -rf /dev/shm/vramcap*", check=True)
    again = engine.start(f"{engine.tool} start --attach --interactive kept")
    assert again.ask(1024) == (True, 2048) and engine.groups() == {"g": 1024}
    outside = engine.start("vramcap run --group g -- ask")
    assert not outside.gets(1026) and outside.gets(1024)
    again.finish()
    engine.shell("rm -r .local/share/vramcap", check=True)
    done = engine.shell(f"echo 2 | {engine.tool} start --attach --interactive kept")
    assert done.returncode != 0 and done.stdout == ""


def test_a_run_inside_the_container_stays_in_the_job(engine):
    flags = f"-i --rm --volume {COMMAND}:/bin/vramcap:ro"
    command = engine.under_run("--group g --limit 2GiB", flags)
    inside = engine.start(f"{command} vramcap run --limit 1GiB -- ask")
    assert inside.ask(1024) == (True, 1024) and engine.groups() == {"g": 1024}
    assert inside.finish() == 0 and "vramcap" not in inside.stderr()


def test_names_and_paths_stay_text(engine):
    folder = shlex.quote(AWKWARD)
    settings = f"--group g --limit 2GiB --label '$(id), \"x\"' --state-dir {folder}/state"
    engine.shell(f"mkdir {folder}", check=True)
    printed = f"flags=$(vramcap env --format {engine.tool} {settings} --report {folder}/r.json)"
    for script in engine.under_run(settings), f'{printed}; eval "{engine.run("-i --rm $flags")}"':
        program = engine.start(f"{script} ask")
        assert program.ask(512) == (True, 2048)
        (group,) = engine.machine.status(f"--state-dir {folder}/state", engine.user)["groups"]
        assert [it["label"] for it in group["members"]] == ['$(id), "x"']
        assert program.finish() == 0
    (device,) = json.loads(engine.shell(f"cat {folder}/r.json").stdout)["devices"]
    assert device["peak"] == 512 * MIB


def test_after_a_mistake_cuda_does_not_start_in_the_container(engine):
    for mistake, cause in ("--limit 8", "limit"), ("--limt 8GiB", "--limt"):
        done = engine.shell(f"echo 2 | {engine.with_env(mistake)} ask")
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr and "`vramcap env` failed" in done.stderr


def test_where_the_cap_cannot_be_carried_nothing_starts(engine):
    tool = engine.tool
    with socket.create_server(("127.0.0.1", 0)) as daemon:
        address = f"tcp://127.0.0.1:{daemon.getsockname()[1]}"
        variable, flag = {"docker": ("DOCKER", "-H"), "podman": ("CONTAINER", "--url")}[tool]
        for command, way in (
            (f"-- {tool} compose up", "--format cdi"),
            (f"-- {tool} exec name ask", f"--format {tool}"),
            (f"-- {tool} start name", f"--format {tool}"),
            (f"-- sudo {tool} run plain ask", "put `vramcap run` after that"),
            (f"-- {tool} {flag} {address} run plain ask", "on that machine"),
            (f"-- env {variable}_HOST={address} {tool} run plain ask", "on that machine"),
            (f"--trace -- {tool} run plain ask", "before the container's own command"),
        ):
            done = engine.shell(f"vramcap run --limit 2GiB {command}")
            assert done.returncode == 125 and way in done.stderr, command
        daemon.setblocking(False)
        with pytest.raises(BlockingIOError):
            daemon.accept()
    assert engine.shell(f"vramcap run --limit 2GiB -- {tool} ps --all --quiet").stdout == ""


def test_a_scripts_container_is_named_unless_the_script_carries_the_cap_on(engine):
    command = f"{engine.run('-i --rm')} ask"
    bare = engine.start(f"vramcap run --limit 2GiB -- sh -c '{command}; exit'")
    wait_until(lambda: f"{engine.tool} has started a container outside the cap" in bare.stderr())
    carried = engine.start(f"vramcap run --limit 2GiB -- sh -c 'vramcap run -- {command}; exit'")
    assert carried.ask(2048) == (True, 2048) and list(engine.groups().values()).count(2048) == 1
    assert carried.finish() == 0 and "vramcap" not in carried.stderr()


def test_fit_finds_a_containers_limit(engine):
    job = "sh -c 'set -- $(echo 1000 | ask); [ $1 = 1 ]'"
    done = engine.shell(f"vramcap fit --json -- {engine.run('--rm')} {job}")
    assert 1000 * MIB <= json.loads(done.stdout)["limit"] <= 1200 * MIB, done.stderr
