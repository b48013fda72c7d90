"""Every test gets its own simulated card, state folder and environment."""

import os
import subprocess
from functools import cache, cached_property
from pathlib import Path

import pytest
from support import BUILD, VRAMCAP
from support.program import PUPPET, Program

# Root's `run` passes over a folder that others cannot enter, and would then differ from `env`.
IS_CLOSED = os.geteuid() == 0 and any(not it.stat().st_mode & 1 for it in BUILD.parents)
BASE_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "XDG_DATA_HOME": "/var/tmp/vramcap-test-data" if IS_CLOSED else str(BUILD / "test-data"),
    "LANG": "C.UTF-8",
}


@cache
def installed(variable, wsl=0):
    command = [VRAMCAP, "run", "--simulate", "1GiB", "--", "printenv", variable]
    environment = BASE_ENVIRONMENT | {"VRAMCAP_SIM_WSL": str(wsl)}
    return subprocess.check_output(command, env=environment, text=True).strip()


class Bench:
    """A machine with a simulated 12 GiB card. Keyword arguments are VRAMCAP_* variables."""

    def __init__(self, folder):
        self.folder = folder
        self.state_dir = folder / "state"
        self.base = BASE_ENVIRONMENT | {
            "HOME": str(folder),
            "VRAMCAP_STATE_DIR": str(self.state_dir),
            "VRAMCAP_SIM_DIR": str(folder / "card"),
        }
        self.programs = []

    def configure(self, **variables):
        """Sets variables for everything started from now on, as in sim_desktop="1500MiB"."""
        self.base |= as_variables(variables)
        return self

    @cached_property
    def library(self):
        """The built libvramcap.so."""
        return Path(self.preload.replace("$PLATFORM/", ""))

    @cached_property
    def preload(self):
        """The same as `run` names it, by a path that musl's loader does not find."""
        return installed("LD_PRELOAD").split(":")[0]

    @cached_property
    def runtime_libraries(self):
        """The simulated runtime and cuBLAS, as a value for LD_PRELOAD."""
        return installed("LD_PRELOAD").partition(":")[2].replace("$PLATFORM/", "")

    @cached_property
    def card_libraries(self):
        """The folder with the simulated libcuda.so.1; configure the card before using it."""
        by_card = int(str(self.base.get("VRAMCAP_SIM_CARDS")).endswith("-wsl"))
        return Path(installed("LD_LIBRARY_PATH", self.base.get("VRAMCAP_SIM_WSL", by_card)))

    def environment(self, preload=False, **variables):
        environment = self.base | {"LD_LIBRARY_PATH": str(self.card_libraries)}
        if preload:
            environment["LD_PRELOAD"] = str(self.library)
        return environment | as_variables(variables)

    def execute(self, *command, env=None, check=False, **options):
        """Runs a command on the card to its end."""
        options = {"capture_output": True, "text": True, "cwd": self.folder} | options
        command, env = [*map(str, command)], env or self.environment()
        return subprocess.run(command, env=env, check=check, **options)

    def vramcap(self, *arguments, **options):
        return self.execute(VRAMCAP, *arguments, **options)

    def start(self, *launcher, env=None):
        """A puppet, behind `launcher` if there is one, that has not yet touched CUDA."""
        self.programs.append(Program([*map(str, launcher), *PUPPET], env or self.environment()))
        return self.programs[-1]

    def capped(self, **settings):
        """A puppet under a bare LD_PRELOAD, with a context."""
        return self.start(env=self.environment(preload=True, **settings)).use()

    def under_run(self, *flags):
        """A puppet under `vramcap run`, with a context."""
        return self.start(VRAMCAP, "run", *flags, "--").use()

    @cached_property
    def judge(self):
        """A process with no preload and no context, to read the card's figures from outside."""
        return self.start()


def as_variables(variables):
    return {
        name if name.isupper() else f"VRAMCAP_{name.upper()}": str(value)
        for name, value in variables.items()
    }


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for program in bench.programs:
        program.close()
