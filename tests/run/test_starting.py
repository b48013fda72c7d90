"""Every way to start a job, against every mishap: the job is capped, or CUDA does not start.

tests/containers and tests/host do the same for containers, services and Slurm, with the real tools.
"""

import json
import shlex
import shutil
import sys

import pytest
from support import ROOT
from support.cards import LINUX
from support.machine import PRELOAD, Machine

DEPLOY = ROOT / "examples/deploy"
KERNEL = shlex.join(json.loads((DEPLOY / "kernel.json").read_text())["argv"])
PYTHON = """import os, subprocess
path = subprocess.run("vramcap env --format path".split(), stdout=-1, text=True).stdout.strip()
os.execvpe("ask", ["ask"], os.environ | {"LD_PRELOAD": path})"""

# Each ends in `ask`. $FLAGS are the user's, and the file has the limit for a way that takes none.
WAYS = {
    "run": "vramcap run $FLAGS -- ask",
    "sh": 'eval "$(vramcap env $FLAGS)"; ask',
    "mpirun": "mpirun $(vramcap env --format mpirun --group ranks $FLAGS) ask",
    "path": "LD_PRELOAD=$(vramcap env --format path) ask",
    "preload": f"LD_PRELOAD={PRELOAD} ask",
    "python": shlex.join([sys.executable, "-Sc", PYTHON]),
    "triton.sh": "triton.sh models",
    "kai.sh": "GPU_PORTION=0.7 kai.sh ask",
    "kernel.json": KERNEL,
}
# A remote rank gets neither the caller's variables nor their home.
ELSEWHERE = "unset VRAMCAP_LIMT VRAMCAP_HEADROOM; HOME=/; "
STAND_INS = {
    "mpirun": ELSEWHERE + 'while [ "$1" = -x ]; do export "$2"; shift 2; done; ask',
    "python3": "exec ask",
    "python": "exec ask",
}
FILE = "~/.config/vramcap/config.toml"
# What goes wrong, and words of the cause.
MISTAKES = {
    "key": (f"echo 'limt = \"1GiB\"' >{FILE}", "limt"),
    "syntax": (f"echo 'limit = 8 GiB' >{FILE}", "config.toml"),
    "group": (f"printf '[group.nb]\\nlimt = \"1GiB\"' >{FILE}", "limt"),
    "variable": ("export VRAMCAP_LIMT=1GiB", "VRAMCAP_LIMT"),
    "value": ("export VRAMCAP_HEADROOM=8", "headroom"),
    "policy": ("mkdir -p /etc/vramcap; echo 'user = 3' >/etc/vramcap/config.toml", "user"),
    "size": ("FLAGS='--limit 8'", "limit"),
    "flag": ("FLAGS='--limt 8GiB'", "--limt"),
}
ALL_OF_THE_CARD = 11_400


@pytest.fixture
def machine(bench):
    machine = Machine(LINUX.set_up(bench))
    programs = bench.folder / "local/bin"
    for name, script in STAND_INS.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    for name in filter(lambda name: name.endswith(".sh"), WAYS):
        shutil.copy(DEPLOY / name, programs)
    machine.shell(f"mkdir -p ~/.config/vramcap; echo 'limit = \"8GiB\"' >{FILE}", check=True)
    return machine


def attempt(machine, script, mib):
    """Whether the job got that much, and what was said."""
    done = machine.shell(f"echo {mib} | {{ {script}; }}")
    return done.stdout.startswith("1 "), done.stderr


def test_with_no_mishap_each_way_caps(machine):
    assert attempt(machine, "ask", ALL_OF_THE_CARD)[0]
    for name, way in WAYS.items():
        program = machine.start(way)
        assert program.gets(6000) and not program.gets(ALL_OF_THE_CARD - 6000), name
        program.finish()


@pytest.mark.parametrize("mistake", MISTAKES)
def test_after_a_mistake_cuda_does_not_start(machine, mistake):
    script, cause = MISTAKES[mistake]
    for name, way in WAYS.items():
        if "FLAGS" in way or "FLAGS" not in script:
            is_granted, said = attempt(machine, f"{script}; {way}", 2)
            assert not is_granted and cause in said, (name, said)


def test_a_later_success_of_env_lifts_its_earlier_failure(machine):
    assert attempt(machine, 'eval "$(vramcap env --limit 8)"; eval "$(vramcap env)"; ask', 2)[0]


@pytest.mark.parametrize("state_dir", ["", "/var/tmp/state"], ids=["usual", "elsewhere"])
def test_a_job_is_not_forgotten_when_a_logout_empties_dev_shm(machine, state_dir):
    machine.append("vramcap/config.toml", '[user."*"]\nlimit = "4GiB"')
    machine.environment["VRAMCAP_STATE_DIR"] = state_dir
    for name, way in WAYS.items():
        first = machine.start(way)
        assert first.gets(3000), name
        machine.shell("rm -rf /dev/shm/*", check=True)
        is_granted, said = attempt(machine, way, 3000)
        assert not is_granted and "vramcap: " in said, (name, said)
        first.finish()
        assert attempt(machine, way, 3000)[0], name


def test_a_reserve_holds_when_dev_shm_is_full(machine):
    assert machine.start("vramcap run --group owner --reserve 8GiB -- ask").gets(2)
    machine.shell("mount -o remount,size=64M /dev/shm; cat /dev/zero >/dev/shm/filler")
    for name, way in WAYS.items():
        is_granted, said = attempt(machine, way, 6000)
        assert not is_granted and "vramcap: " in said, (name, said)
    assert attempt(machine, "ask", 6000)[0]
