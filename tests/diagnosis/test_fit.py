"""`vramcap fit`."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from support import MIB, VRAMCAP, wait_until
from support.clients import PYTORCH
from support.compile import compile_library
from support.jobs import REPLAY, job


def fit(bench, command, *flags):
    """The finished process, and its answer in MiB."""
    ran = bench.vramcap("fit", *flags, "--", *command)
    assert ran.returncode == 0, ran.stderr
    number, unit = ran.stdout[:-4], ran.stdout[-4:]
    return ran, int(number) * {"MiB\n": 1, "GiB\n": 1024}[unit]


def succeeds(bench, command, mib):
    return bench.vramcap("run", "--limit", f"{mib}MiB", "--", *command).returncode == 0


def hung(bench):
    path = bench.folder / "hung"
    return path.read_text().split() if path.exists() else []


def test_a_fixed_need_is_found_in_three_tries(bench):
    bench.configure(sim_context="300MiB")
    ran, mib = fit(bench, job("hold=700", "hold=50"), "--report", "best.json")
    assert mib == 1050 and ran.stderr.count("vramcap: try ") == 3
    assert "sizes itself" not in ran.stderr
    assert json.loads((bench.folder / "best.json").read_text())["devices"][0]["limit"] == mib * MIB


@pytest.mark.parametrize("precision", [2, 512])
def test_a_program_that_sizes_itself_is_noticed_and_fitted(bench, precision):
    command = job("hold=500", "share=50", "hold=400")
    ran, mib = fit(bench, command, "--precision", f"{precision}MiB")
    assert "sizes itself from what it is shown" in ran.stderr
    assert succeeds(bench, command, mib) and not succeeds(bench, command, mib - precision)


def test_the_search_goes_upward_where_the_peak_is_too_little(bench):
    bench.configure(sim_cards="100GiB")
    command = [REPLAY, "kv-estimate"]
    _, mib = fit(bench, command, "--limit", "89GiB")
    assert succeeds(bench, command, mib) and not succeeds(bench, command, mib - 64)


def test_a_program_that_makes_do_is_not_said_to_size_itself(bench):
    ran, mib = fit(bench, job("hold=200", "probe=3000"))
    assert 200 <= mib <= 264 and "makes do when it is refused" in ran.stderr


def test_a_try_that_hangs_is_killed_with_all_that_it_started(bench):
    ran, mib = fit(bench, job("hang_unless=500"), "--timeout", "5s")
    assert mib == 500 and "timed out" in ran.stderr
    assert len(hung(bench)) == 2
    assert not any(Path("/proc", pid).exists() for pid in hung(bench))


def test_a_signal_ends_the_search_and_the_try(bench):
    command = [VRAMCAP, "fit", "--", *job("hang_unless=500")]
    pipe = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=bench.environment(), cwd=bench.folder, **pipe) as fitting:
        wait_until(lambda: len(hung(bench)) == 2)
        fitting.terminate()
        assert fitting.wait() == -signal.SIGTERM
        assert "cut short; it has succeeded with a peak of 500 MiB" in fitting.stderr.read()
    assert not any(Path("/proc", pid).exists() for pid in hung(bench))


@pytest.mark.parametrize("moment", ["between", "reaping"])
def test_a_signal_while_no_command_runs_gives_the_bounds_too(bench, moment):
    preload = compile_library("libsignal_at.so", Path(__file__).with_name("signal_at.c"))
    variables = {"LD_PRELOAD": str(preload), "SIGNAL_AT": moment, "TMPDIR": str(bench.folder)}
    ran = bench.vramcap("fit", "--", *job("hold=500"), env=bench.environment() | variables)
    assert (ran.returncode, ran.stdout) == (-signal.SIGTERM, ""), ran.stderr
    assert "cut short; it has succeeded with a peak of 500 MiB" in ran.stderr


def test_a_try_does_not_inherit_the_signals_that_the_search_holds(bench):
    ran = bench.vramcap("fit", "--show-output", "--", "grep", "SigBlk", "/proc/self/status")
    assert bench.execute("grep", "SigBlk", "/proc/self/status").stdout in ran.stderr


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (job("hold=99999"), 1, ["| job: step 1 gave error 2", "more than the whole card"]),
        (["true"], 1, ["nothing to fit"]),
        (["sh", "-c", 'mkdir once && exec "$@"', "sh", *job("hold=2")], 1, ["only the first time"]),
        (["no-such-program"], 127, ["cannot run"]),
    ],
)
def test_no_answer_comes_with_its_reason(bench, command, status, said):
    ran = bench.vramcap("fit", "--", *command)
    assert (ran.returncode, ran.stdout) == (status, "")
    assert all(words in ran.stderr for words in said), ran.stderr


def test_the_commands_output_never_mixes_with_the_answer(bench):
    command = ["sh", "-c", 'echo chatter; exec "$@"', "sh", *job("hold=100")]
    assert "chatter" not in fit(bench, command)[0].stderr
    assert "chatter" in fit(bench, command, "--show-output")[0].stderr


@pytest.mark.parametrize(
    "flags", [["--precision", "0"], ["--timeout", "soon"], ["--timeout", "0"], ["--group", "g"]]
)
def test_bad_flags_are_refused_before_any_try(bench, flags):
    ran = bench.vramcap("fit", *flags, "--", "touch", "started")
    assert ran.returncode == 125 and flags[0].strip("-") in ran.stderr
    assert not (bench.folder / "started").exists()


def vary(bench, command, *flags, card="rtx3060"):
    flags = "--json", "--simulate", card, *flags
    ran = bench.vramcap("fit", *flags, "--", *command)
    return ran, json.loads(ran.stdout)


def test_the_largest_value_is_found_from_the_peaks(bench):
    command = job("hold=1000", *["hold={n}0"] * 4)
    ran, found = vary(bench, command, "--limit", "8GiB", "--vary", "n=1..256", "--report", "r.json")
    # The card's context takes 200 MiB.
    assert (found["largest"], found["fails_with"]) == ((8192 - 1200) // 40, 175)
    assert len(found["tries"]) <= 4 and "try 1, n=1 ..." in ran.stderr
    assert ran.stderr.count("with a peak of") == len(found["tries"])
    report = json.loads((bench.folder / "r.json").read_text())
    assert report["command"][-1] == "hold=1740"
    assert report["devices"][0]["peak"] == (1200 + 174 * 40) * MIB


def test_a_range_that_all_fits_says_so(bench):
    ran = bench.vramcap("fit", "--vary", "größe=2..9", "--", *job("hold={größe}"))
    assert ran.stdout == "9\n" and "the end of the range" in ran.stderr


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (["hold={n}0000"], ["nothing in 2..99 fits", "even with n=2", "| job: step 1"]),
        (["hold={n}0", "bug_above=100"], ["not fail for lack of", "| a bug", "with n=2"]),
        (["hold={n}0", "exit=1"], ["not fail for lack of"]),
        (["hold={n}", "look", "exit=1"], ["asks what is free and then fails, unrefused, with n=2"]),
        (["probe=99999", "hold=2", "hold={n}", "bug_above=2"], ["not fail for lack of"]),
    ],
)
def test_no_value_comes_with_its_reason(bench, steps, said):
    ran, found = vary(bench, job(*steps), "--vary", "n=2..99")
    assert (ran.returncode, found["largest"]) == (1, None) and len(found["tries"]) <= 2
    assert all(words in ran.stderr for words in said), ran.stderr


@pytest.mark.parametrize("launcher", ['"$@"; exit 0', '"$@" &'], ids=["waits", "leaves"])
def test_a_worker_that_dies_fails_the_try_whatever_its_launcher_says(bench, launcher):
    launch = "sh", "-c", launcher, "sh"
    assert fit(bench, [*launch, *job("hold=10", "hold=1000")])[1] == 1010
    flags = "--limit", "1010MiB", "--vary", "n=1..256"
    assert vary(bench, [*launch, *job("hold={n}0")], *flags)[1]["largest"] == 81


HIDES_ITS_WORKER = "sh", "-c", '"$@"; exit 0', "sh"


def test_a_worker_that_cleans_up_as_it_dies_fails_the_try(bench):
    assert fit(bench, [*HIDES_ITS_WORKER, *job("hold_or_clean_up=500")])[1] == 500
    command = [*HIDES_ITS_WORKER, *job("hold_or_clean_up={n}00")]
    ran, found = vary(bench, command, "--limit", "1GiB", "--vary", "n=1..99")
    assert found["largest"] == 8 and "has a worker that is refused memory with n=9" in ran.stderr
    assert vary(bench, command, "--limit", "1GiB", "--vary", "n=9..99")[1]["largest"] is None


def test_a_workers_last_probe_is_routine_once_the_user_vouches_for_it(bench):
    command = [*HIDES_ITS_WORKER, *job("hold=500", "probe=99999")]
    ran = bench.vramcap("fit", "--", *command)
    assert (ran.returncode, ran.stdout) == (1, "") and "add --trust-first-try" in ran.stderr
    assert fit(bench, command, "--trust-first-try")[1] == 500


def test_a_worker_that_tunes_itself_needs_nobody_to_vouch_for_it(bench):
    tunes = ["probe=99999", "hold=100"] * 5 + ["free", "probe=99999"]
    assert fit(bench, [*HIDES_ITS_WORKER, *job(*tunes)], "--precision", "2MiB")[1] == 500


def test_what_overflows_on_wsl_does_not_fit(bench):
    ran, found = vary(bench, job("hold={n}000"), "--vary", "n=1..100", card="rtx5070-wsl")
    assert (found["largest"], found["fails_with"]) == (10, 11)
    assert "more than the card had room for" in ran.stderr


def test_a_context_alone_is_a_need(bench):
    assert fit(bench.configure(sim_context="500MiB"), job())[1] == 500


def test_spill_cannot_take_the_context_and_is_part_of_the_forecast(bench):
    _, found = vary(bench, job("hold=300"), "--spill", "1GiB", "--precision", "128MiB")
    # The card's context takes 200 MiB.
    assert 200 * MIB <= found["limit"] <= 328 * MIB
    assert found["forecast"]["need"] >= 500 * MIB and found["forecast"]["spilled"] > 0


def test_a_job_that_cleans_up_after_a_refusal_has_failed_for_memory(bench):
    assert fit(bench, job("hold_or_clean_up=500"))[1] == 500
    ran, found = vary(bench, job("hold_or_clean_up={n}00"), "--limit", "1GiB", "--vary", "n=1..99")
    assert found["largest"] == 8 and "is refused memory and later fails with n=9" in ran.stderr


def test_a_program_that_looks_and_gives_up_has_failed_for_memory(bench):
    _, found = vary(bench, job("hold_if_free={n}00"), "--limit", "2GiB", "--vary", "n=1..99")
    assert found["largest"] == (2048 - 200) // 100
    assert 500 <= fit(bench, job("hold_if_free=500"))[1] <= 564


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("m=1..4", "write {m} in the command"),
        ("n=5..4", "the range is empty"),
        ("n=1-4", "expected NAME=LOW..HIGH"),
        ("n=-1..4", "not a whole number"),
        ("n=1..2.5", "not a whole number"),
        ("{n}=1..4", "a name is made of"),
    ],
)
def test_a_bad_range_is_refused_before_any_try(bench, value, said):
    ran = bench.vramcap("fit", "--vary", value, "--", "touch", "started{n}")
    assert ran.returncode == 125 and said in ran.stderr
    assert not list(bench.folder.glob("started*"))


FIT_IS_IDLE = "while grep -q '^State:.[RDT]' /proc/$PPID/status; do :; done"


def test_time_spent_stopped_does_not_count_against_the_timeout(bench):
    # The try stops `fit` for longer than the timeout, as Ctrl-Z does.
    script = "kill -STOP $PPID; sleep 3; kill -CONT $PPID; " + FIT_IS_IDLE
    ran = bench.vramcap("fit", "--timeout", "2s", "--", "sh", "-c", script)
    assert "succeeded after" in ran.stderr, ran.stderr


@pytest.mark.clients
def test_pytorchs_cache_does_not_mislead_the_search(bench):
    # The first tensor stays in the cache, and is given back only under pressure.
    (bench.folder / "app.py").write_text("""\
import sys, torch
tensor = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
tensor(int(sys.argv[1]) * 50)
kept = tensor(int(sys.argv[1]) * 100)
""")
    command = [PYTORCH, "app.py", "{n}"]
    ran, found = vary(bench, command, "--trace", "--limit", "4GiB", "--vary", "n=1..256")
    assert found["largest"] == (4096 - 200) // 100 and len(found["tries"]) <= 5, ran.stderr
    assert "at the peak, app.py:2 (called from app.py:4) held 3.71 GiB" in ran.stderr


@pytest.mark.parametrize("shown", [[], ["--show-output"]])
def test_a_frameworks_own_limit_counts_as_memory(bench, shown):
    script = '[ {n} -le 5 ] && exec "$@"; echo "OutOfMemoryError: CUDA out of memory."; exit 1'
    _, found = vary(bench, ["sh", "-c", script, "sh", *job("hold=10")], "--vary", "n=1..8", *shown)
    assert found["largest"] == 5
