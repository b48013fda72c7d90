"""systemd, logins, Apptainer, Slurm and Compose."""

import shutil

import pytest
from support import DEPS, GIB, ROOT, wait_until
from support.host import whole_host
from support.images import import_image, unpacked
from support.podman import set_up_podman

DEPLOY = ROOT / "examples/deploy"
APPTAINER = DEPS / "apptainer/bin/apptainer"
# For each line that it is sent, it starts a worker that asks for that much.
SERVER = """#!/bin/sh
echo 1024 | cat - /srv/never | ask >/dev/null &
while read -r size </srv/requests; do echo "$size" | ask >/srv/answers; done
"""
SLURM = """ClusterName=test
SlurmctldHost=host
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
GresTypes=gpu
NodeName=host CPUs=4 Gres=gpu:1
PartitionName=all Nodes=host Default=YES State=UP"""
COMPOSE = """services:
  server:
    image: plain
    command: [sh, -c, "{ echo 4098; echo 1024; sleep 999; } | ask"]
    devices:
      - vramcap.local/group=team"""
NO_NETWORK = '{"cniVersion": "0.4.0", "name": "compose_default", "plugins": [{"type": "loopback"}]}'


@pytest.fixture
def host(bench):
    with whole_host(bench.configure(sim_cards="24GiB")) as host:
        host.must("useradd --system --no-create-home inference")
        yield host


def install_server(host):
    host.must("mkdir -p /opt/tritonserver/bin; mkfifo -m 666 /srv/requests /srv/answers /srv/never")
    server = host.etc.parent / "opt/tritonserver/bin/tritonserver"
    server.write_text(SERVER)
    server.chmod(0o755)


def new_worker(host, mib):
    """Whether it got that much, and the total that it was shown."""
    return host.must(f"echo {mib} >/srv/requests; cat /srv/answers").split()


def clean_old_files(host):
    """As after 30 days, which is most distributions' rule."""
    host.append("tmpfiles.d/old.conf", "q /var/tmp 1777 root root 0")
    host.must("touch /var/tmp/old; systemd-tmpfiles --clean; test ! -e /var/tmp/old")


@pytest.mark.parametrize("without", ["nothing", "StateDirectory"])
def test_the_example_service_outlasts_a_cleaning_and_root_sees_it(host, without):
    install_server(host)
    lines = (DEPLOY / "inference.service").read_text().splitlines()
    kept = [it for it in lines if not it.startswith(without)]
    host.append("systemd/system/inference.service", "\n".join(kept))
    shutil.copy(DEPLOY / "vramcap-serve.service", host.etc / "systemd/system")
    host.must("systemctl daemon-reload; systemctl start inference vramcap-serve")
    wait_until(lambda: host.bench.judge.figure("used") == GIB)
    clean_old_files(host)
    assert new_worker(host, 20480) == ["0", "8192"]
    (group,) = host.status("--all-users")["groups"]
    assert (group["user"], group["name"], group["devices"][0]["used"]) == (
        "inference",
        "inference",
        GIB,
    )
    (user,) = host.status("--all-users")["users"]
    assert user["name"] == "inference"
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9479/metrics').read())"
    wait_until(lambda: 'group="inference"' in host.shell(f'python3 -c "{fetch}"').stdout)
    host.must("systemctl stop inference")


def install_unit(host, typed_by, flags):
    install_server(host)
    unit = (
        "[Service]\nUser=inference\nProtectHome=yes\nExecStart=/opt/tritonserver/bin/tritonserver"
    )
    host.append("systemd/system/server.service", unit)
    drop_in = host.shell(f"vramcap env --format systemd {flags}", typed_by)
    host.append("systemd/system/server.service.d/vramcap.conf", drop_in.stdout)
    host.must("systemctl daemon-reload")
    return drop_in


def test_roots_drop_in_caps_another_users_service_with_roots_declared_groups(host):
    tables = '[group.team]\nlimit = "4GiB"\n[group."team/a"]\nadvertise = "3GiB"'
    host.must(f"mkdir -p ~/.config/vramcap; echo '{tables}' >~/.config/vramcap/config.toml")
    printed = install_unit(host, None, "--group team/a --label '100% $HOME \"x\"'")
    assert (printed.returncode, printed.stderr) == (0, "")
    host.must("systemctl start server")
    wait_until(lambda: host.bench.judge.figure("used") == GIB)
    clean_old_files(host)
    assert new_worker(host, 3074) == ["0", "3072"] and new_worker(host, 3072) == ["1", "3072"]
    group = host.status("--all-users")["groups"][-1]
    assert [it["label"] for it in group["members"]] == ['100% $HOME "x"']


@pytest.mark.parametrize(("user", "flags"), [("alice", "--limit 4GiB"), (None, "--limit 8")])
def test_a_service_that_cannot_be_capped_gets_no_memory(host, user, flags):
    assert "vramcap: " in install_unit(host, user, flags).stderr
    if host.shell("systemctl start server").returncode == 0:
        assert new_worker(host, 2) == []
    assert host.bench.judge.figure("peak") == 0


def test_the_machines_preload_reaches_every_process(host):
    host.write_policy('[user."*"]\nlimit = "4GiB"')
    card = " ".join(f"{name}={value}" for name, value in host.variables.items())
    ways = {
        "ask": "alice",
        "systemd-run --user --quiet --pipe ask": "alice",
        f"sudo -u bob env {card} /usr/local/bin/ask": "alice",
        "systemd-run --quiet --pipe --uid=inference ask": None,
    }

    def answers():
        return {host.must(f"echo 8192 | {way}", user) for way, user in ways.items()}

    # A login that comes while the last logout is stopping the user's systemd gets no session.
    host.must("loginctl enable-linger alice")
    host.must("sudo vramcap preload on", "alice")
    assert answers() == {"0 4096\n"}
    host.reboot()
    assert answers() == {"0 4096\n"}
    assert host.must("systemctl --failed --no-legend") == ""
    host.must("sudo vramcap preload off", "alice")
    assert answers() == {"1 24576\n"}


@pytest.mark.parametrize("flags", ["", "--containall"])
def test_apptainer(host, flags):
    host.write_policy('[user.alice]\nlimit = "6GiB"')
    host.must(f"chmod a+x {' '.join(map(str, APPTAINER.parents[2:]))}")
    card = " ".join(f"--env {name}={value}" for name, value in host.variables.items())
    rest = f"{flags} {card} --bind /usr/local/state {unpacked(host, 'glibc')} ask"
    job = host.start(
        f"exec vramcap run --group g --limit 2GiB --reserve 2GiB --preemptible -- {APPTAINER} exec {rest}",
        "alice",
    )
    assert job.ask(10240) == (False, 2048) and job.gets(2048)
    other = host.start(
        f"{APPTAINER} exec $(vramcap env --format apptainer --limit 20GiB) {rest}", "alice"
    )
    assert other.ask(4098) == (False, 6144) and other.gets(4096)
    assert host.start("vramcap run --queue --reserve 20GiB -- ask", "bob").gets(20480)
    assert job.process.wait(30) == 75
    refused = host.shell(
        f"echo 2 | {APPTAINER} exec $(vramcap env --format apptainer --limit 8) {rest}", "alice"
    )
    assert (refused.returncode, refused.stdout) == (1, "") and "env` failed" in refused.stderr


def test_the_slurm_example_gives_a_jobs_tasks_one_budget(host):
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    host.append("systemd/network/lo.network", "[Match]\nName=lo\n[Network]\nAddress=127.0.0.2/8")
    host.must("systemctl start systemd-networkd")
    wait_until(lambda: host.shell("getent ahostsv4 host").returncode == 0)
    host.append("slurm/slurm.conf", SLURM)
    host.append("slurm/gres.conf", "Name=gpu File=/dev/full")
    host.append("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1")
    shutil.copy(DEPLOY / "slurm.sbatch", host.bench.folder / "local/bin")
    host.must("systemctl unmask slurmctld slurmd; systemctl start munge slurmctld slurmd")
    task = "sh -c '{ echo 3072; sleep 999; } | ask'"
    host.must("loginctl enable-linger alice")
    host.must(f"sbatch --output out /usr/local/bin/slurm.sbatch {task}", "alice")
    wait_until(lambda: host.shell("cat out", "alice").stdout.count(" 10240") == 4, 90)
    answers = [it for it in host.must("cat out", "alice").splitlines() if it.endswith(" 10240")]
    assert sorted(answers) == ["0 10240"] + 3 * ["1 10240"]
    assert [it["name"] for it in host.status(user="alice")["groups"]] == ["slurm-1"]


def test_one_line_of_a_compose_file_caps_a_service(host):
    host.must("rm -rf /var/lib/containers")
    set_up_podman(host)
    host.write_policy('[group.team]\nlimit = "4GiB"')
    import_image(host, "podman", None, "plain")
    host.append("cni/net.d/compose_default.conflist", NO_NETWORK)
    host.append("compose/compose.yaml", COMPOSE)
    host.must("mkdir -p /etc/cdi; vramcap env --format cdi >/etc/cdi/vramcap.json")
    host.must("cd /etc/compose; podman-compose up --detach")
    wait_until(lambda: host.bench.judge.figure("used") >= GIB)
    (group,) = host.status()["groups"]
    assert (group["name"], group["devices"][0]["used"]) == ("team", GIB)
    assert host.bench.judge.figure("peak") == GIB
