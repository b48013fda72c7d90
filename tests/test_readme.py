"""The README's commands work as they are written, and the manual's links lead somewhere."""

import os
import re
import shlex

import pytest
from support import BUILD, ROOT
from support.jobs import REPLAY, job

# These build the project, so the file that runs each is one that may take the time.
RUN_BY = {
    "scripts/demo": "tests/test_replays.py",
    "scripts/test": ".ci/run",
    "pip install .": "scripts/check-install",
}
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("examples/**/*.md")),
]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def readme_commands():
    blocks = FENCED.findall((ROOT / "README.md").read_text())
    lines = (line for kind, block in blocks if kind == "sh" for line in block.splitlines())
    return [*filter(None, (line.partition("#")[0].strip() for line in lines))]


def stand_in(folder, name, command):
    (folder / name).write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
    (folder / name).chmod(0o755)


def test_the_commands_that_build_are_run_elsewhere():
    assert {line for line in readme_commands() if not line.startswith("vramcap ")} == set(RUN_BY)
    for command, runner in RUN_BY.items():
        assert command in (ROOT / runner).read_text()


def test_every_other_command_works(bench):
    bench.configure(sim_cards="12227MiB", sim_desktop="1500MiB")
    stand_in(bench.folder, "python", job("hold=3072"))
    stand_in(bench.folder, "trtllm-build", [REPLAY, "wsl-build", "--fixed"])
    environment = bench.environment(PATH=f"{bench.folder}:{BUILD}:{os.environ['PATH']}")
    assert bench.execute("sh", "-c", "trtllm-build", env=environment).returncode == 1
    output = {}
    for line in readme_commands():
        if line not in RUN_BY:
            done = bench.execute("sh", "-c", line, env=environment)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            output[line.split()[1]] = done.stdout
    assert set(output) == {"doctor", "run", "explain", "fit"}
    assert output["fit"] == "3GiB\n"
    assert "3 GiB" in (bench.folder / "run.html").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
