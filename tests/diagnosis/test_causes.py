"""Failures that are easily put down to the wrong cause."""

import json
import subprocess

import pytest
from support import GIB, MIB, VRAMCAP, wait_until
from support.clocks import steadily
from support.jobs import job, run_reported, suggestions, verdict


@pytest.fixture(autouse=True)
def named_card(bench):
    bench.configure(sim_cards="rtx3060")


def explained(bench, *arguments):
    return json.loads(bench.vramcap("explain", "--json", *arguments, check=True).stdout)


@pytest.mark.parametrize("is_orphan", [True, False])
def test_a_process_of_another_run_is_named(bench, is_orphan):
    launcher = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh"] if is_orphan else []
    other = bench.start(VRAMCAP, "run", "--label", "trainer", "--", *launcher).use()
    other.alloc(9000 * MIB)
    if is_orphan:
        other.process.wait()
    printed, pid = bench.vramcap("run", "--", *job("hold=5000")).stderr, other.pid()
    other.process.stdin.close()
    assert f"Out of memory on GPU 0: trainer (pid {pid})" in printed
    assert ("an earlier run" in printed) == (f"Try `kill {pid}`" in printed) == is_orphan


def test_its_own_reserve_is_not_taken_for_another_groups(bench):
    ran, _ = run_reported(bench, job("hold=8000", "hold=5000"), "--reserve", "2GiB")
    assert verdict(bench)["cause"] == "near_miss" and "reserves" not in ran.stderr


def test_the_group_whose_reserve_was_in_the_way_is_named(bench):
    bench.under_run("--group", "server", "--reserve", "6GiB")
    ran, _ = run_reported(bench, job("hold=7000"))
    assert verdict(bench)["cause"] == "reserved"
    assert "Group server had a reserve of 6 GiB" in ran.stderr


def test_a_job_in_the_queue_says_whom_it_waits_for(bench):
    holder = bench.under_run("--group", "server", "--reserve", "9GiB")
    for name in ("first", "second"):
        flags = "--group", name, "--label", f"{name} job", "--reserve", "5GiB", "--queue"
        waiter = bench.start(VRAMCAP, "run", *flags, "--")
        wait_until(lambda it=waiter: "waiting for" in it.stderr())
    found = explained(bench, "--group", "second")
    assert found["cause"] == "waiting" and "behind 1 job" in found["headline"]
    awaited, ahead, holding = found["facts"]
    assert awaited.startswith("It waits for a reserve of 5 GiB")
    assert ahead.startswith("first job (pid") and "Group server had a reserve of 9 GiB" in holding
    assert f"(pid {holder.pid()})" in holding


def test_a_job_that_has_only_just_started_is_not_said_to_use_no_gpu(bench):
    script = f"{VRAMCAP} explain --json report.json"
    ran, _ = run_reported(bench, ["sh", "-c", script])
    assert json.loads(ran.stdout)["cause"] == "not_yet"
    assert verdict(bench)["cause"] == "no_cuda"


@pytest.mark.parametrize("kind", ["hold", "pool", "managed"])
def test_a_negative_size_is_a_fault_in_the_program(bench, kind):
    ran, _ = run_reported(bench, job(f"{kind}={2**44 - 4}"), "--limit", "4GiB")
    assert verdict(bench)["cause"] == "bad_size" and f"it is {-4 * MIB}" in ran.stderr
    assert "quantise" not in ran.stderr and suggestions(ran.stderr) == []


@pytest.mark.parametrize("reported", [[], ["--report", "report.json"]])
def test_ranks_that_all_load_on_one_card_are_told_so(bench, reported):
    bench.configure(sim_cards=",".join(["rtx3060"] * 4))
    # Each rank starts the next, and so is still there when the last is refused.
    ranks = []
    for rank in range(4):
        steps = f"device={rank}", "hold=1000", "device=0", "hold=3072"
        ranks = job(*steps, *(["then", *ranks] if ranks else []))
    printed = bench.vramcap("run", *reported, "--", *ranks).stderr
    assert "the job's other processes held 9.59 GiB on this card" in printed
    assert "GPUs 1, 2, 3 had room" in printed and suggestions(printed) == []


@pytest.mark.parametrize("reported", [[], ["--report", "report.json"]])
def test_a_refusal_that_it_worked_on_after_is_not_why_it_failed(bench, reported):
    # The work stays far below the peak, which is all that a run with no report records.
    work = ["hold=3000", "probe=2000", "free", *["hold=100", "free", "sleep=550"] * 3]
    printed = bench.vramcap("run", "--limit", "4GiB", *reported, "--", *job(*work, "exit=1")).stderr
    assert "survived 1 refusal" in printed and "Out of memory" not in printed


def test_a_job_that_cleans_up_and_fails_is_not_said_to_have_survived(bench):
    ran, _ = run_reported(bench, steadily(job("hold_or_clean_up=2000")), "--limit", "1GiB")
    assert verdict(bench)["cause"] == "unclear" and suggestions(ran.stderr)[0][0] == "--limit"


def test_a_process_that_died_is_not_hidden_by_one_that_survived_later(bench):
    dies, survives = job("hold=5000"), job("probe=9000", "hold=10", "hold=10")
    script = f"{subprocess.list2cmdline(dies)}; {subprocess.list2cmdline(survives)}; exit 1"
    printed = bench.vramcap("run", "--limit", "4GiB", "--", "sh", "-c", script).stderr
    assert "Out of memory" in printed and "asked for 4.88 GiB" in printed


@pytest.mark.parametrize("is_refused_too", [False, True])
def test_a_run_in_a_shared_group_gets_no_verdict_of_another_runs(bench, is_refused_too):
    run = VRAMCAP, "run", "--group", "team", "--limit", "4GiB", "--strict", "--"
    first = subprocess.list2cmdline(job("hold=5000")) if is_refused_too else "true"
    command = [*run, "sh", "-c", f"{first}; echo; read line; exit 1"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=bench.environment(), text=True, **pipes) as waiter:
        waiter.stdout.readline()
        assert "asked for 5.86 GiB" in bench.execute(*run, *job("hold=6000")).stderr
        printed = waiter.communicate("\n")[1]
    assert "5.86 GiB" not in printed and ("asked for 4.88 GiB" in printed) == is_refused_too
    assert ("no hook fired" in printed) != is_refused_too


def test_a_steady_load_is_no_leak_but_growth_beside_a_model_is(bench):
    layers = ["hold=64", "sleep=50"] * 70
    ran, _ = run_reported(bench, steadily(job(*layers)), "--limit", "3GiB")
    assert verdict(bench)["cause"] == "filled" and "a leak" not in ran.stderr
    run_reported(bench, steadily(job("hold=4096", *layers)), "--limit", "7GiB")
    assert verdict(bench)["cause"] == "growth"


def test_a_higher_limit_follows_the_need_and_not_the_card(bench):
    bench.configure(sim_cards="rtx4090")
    _, report = run_reported(bench, job("hold=6000", "hold=3016"), "--limit", "8GiB")
    refusal = report["devices"][0]["refusal_groups"][0]
    flag, size = verdict(bench)["steps"][0]["flags"].split()
    mib = int(size[:-3]) * {"MiB": 1, "GiB": 1024}[size[-3:]]
    assert flag == "--limit" and 0 < mib * MIB - refusal["used"] - refusal["size"] < GIB


def test_a_request_that_spill_can_take_is_not_said_to_fit_no_setting(bench):
    ran, _ = run_reported(bench, job("hold=12500"))
    assert verdict(bench)["cause"] == "too_large" and "no setting" not in ran.stderr.lower()
    again = bench.vramcap("run", *suggestions(ran.stderr)[0], "--", *job("hold=12500"))
    assert again.returncode == 0, again.stderr


@pytest.mark.parametrize(
    ("gate", "command"), [(["--fail-if-peak", "1GiB"], job("hold=2000")), (["--strict"], ["true"])]
)
def test_a_failed_gate_is_the_headline(bench, gate, command):
    run_reported(bench, command, *gate)
    printed = bench.vramcap("explain", "report.json", "--html", "page.html").stdout
    assert printed.startswith(f"The gate {gate[0]} failed: ")
    assert f'"alarm"><h1>The gate {gate[0]} failed' in (bench.folder / "page.html").read_text()
