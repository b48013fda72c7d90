"""A machine with Debian's Podman, for root and rootless."""

import shutil

import pytest

from support import DEPS
from support.machine import THREE_USERS, Machine

PODMAN = DEPS / "podman"
# crun refuses hybrid cgroups. Rootless, it mounts a /proc only beside one that nothing covers.
MOUNTS = f"""set -e
mkdir /usr/local/podman /usr/local/proc; mount --bind {PODMAN} /usr/local/podman
for folder in /run /var/lib /var/cache; do mount -t tmpfs -o mode=755 none $folder; done
mount -t cgroup2 none /sys/fs/cgroup; mount -o remount,bind,ro /sys/fs/cgroup
mount -t proc none /usr/local/proc
for program in podman crun conmon newuidmap newgidmap; do
    ln -s "$(PATH=/usr/local/podman/usr/bin:$PATH; command -v $program)" /usr/local/bin
done
ldconfig -X /usr/local/podman/usr/lib/*-linux-gnu /usr/local/podman/lib/*-linux-gnu"""
ANY_IMAGE = '{"default": [{"type": "insecureAcceptAnything"}]}'
# Under keep-id a container's root must reach the images, and the homes are closed to it.
STORAGE_CONF = """[storage]
driver = "vfs"
runroot = "/run/containers/storage"
graphroot = "/var/lib/containers/storage"
rootless_storage_path = "/var/tmp/$USER"
"""
CONTAINERS_CONF = """[containers]
cgroups = "disabled"
netns = "none"
default_ulimits = []
default_sysctls = []
volumes = ["/usr/local/state:/usr/local/state"]
[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""


def set_up_podman(machine):
    """The simulated card's state is mounted into every container, as a real card's devices are."""
    machine.append("containers/containers.conf", CONTAINERS_CONF)
    (machine.etc / "containers/policy.json").write_text(ANY_IMAGE)
    machine.append("containers/storage.conf", STORAGE_CONF)
    for index, (name, number) in enumerate(THREE_USERS.items(), 10):
        for file in "subuid", "subgid":
            machine.append(file, f"{name}:{index << 16}:65536")
        machine.shell(f"install -d -m 700 -o {name} /run/user/{number}", check=True)


def machine_with_podman(bench):
    if not PODMAN.exists():
        pytest.skip("Podman is fetched from Debian")
    machine = Machine(bench)
    shutil.rmtree(machine.etc / "containers", ignore_errors=True)
    machine.shell(MOUNTS, check=True)
    set_up_podman(machine)
    return machine
