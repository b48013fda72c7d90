"""scripts/bench measures every row with the cap in force. Timings are not judged."""

import json
import subprocess

import pytest
from bench.measure import Sample
from bench.results import direct_line, growth_line
from bench.rows import all_rows
from support import ROOT, VRAMCAP
from support.clients import PYTORCH
from support.compile import compile_library

ROWS = {row.name: row for row in all_rows(1)}


def run_bench(*arguments):
    command = [ROOT / "scripts/bench", "--quick", "--command", VRAMCAP, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_every_row_is_measured_with_the_cap_in_force(bench, tmp_path):
    done = run_bench("--library", bench.library, "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())

    assert list(figures) == run_bench("--list").stdout.splitlines()
    assert all(figures.pop("queue").values()) and "3 waiters together" in done.stdout
    for row, cells in figures.items():
        assert f"| {row} " in done.stdout and all(time > 0 for time in cells.values())
    assert list(figures["plain 2 MiB"]) == ["no preload", "alone", "in a group", "with a report"]
    assert list(figures["members, starting them all"]) == ["2", "10", "20"]
    assert done.stdout.count("it is not intercepted") == 2


@pytest.mark.parametrize(
    ("row", "factor", "verdict"),
    [("modules", 1.9, "held"), ("modules", 2.1, "missed")]
    + [("members, starting them all", 19, "held"), ("members, starting them all", 21, "missed")],
)
def test_growth_is_judged_by_the_medians(row, factor, verdict):
    samples = {"few": [Sample(1), Sample(2), Sample(90)], "many": [Sample(2 * factor)]}
    *_, found, said = growth_line(ROWS[row], samples)
    assert found == f"{factor:.1f}×" and verdict in said


def test_an_intercepted_launch_is_named():
    samples = {"no preload": [Sample(1, direct=True)], "alone": [Sample(1, direct=False)]}
    assert direct_line(ROWS["kernel launch"], samples)[1] == "**it is intercepted**"


@pytest.mark.parametrize(
    ("row", "said"),
    [("^plain 2 MiB$", "the limit was not in force"), ("starting", "not every member started")],
)
def test_a_library_that_caps_nothing_is_not_measured(row, said):
    inert = compile_library("libinert.so", ROOT / "tests/bench/idle.c")
    done = run_bench("--library", inert, "--only", row)
    assert done.returncode == 1 and said in done.stderr and not done.stdout


@pytest.mark.clients
def test_a_training_step_near_the_ceiling_hardly_ever_reads_the_list(tmp_path):
    figures = tmp_path / "figures.json"
    done = run_bench("--pytorch", PYTORCH, "--only", "later PyTorch", "--json", figures)
    assert done.returncode == 0, done.stderr
    start, step = json.loads(figures.read_text()).values()
    assert 0 < start["process lists"] < start["memory queries"]
    assert 0 <= step["process lists"] < 0.2
    assert "| a later PyTorch step |" in done.stdout


def test_a_pattern_that_matches_no_row_is_an_error():
    done = run_bench("--only", "teapot")
    assert done.returncode == 2
    assert "no row matches 'teapot'" in done.stderr
