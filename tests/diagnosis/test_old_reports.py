"""Reports that the releases of 0.1 write get the verdict that the last of those gave them."""

import json

import pytest
from support import DEPS, GIB
from support.jobs import job, verdict

FIRST, LAST = (DEPS / name / "bin/vramcap" for name in ("released", "released-0.1"))
# The job's flags and steps, its cause, and the flags of another run that holds 1 GiB meanwhile.
SCENES = {
    "a limit": ("--limit 4GiB", "hold=2500 hold=2000", "near_miss", None),
    "headroom": ("--headroom 1GiB", "hold=7000 hold=4500", "near_miss", None),
    "the driver": ("", "hold=11000 hold=11000", "far_miss", None),
    "a share": ("--limit 4GiB", "share=95 hold=500", "filled", None),
    "a probe": ("--limit 4GiB", "probe=9000 hold=100 hold=100 exit=0", "routine", None),
}
AMONG_GROUPS = {
    "a parent": ("--group team/job", "hold=3500", "near_miss", "--group team --limit 4GiB"),
    "both": (
        "--group team/job --limit 2GiB",
        "hold=3500",
        "near_miss",
        "--group team --limit 4GiB",
    ),
    "a reserve": ("", "hold=7000", "reserved", "--group server --reserve 6GiB"),
    "a process": ("--group g --limit 2GiB", "hold=3000", "near_miss", "--group g --limit 8GiB"),
}
CASES = [
    *(pytest.param(FIRST, *it, id=f"first, {name}") for name, it in SCENES.items()),
    *(pytest.param(LAST, *it, id=f"last, {name}") for name, it in (SCENES | AMONG_GROUPS).items()),
]


@pytest.mark.parametrize(("release", "flags", "steps", "cause", "neighbour"), CASES)
def test_an_old_report_keeps_its_verdict(bench, release, flags, steps, cause, neighbour):
    run = release, "run", "--simulate", "12GiB"
    if neighbour:
        bench.start(*run, *neighbour.split(), "--").use().alloc(GIB)
    bench.execute(*run, *flags.split(), "--report", "report.json", "--", *job(*steps.split()))
    then = json.loads(bench.execute(LAST, "explain", "report.json", "--json", check=True).stdout)
    assert then["cause"] == cause and verdict(bench) == then
