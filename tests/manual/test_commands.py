"""Every command that the manual gives without its output works as it is written.

Stand-ins take the place of the tools, so this holds the commands, not the tools.
"""

import os
import shlex

import pytest
from support import BUILD, EXAMPLES, ROOT
from support.cards import KINDS
from support.jobs import REPLAY, job
from support.manual import FENCED, PAGES

# These build, install or check the project, so the file that runs each is one that may take the time.
RUN_BY = {
    "scripts/demo": "tests/clients/test_replays.py",
    "scripts/test": ".ci/run",
    "scripts/bench": "tests/simulator/test_bench.py",
    "scripts/release": ".ci/run",
    "scripts/gpu-check": "tests/simulator/test_conformance.py",
    "./gpu-check": "scripts/check-release",
    "pip install": "scripts/check-install",
    "sha256sum": "scripts/check-release",
    "tar ": "scripts/check-release",
    "cargo build": "scripts/test",
    "cargo test": "scripts/test",
}
AROUND_THOSE = ".ci/run", "cd ", "mkdir ", "export PATH="
TOOLS = {
    **dict.fromkeys(["python", "pytest", "nvidia-smi"], job("hold=3072")),
    **dict.fromkeys(["llama-server", "ollama", "first", "second", "server"], job("share=90")),
    "trtllm-build": (REPLAY, "wsl-build", "--share"),
    "trtexec": job("probe=99999", "hold=4096"),
    **dict.fromkeys(["tritonserver", "trtllm-serve"], job("share=90", "hold=512")),
    **dict.fromkeys(["docker", "mpirun"], job("hold=64")),
    "vllm": job("hold=1024"),
}


def commands(page):
    """Each with whether its comment says that it fails."""
    for kind, block in FENCED.findall(PAGES[page]):
        for line in block.splitlines():
            command, _, comment = line.removeprefix("$ ").partition("# ")
            is_command = kind == "sh" or (kind == "text" and line.startswith("$ "))
            if is_command and command and not command.startswith((*RUN_BY, *AROUND_THOSE)):
                yield command.strip(), comment == "fails"


def test_the_commands_that_build_are_run_elsewhere():
    for command, runner in RUN_BY.items():
        assert command in (ROOT / runner).read_text(), command


def shell_with_tools(bench):
    for name, command in TOOLS.items():
        # `run` also asks Docker about its daemon and its containers.
        only_run = '[ "$1" = run ] || exit 0\n' * (name == "docker")
        script = f"#!/bin/sh\n{only_run}exec {shlex.join(map(str, command))}\n"
        (bench.folder / name).write_text(script)
        (bench.folder / name).chmod(0o755)
    environment = bench.environment(PATH=f"{bench.folder}:{BUILD}:{EXAMPLES}:{os.environ['PATH']}")
    # A simulated run brings cards of its own.
    own = {name: it for name, it in environment.items() if not name.startswith("VRAMCAP_SIM_")}
    return lambda line: bench.execute(
        "sh", "-c", line, env=own if "--simulate" in line else environment
    )


CASES = [(page, "linux") for page in PAGES if any(commands(page))]
CASES += [
    (page, kind) for page in ("README.md", "docs/recipes.md") for kind in ("container", "wsl")
]


@pytest.mark.parametrize(("page", "kind"), CASES)
def test_every_other_command_works(bench, page, kind):
    KINDS[kind].set_up(bench, sim_desktop="1500MiB", sim_blind=int(kind == "wsl"))
    shell = shell_with_tools(bench)
    assert shell("trtllm-build").returncode == 1
    assert shell("vramcap run --report good.json -- python").returncode == 0
    for line, fails in commands(page):
        done = shell(line)
        assert done.returncode == fails, f"{line}\n{done.stdout}{done.stderr}"
