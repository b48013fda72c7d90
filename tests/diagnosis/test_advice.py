"""Real jobs that fail: each gets the right cause, and each suggestion is tried.

A suggestion must cure the job, unless it states a condition that the row lists as untrue of it.
"""

import json
import re
import shlex
from dataclasses import dataclass, field

import pytest
from support import GIB, MIB, wait_until
from support.clients import ALLOCATORS, FIXTURES, PYTORCH, llama, pytorch, triton
from support.clocks import steadily
from support.groups import only_group
from support.jobs import REPLAY, job, verdict

SIZES_ITSELF, NEEDS_LITTLE = "if it sizes itself", "it will do only if it needs little more"
DESKTOP = {"sim_cards": "12227MiB", "sim_desktop": "1500MiB"}


@dataclass
class Row:
    command: list
    flags: str
    cause: str
    untrue: tuple = ()
    variables: dict = field(default_factory=dict)
    cures: int = 1
    """How many of the suggestions must work, at least."""


def torch_job(name):
    return [PYTORCH, FIXTURES / "jobs.py", name]


def allocator(name):
    return {"PYTORCH_ALLOC_CONF": ALLOCATORS[name]}


TRAIN = [PYTORCH, FIXTURES / "train.py"]
LLAMA = ["--fit", "off", "--ctx-size", 65536]
CLIENTS = {
    f"training, {name}": Row(TRAIN, "--limit 1GiB", "filled", (NEEDS_LITTLE,), allocator(name))
    for name in ALLOCATORS
} | {
    "one huge tensor": Row(torch_job("huge"), "--limit 4GiB", "too_large", cures=0),
    "the same, expandable": Row(
        torch_job("huge"),
        "--limit 4GiB",
        "unknown_size",
        ("whole need fits", "whole overflow is within"),
        allocator("expandable"),
        0,
    ),
    "catches the error, works on, and has a bug": Row(
        torch_job("works_on_and_then_has_a_bug"), "--limit 4GiB", "routine", cures=0
    ),
    "try and finally": Row(torch_job("cleans_up"), "--limit 4GiB", "near_miss"),
    "a share of what is free": Row(torch_job("fills_what_it_sees"), "--limit 4GiB", "filled"),
    "probes, and then a bug": Row(
        torch_job("probes_and_then_has_a_bug"), "--limit 4GiB", "routine", cures=0
    ),
    "llama.cpp with a fixed context": Row(LLAMA, "--limit 1GiB", "near_miss", ("more later",)),
}
REPLAYS = {
    "a share of the total": Row([REPLAY, "wsl-build", "--share"], "", "others", variables=DESKTOP),
    # No setting is offered on WSL, and test_explain.py tries the one for Linux.
    "wsl-build": Row([REPLAY, "wsl-build"], "", "unknown_size", variables=DESKTOP, cures=0),
    "huge-context": Row(
        [REPLAY, "huge-context"], "--limit 100GiB", "too_large", (), {"sim_cards": "143771MiB"}, 0
    ),
    "pool-growth": Row(
        [REPLAY, "pool-growth"], "--limit 40GiB", "growth", (), {"sim_cards": "48GiB"}
    ),
    "kv-estimate": Row(
        [REPLAY, "kv-estimate"], "--limit 81559MiB", "filled", (), {"sim_cards": "96GiB"}
    ),
    "managed": Row(job("managed=2048"), "--limit 1GiB", "managed", cures=2),
    "a handle": Row(job("handle=2048"), "--limit 1GiB", "near_miss"),
}
ROWS = [
    *(pytest.param(row, 0, id=name, marks=pytest.mark.clients) for name, row in CLIENTS.items()),
    pytest.param(CLIENTS["training, native"], 1, id="training, WSL", marks=pytest.mark.clients),
    *(pytest.param(row, 0, id=name) for name, row in REPLAYS.items()),
    *(pytest.param(row, 1, id=f"{name}, WSL") for name, row in REPLAYS.items()),
]


@pytest.mark.parametrize(("row", "wsl"), ROWS)
def test_the_cause_is_right_and_each_suggestion_cures_or_says_when_it_would(bench, row, wsl):
    bench.configure(sim_cards="12GiB", sim_wsl=wsl).configure(**row.variables)
    command = steadily(row.command) if row.cause == "growth" else row.command

    def run(*more):
        flags = "--simulate", bench.base["VRAMCAP_SIM_CARDS"], *row.flags.split(), *more
        if row.command is LLAMA:
            return llama(bench, *flags, arguments=LLAMA)
        return bench.vramcap("run", *flags, "--", *command)

    failed = run("--report", "report.json")
    found = verdict(bench)
    assert (failed.returncode != 0, found["cause"]) == (True, row.cause), failed.stderr[-1500:]
    if row.command is TRAIN:
        assert "smaller batch" in failed.stderr
        assert not any(it in failed.stderr for it in ("--advertise", "TensorRT", "a leak"))
    steps = [step for step in found["steps"] if step["flags"]]
    untrue = [*row.untrue, *["that the driver offers that much"] * wsl]
    promised = [step for step in steps if not any(it in step["text"] for it in untrue)]
    assert len(promised) >= row.cures, found
    for step in promised:
        again = run(*step["flags"].split())
        assert again.returncode == 0, (step, again.stderr[-1500:])


def test_spill_is_not_suggested_for_a_handle_where_there_is_no_host_vmm(bench):
    bench.configure(sim_host_vmm="off")
    failed = bench.vramcap("run", "--", *job("handle=13000"))
    assert "Out of memory" in failed.stderr and "--spill" not in failed.stderr


@pytest.mark.clients
def test_expandable_segments_that_keep_failing_are_unhealthy(bench):
    flags = "--simulate", "12GiB", "--limit", "4GiB", "--group", "g"
    torch = pytorch(bench, *flags, allocator="expandable")
    wait_until(lambda: not torch.hold("x", 40 * GIB) and bench.vramcap("health", "g").returncode)
    explained = bench.vramcap("explain", "--group", "g").stdout
    assert "asked for at least 4" in explained and "asked for 20 MiB" not in explained


@pytest.mark.clients
@pytest.mark.parametrize("wsl", [0, 1], ids=["plain", "WSL"])
def test_a_leaking_triton_is_explained_and_helped_while_it_runs(bench, wsl):
    bench.configure(sim_wsl=wsl)
    flags = "--simulate", "12GiB", "--limit", "2GiB", "--group", "triton"
    with triton(bench, *flags, *["--trace"] * (not wsl), pool=64 * MIB) as server:
        if not wsl:
            assert all(server.leak(16 * MIB)[0] == 200 for _ in range(20))
            # Before anything is refused. The tracer writes what it has several times a second.
            named = re.compile(
                r"model\.py:24 holds grew steadily.*:24 \(called from \S*model\.py:19\) held 320 MiB",
                re.DOTALL,
            )
            wait_until(lambda: named.search(bench.vramcap("explain", "--group", "triton").stdout))
        wait_until(lambda: server.leak(16 * MIB)[0] != 200, 120)
        wait_until(lambda: server.leak(16 * MIB) and bench.vramcap("health", "triton").returncode)
        assert "leak" in only_group(bench)["members"][0]["label"]
        explained = bench.vramcap("explain", "--group", "triton", "--json")
        found = json.loads(explained.stdout)
        assert found["cause"] == "growth" and "leak" in " ".join(found["facts"]), found
        (command,) = [step["command"] for step in found["steps"] if step["command"]]
        bench.vramcap(*shlex.split(command)[1:], check=True)
        assert server.leak(16 * MIB)[0] == 200
