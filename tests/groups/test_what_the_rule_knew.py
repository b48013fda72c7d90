"""A refusal keeps the levels that the rule weighed, so that nobody has to rebuild them."""

import json

from support import GIB, VRAMCAP
from support.jobs import job

FIELDS = "owner", "name", "is_own", "limit", "used", "inside", "reserve"


def levels(bench, *launcher):
    bench.execute(VRAMCAP, "run", *launcher, "--", *job("hold=1024", "hold=8192"))
    (device,) = json.loads((bench.folder / "run.json").read_text())["devices"]
    (refusal,) = device["refusal_groups"]
    in_gib = [{**it, **{k: it[k] and it[k] / GIB for k in FIELDS[3:]}} for it in refusal["levels"]]
    return [tuple(it[key] for key in FIELDS) for it in in_gib]


def test_each_level_has_its_own_limit_and_the_weight_inside_it(bench):
    bench.under_run("--group", "team", "--limit", "10GiB")
    bench.under_run("--group", "team/a", "--reserve", "4GiB").alloc(GIB)
    bench.start().use().alloc(2 * GIB)
    assert levels(bench, "--group", "team/b", "--headroom", "1GiB", "--report", "run.json") == [
        ("process", "", False, None, 1, 1, 0),
        ("group", "team/b", True, None, 1, 1, 0),
        ("group", "team", False, 10, 2, 5, 0),
        ("card", "", False, 12, 2, 5, 0),
        ("card", "", False, 11, 1, 1, 0),
        ("free", "", False, 7, 0, 3, 0),
    ]


def test_a_nested_runs_limit_is_its_nests(bench):
    outer = "--group", "g", "--limit", "6GiB", "--", VRAMCAP, "run"
    assert levels(bench, *outer, "--limit", "2GiB", "--report", "run.json")[:3] == [
        ("process", "", False, None, 1, 1, 0),
        ("group", "g", False, 6, 1, 1, 0),
        ("nest", "", True, 2, 1, 1, 0),
    ]
