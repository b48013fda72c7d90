"""Short CUDA programs, and what vramcap says about them."""

import json
import re
import sys

from support import EXAMPLES, ROOT

FIXTURES = ROOT / "tests/fixtures/report"
REPLAY = EXAMPLES / "replay"


def job(*steps):
    return [sys.executable, "-S", FIXTURES / "job.py", *steps]


def run_reported(bench, command, *flags):
    """Runs `command` with a report. Returns the finished process and the report."""
    ran = bench.vramcap("run", "--report", "report.json", *flags, "--", *command)
    return ran, json.loads((bench.folder / "report.json").read_text())


def verdict(bench, report="report.json"):
    explained = bench.vramcap("explain", report, "--json")
    assert explained.returncode == 0, explained.stderr
    return json.loads(explained.stdout)


def suggestions(printed):
    """Each set of flags that a verdict tells its reader to try."""
    return [flags.split() for flags in re.findall(r"Try `([^`]+)`", printed)]
