"""The report, judged by the simulated card's own count, and the gates of `run`."""

import json
import os
import shutil
import signal

import pytest
from support import GIB, MIB, VRAMCAP
from support.compile import compile_library, compile_program, link_driver
from support.jobs import FIXTURES, REPLAY, job, run_reported

NAMES_CALLERS = tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split("."))) >= (2, 35)


def caller(name):
    return name if NAMES_CALLERS else "unknown"


def library(bench, name):
    return compile_library(name, FIXTURES / "taker.c", *link_driver(bench))


def held(holders):
    return {holder["name"]: holder["bytes"] for holder in holders}


@pytest.mark.parametrize(
    "command",
    [
        job("hold=101", "hold=33", "free", "pool=70", "hold=5"),
        [REPLAY, "wsl-build", "--share", "--handles", "many"],
        [REPLAY, "tactics"],
        [REPLAY, "pool-growth"],
        [REPLAY, "kv-estimate"],
    ],
    ids=["mixed", "wsl-build", "tactics", "pool-growth", "kv-estimate"],
)
@pytest.mark.parametrize("flags", [[], ["--limit", "10GiB"]], ids=["watching", "capped"])
def test_the_peak_is_the_cards_own(bench, command, flags):
    bench.configure(sim_context="300MiB")
    assert bench.judge.figure("peak") == 0
    (device,) = run_reported(bench, command, *flags)[1]["devices"]
    assert device["peak"] == bench.judge.figure("peak") > 300 * MIB
    makeup = device["peak_makeup"]
    assert sum(makeup["by_kind"].values()) == device["peak"]
    assert sum(holder["bytes"] for holder in makeup["by_process"]) == device["peak"]
    assert sum(holder["bytes"] for holder in makeup["by_library"]) == device["peak"]
    assert max(sample["used"] for sample in device["timeline"]) == device["peak"]


def test_one_report_covers_every_process(bench):
    assert bench.judge.figure("peak") == 0
    first = bench.under_run("--group", "both", "--report", bench.folder / "report.json")
    first.alloc(300 * MIB)
    second = bench.under_run("--group", "both")
    second.alloc(200 * MIB)
    expected = {first.pid(): 300 * MIB, second.pid(): 200 * MIB}
    assert (second.finish(), first.finish()) == (0, 0)
    (device,) = json.loads((bench.folder / "report.json").read_text())["devices"]
    assert {row["pid"]: row["bytes"] for row in device["peak_makeup"]["by_process"]} == expected
    assert device["peak"] == bench.judge.figure("peak")


def test_a_descendant_that_outlives_the_command_is_reported(bench):
    script = '(while kill -0 $$ 2>/dev/null; do sleep 0.02; done; exec "$@") &'
    _, report = run_reported(bench, ["sh", "-c", script, "sh", *job("hold=64")])
    assert report["devices"][0]["peak"] == 64 * MIB


def test_memory_is_put_down_to_the_library_behind_the_runtime(bench):
    source = FIXTURES / "taker.c"
    runtime = compile_library("libcudart.so.12", source, "-DNAME=relay", *link_driver(bench))
    found_by = f"-Wl,-rpath,{runtime.parent}"
    engine = compile_library("libnvinfer.so.10", source, "-DNEXT=relay", runtime, found_by)
    direct = library(bench, "libdirect.so")
    steps = [f"through={engine}:200", f"through={direct}:50", f"through={engine}:9000"]
    (device,) = run_reported(bench, job(*steps), "--limit", "1GiB")[1]["devices"]
    named = {"libnvinfer.so.10": 200 * MIB, "libdirect.so": 50 * MIB}
    expected = named if NAMES_CALLERS else {"unknown": 250 * MIB}
    assert held(device["peak_makeup"]["by_library"]) == expected
    assert device["refusal_groups"][0]["caller"] == caller("libnvinfer.so.10")


def test_the_library_that_was_refused_is_named_with_no_report_too(bench):
    command = job(f"through={library(bench, 'libdirect.so')}:99999")
    unasked = bench.vramcap("run", "--", *command).stderr
    assert "asked for 97.66 GiB" in unasked and ("libdirect.so in " in unasked) == NAMES_CALLERS
    assert ("libdirect.so in " in run_reported(bench, command)[0].stderr) == NAMES_CALLERS


def test_the_timeline_merges_changes_and_keeps_a_brief_peak(bench):
    churn = ["hold=2", "free"] * 5000
    (device,) = run_reported(bench, job(*churn, "hold=500", "free", *churn))[1]["devices"]
    assert len(device["timeline"]) < 1000 and device["timeline"][-1]["after"] == 0
    assert [sample["used"] for sample in device["timeline"]].count(500 * MIB) == 1


def test_refusals_are_grouped_with_who_refused_and_the_state_then(bench):
    bench.configure(sim_pinned="100MiB")
    steps = ["hold=100", *["probe=2000"] * 3, "fail_next=600", "probe=10", "pin=200"]
    (device,) = run_reported(bench, job(*steps), "--limit", "1GiB")[1]["devices"]
    fields = ("size", "count", "by", "code", "used")
    assert [tuple(map(group.get, fields)) for group in device["refusal_groups"]] == [
        (2000 * MIB, 3, "vramcap", 2, 100 * MIB),
        (10 * MIB, 1, "driver", 600, 100 * MIB),
        (200 * MIB, 1, "pinned_host", 2, 100 * MIB),
    ]
    assert (device["limit"], device["refusals"], device["largest_refused"]) == (GIB, 5, 2000 * MIB)


def test_spill_is_reported_with_its_warning(bench):
    assert bench.judge.figure("host_peak") == 0
    _, report = run_reported(bench, job("hold=1124"), "--limit", "1GiB", "--spill", "1GiB")
    assert report["devices"][0]["spilled_peak"] == bench.judge.figure("host_peak") >= 100 * MIB
    assert any("slower tactics" in note for note in report["notes"])


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGKILL])
def test_the_report_and_the_verdict_outlive_a_crash(bench, number):
    command = job("hold=64", "probe=2000", f"kill={number.value}")
    ran, report = run_reported(bench, command, "--limit", "1GiB")
    headline = "cannot tell whether" if number == signal.SIGKILL else "Out of memory on GPU 0"
    assert ran.returncode == -number and headline in ran.stderr
    assert report["exit"] == {"signal": number} and report["devices"][0]["peak"] == 64 * MIB


def test_a_bare_preload_writes_a_report_that_explain_reads(bench):
    environment = bench.environment(preload=True, limit="1GiB", report="bare.json")
    assert bench.execute(*job("hold=64", "hold=2000"), env=environment).returncode == 1
    printed = bench.vramcap("explain", "bare.json").stdout
    assert "the limit is 1 GiB" in printed and "the report does not say how" in printed


def test_the_report_replaces_the_old_one_in_one_step(bench):
    path = bench.folder / "report.json"
    path.write_text("old")
    with path.open() as reader:
        _, report = run_reported(bench, job("hold=2"))
        assert reader.read() == "old" and report["format_version"] == 1
    assert not list(bench.folder.glob(".vramcap-*"))


@pytest.mark.parametrize("path", ["missing/report.json", ".", "/proc/report.json"])
def test_a_report_that_cannot_be_written_is_refused_before_the_job_starts(bench, path):
    ran = bench.vramcap("run", "--report", path, "--", "touch", "started")
    assert ran.returncode == 125 and "cannot write the report" in ran.stderr
    assert not (bench.folder / "started").exists()


def test_names_of_libraries_and_phases_stay_text(bench):
    phase, name = "</script><b>\x1b[2J", "<b>\x1b[31m.so"
    hostile = shutil.copy(library(bench, "libtaker.so"), bench.folder / name)
    command = job(f"phase={phase}", f"through={hostile}:64", f"through={hostile}:2000")
    ran, report = run_reported(bench, command, "--limit", "1GiB")
    assert [mark["name"] for mark in report["phases"]] == [phase]
    assert report["devices"][0]["refusal_groups"][0]["caller"] == caller(name)
    explained = bench.vramcap("explain", "report.json", "--html", "page.html")
    page = (bench.folder / "page.html").read_text()
    for printed in (ran.stderr, explained.stdout):
        assert "</script><b>\\u{1b}[2J" in printed and "\x1b" not in printed
    assert not any(text in page for text in ("</script>", "<b>", "\x1b"))


@pytest.mark.parametrize(
    ("most", "last_step", "status"),
    [
        ("100MiB", "exit=0", 0),
        ("99MiB", "exit=0", 3),
        ("0.5%", "exit=0", 3),
        ("0=99MiB", "exit=0", 3),
        ("99MiB", "exit=7", 7),
    ],
)
def test_fail_if_peak(bench, most, last_step, status):
    ran = bench.vramcap("run", "--fail-if-peak", most, "--", *job("hold=100", "free", last_step))
    assert ran.returncode == status
    assert ("peaked at 100 MiB" in ran.stderr) == (status == 3)


def test_fail_if_peak_says_when_it_checked_nothing(bench):
    ran = bench.vramcap("run", "--fail-if-peak", "1=1MiB", "--", *job("hold=100"))
    assert ran.returncode == 0 and "checked nothing" in ran.stderr


def test_strict_fails_unless_a_hook_fired(bench):
    assert bench.vramcap("run", "--strict", "--", *job("hold=2")).returncode == 0
    dropped = ["env", "-u", "LD_PRELOAD", *job("hold=2")]
    ran = bench.vramcap("run", "--strict", "--", *dropped)
    assert ran.returncode == 125 and "no hook fired" in ran.stderr


def test_a_groups_past_counts_neither_for_strict_nor_for_the_verdict(bench):
    assert bench.under_run("--group", "old", "--limit", "1GiB").try_alloc(2 * GIB) == 2
    assert bench.vramcap("run", "--group", "old", "--strict", "--", "true").returncode == 125
    assert bench.vramcap("run", "--group", "old", "--", "false").stderr == ""


@pytest.mark.parametrize("linking", ["-static", "-static-pie"])
def test_a_static_program_gets_a_warning_even_behind_a_script(bench, linking):
    program = compile_program(FIXTURES / "idle.c", linking)
    script = bench.folder / "script"
    script.write_text(f"#!{program}\n")
    script.chmod(0o755)
    by_path = bench.environment(PATH=program.parent)
    for command in (program, script, program.name):
        ran = bench.execute(VRAMCAP, "run", "--", command, env=by_path)
        assert ran.returncode == 0 and "statically linked" in ran.stderr


def test_a_setuid_program_gets_a_warning(bench):
    if os.geteuid() == 0:
        program = shutil.copy(compile_program(FIXTURES / "idle.c"), bench.folder / "setuid")
        os.chown(program, 65534, -1)
        program.chmod(0o4755)
    else:
        program = "passwd"
    assert "is setuid" in bench.vramcap("run", "--", program, "--help").stderr


@pytest.mark.parametrize("command", [["true"], ["/lib64/ld-linux-x86-64.so.2", "/bin/true"]])
def test_an_ordinary_program_gets_no_warning(bench, command):
    assert bench.vramcap("run", "--", *command).stderr == ""
