"""A whole host: Debian 12 under systemd, in namespaces. `scripts/test-host` fetches its parts."""

import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import DEPS, ROOT, wait_until
from support.machine import Machine

POWER_OFF = signal.SIGRTMIN + 4
# A test that needs one of these starts it.
DORMANT = (
    "docker",
    "containerd",
    "slurmd",
    "slurmctld",
    "podman",
    "podman-restart",
    "podman-auto-update",
)
JOIN = 'mkdir -p "$0"; echo $$ >"$0/cgroup.procs"; exec "$@"'
DOCKER = """{"bridge": "none", "iptables": false, "ip-forward": false, "ip-masq": false,
    "storage-driver": "vfs", "shutdown-timeout": 1}"""
# `--gpus` makes Docker call this. NVIDIA's own puts the driver and the devices in.
GPU_HOOK = """#!/usr/bin/python3
import json, os, subprocess, sys
state = json.load(sys.stdin)
root = json.load(open(state["bundle"] + "/config.json"))["root"]["path"]
os.makedirs(root + "/usr/local/state", exist_ok=True)
inside = ["/usr/bin/nsenter", "--mount", f"--target={state['pid']}"]
subprocess.check_call([*inside, "/bin/mount", "--bind", "/usr/local/state", root + "/usr/local/state"])
"""


def cgroups():
    """The cgroup2 folder that this process is in."""
    listed = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True)
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    return Path(listed.split()[0]) / own


class Host(Machine):
    def __init__(self, bench):
        self.furnish(bench)
        self.cgroup = cgroups() / f"vramcap-test-{os.getpid()}"
        self.booted = self.holder = None
        units = bench.folder / "upper/etc/systemd/system"
        units.mkdir(parents=True)
        for unit in "docker.socket", *(f"{it}.service" for it in DORMANT):
            (units / unit).symlink_to("/dev/null")

    def set_up(self):
        self.boot()
        self.add_users()
        self.append("systemd/logind.conf", "UserStopDelaySec=0")
        self.append("sudoers.d/all", "ALL ALL=(ALL) NOPASSWD: ALL")
        # The simulated card reaches every process, as a real one does.
        card = " ".join(f"{name}={value}" for name, value in self.variables.items())
        self.append("systemd/system.conf", f"DefaultEnvironment={card}")
        self.append("ld.so.conf.d/card.conf", "/usr/local/card")
        self.must("ldconfig; systemctl daemon-reload; systemctl restart systemd-logind")

    def boot(self):
        command = [ROOT / "tests/host/boot", self.bench.folder, DEPS, self.cgroup]
        self.booted = subprocess.Popen(command, stdin=subprocess.DEVNULL)

        def systemd():
            assert self.booted.poll() is None, "the host did not boot"
            return self.bench.execute(
                "pgrep", "--parent", self.booted.pid, "--exact", "systemd"
            ).stdout

        self.holder = int(wait_until(systemd))
        wait_until(Path(f"/proc/{self.holder}/root/run/systemd/private").exists)
        self.etc = Path(f"/proc/{self.holder}/root/etc")
        inside = ["nsenter", "--all", f"--target={self.holder}"]
        self.enter = ["sh", "-c", JOIN, str(self.cgroup / "tests"), *inside]
        self.shell("systemctl is-system-running --wait")

    def power_off(self, how=POWER_OFF):
        """The signal goes to the host's own systemd."""
        if self.booted and self.booted.poll() is None:
            os.kill(self.holder or self.booted.pid, how)
            self.booted.wait(120)
        if self.cgroup.exists():
            wait_until(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text())
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                os.rmdir(folder)

    def reboot(self):
        self.power_off()
        self.boot()

    def must(self, script, user=None):
        done = self.shell(f"set -e; {script}", user)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start_docker(self):
        self.append("docker/daemon.json", DOCKER)
        hook = self.bench.folder / "local/bin/nvidia-container-runtime-hook"
        hook.write_text(GPU_HOOK)
        hook.chmod(0o755)
        units = "containerd.service docker.socket docker.service"
        self.must(f"gpasswd -a alice docker; systemctl unmask {units}; systemctl start {units}")


@contextmanager
def whole_host(bench):
    host = Host(bench)
    try:
        host.set_up()
        yield host
    finally:
        for program in bench.programs:
            program.process.kill()
            program.process.wait()
        host.power_off(signal.SIGKILL)
