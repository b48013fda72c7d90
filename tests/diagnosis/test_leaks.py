"""The verdict on a set of small programs that leak, and on their twins that do not."""

import json
import re
import subprocess

import pytest
from support import ROOT
from support.clients import PYTORCH, under_run

FOLDER = ROOT / "tests/fixtures/leaks"
SOURCE = (FOLDER / "programs.py").read_text()
PAIRS = re.findall(r"^def (\w+)_leaks\(", SOURCE, re.MULTILINE)


def is_right(name, found):
    """A leak must be put down to a marked line, and to a graph only where one keeps it."""
    if not name.endswith("_leaks"):
        return found["headline"].startswith("Out of memory") and found["cause"] != "growth"
    blamed = re.search(r"what \S*programs\.py:(\d+) holds", found["headline"])
    mark = blamed and SOURCE.splitlines()[int(blamed[1]) - 1].partition("  # ")[2]
    is_by_graph = any("autograd graph" in fact for fact in found["facts"])
    return mark == ("blame the graph" if is_by_graph else "blame")


@pytest.mark.clients
@pytest.mark.timeout(900)
def test_each_leak_is_put_down_to_its_line_and_no_twin_is_called_one(bench):
    flags = "--simulate", "rtx4090", "--limit", "1536MiB", "--trace", "--group", "set"
    command = [*under_run(*flags), PYTORCH, "-B", FOLDER / "serve.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    wrong = {}
    with subprocess.Popen(command, env=bench.environment(), **pipes) as server:
        for name in [pair + end for pair in PAIRS for end in ("_leaks", "")]:
            print(name, file=server.stdin)
            pid, status = server.stdout.readline().split()
            found = json.loads(bench.vramcap("explain", "--group", "set", "--json").stdout)
            is_its_own = status == "1" and f"(pid {pid})" in " ".join(found["facts"])
            if not (is_its_own and is_right(name, found)):
                wrong[name] = [found["headline"], *found["facts"]]
    assert len(PAIRS) == 31 and not wrong, json.dumps(wrong, indent=1)
