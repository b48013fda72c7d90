"""Verdicts, and `explain`. A suggestion is judged by running the job again with it."""

import copy
import json
import random
import re
from html.parser import HTMLParser

import pytest
from support import GIB, MIB
from support.clocks import steadily
from support.jobs import FIXTURES, REPLAY, job, run_reported, suggestions, verdict

FORMAT_1 = FIXTURES / "format-1.json"
WSL_CARD = {"sim_cards": "12227MiB", "sim_desktop": "1500MiB"}


def fails(bench, command, cause, *flags):
    """The verdict that `run` prints, which is the same with and without a report."""
    plain = bench.vramcap("run", *flags, "--", *command)
    reported, _ = run_reported(bench, command, *flags)
    assert (plain.returncode, reported.returncode) == (1, 1), plain.stderr
    assert verdict(bench)["cause"] == cause, reported.stderr
    assert len(suggestions(plain.stderr)) == len(suggestions(reported.stderr))
    assert suggestions(bench.vramcap("explain", "report.json").stdout) == suggestions(
        reported.stderr
    )
    return plain.stderr


def each_suggestion_works(bench, command, printed, *flags):
    assert suggestions(printed), printed
    for suggested in suggestions(printed):
        again = bench.vramcap("run", *flags, *suggested, "--", *command)
        assert again.returncode == 0, f"{suggested}: {again.stderr}"
    return [suggested[0] for suggested in suggestions(printed)]


@pytest.mark.parametrize("size", ["--share", "--fixed"])
def test_one_buffer_that_fits_the_card_blames_the_desktop_and_finishes_as_suggested(bench, size):
    bench.configure(**WSL_CARD)
    command = [REPLAY, "wsl-build", size]
    printed = fails(bench, command, "others")
    assert "other programs held 1.46 GiB" in printed
    assert each_suggestion_works(bench, command, printed) == ["--headroom"]


@pytest.mark.parametrize("flags", [[], ["--headroom", "256MiB"], ["--spill", "128MiB"]])
@pytest.mark.parametrize("options", ["", "--handles many", "--fixed --handles many"])
def test_a_buffer_in_pieces_has_an_unknown_size_and_finishes_as_suggested(bench, options, flags):
    bench.configure(**WSL_CARD)
    command = [REPLAY, "wsl-build", *options.split()]
    assert bench.judge.figure("peak") == 0
    printed = fails(bench, command, "unknown_size", *flags)
    reached = re.search(r"not known, as it came in pieces; it got as far as ([\d.]+) GiB", printed)
    held = bench.judge.figure("peak") + bench.judge.figure("host_peak")
    assert float(reached[1]) == pytest.approx(held / GIB, abs=0.01)
    assert "size of the model's weights" in printed and " short" not in printed
    assert each_suggestion_works(bench, command, printed, *flags) == ["--spill"]


def test_a_buffer_in_pieces_on_wsl_is_told_what_can_work(bench):
    printed = fails(bench.configure(sim_cards="rtx5070-wsl"), [REPLAY, "wsl-build"], "unknown_size")
    assert all(it in printed for it in ("native Linux", "quantised checkpoint", "larger card"))
    assert suggestions(printed) == []


def test_an_overflow_on_wsl_is_explained_and_headroom_stops_it(bench):
    bench.configure(sim_cards="rtx5070-wsl")
    command = job("probe=9000", "probe=9000", "probe=9000")
    assert run_reported(bench, command)[0].returncode == 0
    printed = bench.vramcap("explain", "report.json").stdout
    assert "the driver has overflowed to host memory, which is slow" in printed
    (flags,) = suggestions(printed)
    _, report = run_reported(bench, command, *flags)
    assert report["devices"][0]["peak"] < 11 * GIB and verdict(bench)["cause"] == "routine"


def test_wsl_build_that_follows_the_card_finishes_as_suggested_where_nothing_can_spill(bench):
    bench.configure(**WSL_CARD, sim_wsl=1, sim_blind=1)
    command = [REPLAY, "wsl-build", "--share"]
    each_suggestion_works(bench, command, fails(bench, command, "others"))


@pytest.mark.parametrize("spill", ["off", "128MiB"])
def test_a_fixed_wsl_build_under_headroom_is_told_to_spill(bench, spill):
    bench.configure(**WSL_CARD)
    command = [REPLAY, "wsl-build", "--fixed"]
    flags = ["--headroom", "256MiB", "--spill", spill]
    printed = fails(bench, command, "near_miss", *flags)
    assert each_suggestion_works(bench, command, printed, *flags) == ["--spill"]


def test_spill_is_not_suggested_again_where_it_did_not_work(bench):
    bench.configure(**WSL_CARD, sim_wsl=1)
    flags = ["--headroom", "256MiB", "--spill", "4GiB"]
    printed = fails(bench, [REPLAY, "wsl-build", "--fixed"], "near_miss", *flags)
    assert "offers no host memory" in printed and "weight streaming" in printed
    assert suggestions(printed) == []


def test_a_context_that_does_not_fit_blames_the_programs_that_hold_the_card(bench):
    bench.configure(sim_context="400MiB", sim_desktop="12000MiB")
    printed = fails(bench, job(), "others")
    assert "asked for a context or module with 288 MiB free" in printed
    assert "a context or module" in bench.vramcap("explain", "report.json").stdout


def test_a_program_that_leaves_no_room_for_its_own_context_is_given_slack(bench):
    bench.configure(sim_context="400MiB")
    command = job("share=99", "context")
    printed = fails(bench, command, "filled")
    assert each_suggestion_works(bench, command, printed) == ["--advertise"]


def test_tactics_are_routine(bench):
    bench.configure(sim_cards="24564MiB")
    ran, _ = run_reported(bench, [REPLAY, "tactics"], "--limit", "20GiB", "--log", "error")
    assert (ran.returncode, ran.stderr) == (0, "")
    found = verdict(bench)
    assert found["cause"] == "routine" and "survived 40 refusals" in found["headline"]
    assert [step["flags"] for step in found["steps"]] == [None]


def test_huge_context_fits_no_setting(bench):
    bench.configure(sim_cards="143771MiB")
    printed = fails(bench, [REPLAY, "huge-context"], "too_large")
    assert "no setting fits it on this card" in printed
    assert re.search(r"replay \(pid \d+\) asked for 139.4 GiB", printed)
    assert "weight streaming" in printed and suggestions(printed) == []


@pytest.mark.parametrize("pace", [0, 30])
def test_pool_growth_gets_its_rate_and_finishes_as_suggested(bench, pace):
    bench.configure(sim_cards="40GiB")
    command = steadily([REPLAY, "pool-growth", "--pace", pace])
    printed = fails(bench, command, "growth")
    rate = r"pool grew steadily, by [34][.\d]* GiB in .* \([.\d]+ .iB/s\)"
    quick = r"pool grew by [34][.\d]* GiB in many small requests"
    assert re.search(rate if pace else quick, printed)
    assert "vramcap health" in printed
    assert each_suggestion_works(bench, command, printed) == ["--advertise"]


@pytest.mark.parametrize(
    ("card", "flags", "second"),
    [("81559MiB", [], "--spill"), ("143771MiB", ["--limit", "81559MiB"], "--limit")],
)
def test_kv_estimate_filled_what_it_saw_and_finishes_as_suggested(bench, card, flags, second):
    bench.configure(sim_cards=card)
    command = [REPLAY, "kv-estimate"]
    printed = fails(bench, command, "filled", *flags)
    assert set(each_suggestion_works(bench, command, printed, *flags)) == {"--advertise"}
    # It may as well have a fixed size, and the first suggestion covers that too.
    assert second in suggestions(printed)[0]


@pytest.mark.parametrize("steps", [["hold=3000", "hold=2000"], ["pool=5000"]])
def test_a_near_miss_is_covered_by_a_higher_limit_and_by_spill(bench, steps):
    printed = fails(bench, job(*steps), "near_miss", "--limit", "4GiB")
    tried = each_suggestion_works(bench, job(*steps), printed, "--limit", "4GiB")
    assert tried == ["--limit", "--spill"]


def test_a_fixed_job_in_small_pieces_is_given_the_whole_card(bench):
    command = job(*["hold=100"] * 60)
    printed = fails(bench, command, "filled", "--limit", "1GiB")
    assert suggestions(printed)[1] == ["--limit", "none"]
    assert bench.vramcap("run", *suggestions(printed)[1], "--", *command).returncode == 0


def test_a_buffer_that_grows_in_pieces_past_the_limit_and_the_card_finishes_as_suggested(bench):
    bench.configure(**WSL_CARD)
    command = [REPLAY, "wsl-build", "--fixed", "--handles", "many"]
    printed = fails(bench, command, "unknown_size", "--limit", "4GiB")
    assert bench.vramcap("run", *suggestions(printed)[0], "--", *command).returncode == 0


def test_a_limit_that_a_context_fills_is_said_to(bench):
    bench.configure(sim_context="400MiB")
    printed = fails(bench, job("hold=10"), "near_miss", "--limit", "100MiB")
    assert "Contexts and modules alone took 400 MiB" in printed
    each_suggestion_works(bench, job("hold=10"), printed)


def test_a_neighbour_that_came_later_is_blamed_too(bench):
    program = bench.under_run("--report", bench.folder / "report.json")
    program.alloc(2 * MIB)
    bench.judge.use().alloc(4 * GIB)
    assert program.try_alloc(10 * GIB) == 2
    program.process.stdin.write('["python", "os._exit(1)"]\n')
    assert program.finish() == 1 and verdict(bench)["cause"] == "others"
    each_suggestion_works(bench, job("hold=10240"), program.stderr())


def test_a_request_under_spill_min_names_that_setting(bench):
    command = job("hold=500", "hold=600")
    flags = ["--limit", "1GiB", "--spill", "1GiB", "--spill-min", "1GiB"]
    printed = fails(bench, command, "near_miss", *flags)
    assert each_suggestion_works(bench, command, printed, *flags) == ["--limit", "--spill-min"]


def test_a_suggestion_for_one_card_leaves_the_other_alone(bench):
    bench.configure(sim_cards="12GiB,8GiB")
    command = job("hold=100", "device=1", "hold=3000")
    printed = fails(bench, command, "near_miss", "--limit", "2GiB")
    assert "on GPU 1" in printed and suggestions(printed)[0][1].startswith("2GiB,1=")
    each_suggestion_works(bench, command, printed, "--limit", "2GiB")


def test_a_job_far_larger_than_the_card_is_offered_no_setting(bench):
    printed = fails(bench, job("hold=11000", "hold=11000"), "far_miss")
    assert "quantise" in printed and suggestions(printed) == []


def test_the_fatal_refusal_is_told_from_the_routine_ones(bench):
    command = job("probe=80000", "probe=80000", "hold=3000", "hold=2000")
    assert "asked for 1.95 GiB" in fails(bench, command, "near_miss", "--limit", "4GiB")


def test_a_failure_soon_after_a_survived_refusal_is_left_open(bench):
    command = steadily(job("probe=80000", "hold=1000", "exit=1"))
    assert "cannot tell whether that is why" in fails(bench, command, "unclear")


def test_a_failure_after_the_tactics_replay_is_not_blamed_on_memory(bench):
    bench.configure(sim_cards="24564MiB")
    fails(bench, ["sh", "-c", '"$0" tactics; exit 1', REPLAY], "routine")


def test_a_program_that_retries_in_vain_is_not_said_to_have_survived(bench):
    fails(bench, job("hold=3000", *["probe=2000"] * 9, "exit=1"), "near_miss", "--limit", "4GiB")


def test_a_retry_that_was_granted_is_routine(bench):
    command = job("hold=800", "probe=800", "free", "hold=800")
    run_reported(bench, command, "--limit", "1GiB")
    assert verdict(bench)["cause"] == "routine"


def test_a_driver_error_with_room_to_spare_is_said_to_be_unknown(bench):
    printed = fails(bench, job("fail_next=600", "hold=100"), "unknown")
    assert "cannot tell why" in printed and "error 600" in printed


def test_pinned_memory_is_told_from_device_memory(bench):
    bench.configure(sim_pinned="100MiB")
    assert "pinned host memory" in fails(bench, job("pin=200"), "pinned_host")


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        (["true"], [], "no_cuda"),
        (job("hold=100"), [], "no_refusal"),
        (job("hold=1100"), ["--limit", "1GiB", "--spill", "1GiB"], "spilled"),
    ],
)
def test_a_run_that_succeeded_is_explained_too(bench, command, flags, cause):
    run_reported(bench, command, *flags)
    assert verdict(bench)["cause"] == cause


@pytest.mark.parametrize(
    ("command", "flags"),
    [(job("hold=100", "exit=1"), []), (job("hold=99999"), ["--log", "off"])],
)
def test_run_gives_no_verdict_without_a_refusal_or_with_the_log_off(bench, command, flags):
    ran = bench.vramcap("run", *flags, "--", *command)
    assert ran.returncode == 1 and "vramcap:" not in ran.stderr


def test_a_run_on_other_cards_is_compared_with_its_baseline_by_what_it_held(bench):
    def gate(*steps):
        run_reported(bench, job(*steps))
        compare = "explain", "report.json", "--baseline", "before.json", "--fail-if-growth", "0"
        return bench.vramcap(*compare)

    bench.configure(sim_cards="12GiB,12GiB,12GiB")
    run_reported(bench, job("hold=500", "device=1", "hold=100"))
    (bench.folder / "report.json").rename(bench.folder / "before.json")
    assert gate("device=1", "hold=500", "device=2", "hold=100").returncode == 0
    grown = gate("device=1", "hold=500", "device=2", "hold=110")
    assert grown.returncode == 3 and "the peak on GPU 2 grew by 10 MiB" in grown.stdout
    assert gate("hold=100", "device=1", "hold=500").returncode == 3


def write(bench, report):
    (bench.folder / "report.json").write_text(json.dumps(report))


def a_day_of(use_at_minute):
    """The committed report, with a day of plain memory for its timeline and nothing refused."""
    report = json.loads(FORMAT_1.read_text())
    timeline = [
        {"at_ms": minute * 60_000, "until_ms": (minute + 1) * 60_000, "used": used}
        | {"by_kind": {"plain": used}, "after": used}
        for minute, used in enumerate(map(use_at_minute, range(1440)))
    ]
    peak = max(sample["used"] for sample in timeline)
    report["devices"][0] |= {"timeline": timeline, "peak": peak}
    report["devices"][0] |= {"refusals": 0, "refusal_groups": []}
    return report | {"duration_ms": 1440 * 60_000, "exit": {"code": 0}}


def test_a_slow_leak_is_seen_before_anything_is_refused(bench):
    write(bench, a_day_of(lambda minute: (minute > 0) * 8 * GIB + minute * MIB))
    found = verdict(bench)
    assert found["cause"] == "growth" and "(60 MiB/h)" in found["headline"]


def test_a_warm_up_is_no_leak(bench):
    write(bench, a_day_of(lambda minute: min(minute, 60) * 100 * MIB))
    assert verdict(bench)["cause"] == "no_refusal"


def test_no_more_spill_is_suggested_than_the_host_has(bench):
    _, report = run_reported(bench, job("hold=7000", "hold=7000"))
    for available, expected in [(3 * GIB, "--spill 3GiB"), (GIB, None)]:
        write(bench, report | {"host_available": available})
        assert verdict(bench)["steps"][0]["flags"] == expected


def test_the_first_format_always_opens(bench):
    explained = bench.vramcap("explain", FORMAT_1, "--html", "page.html")
    assert explained.returncode == 0, explained.stderr
    assert "the memory pool grew steadily" in explained.stdout
    page = Page((bench.folder / "page.html").read_text())
    assert {"plain", "pool", "limit", "refusal"} <= page.classes
    assert "At the peak, by library" in page.text
    assert '"Content-Security-Policy"' in (bench.folder / "page.html").read_text()
    assert not page.attributes & {"src", "href"} and "script" not in page.tags


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: "GPU 0: out of memory", "not a vramcap report"),
        (lambda text: '{"name": "a package"}', "not a vramcap report"),
        (lambda text: '{"format_version": 2, "devices": {}}', "format 2, which is newer"),
        (lambda text: text.replace('"peak":', '"peak": -1, "x":'), "damaged"),
        (lambda text: '{"x":' * 100_000, "truncated"),
    ],
)
def test_a_bad_report_gets_a_clear_error(bench, change, complaint):
    (bench.folder / "bad.json").write_text(change(FORMAT_1.read_text()))
    explained = bench.vramcap("explain", "bad.json", "--html", "page.html")
    assert (explained.returncode, explained.stdout) == (125, "")
    assert "bad.json" in explained.stderr and complaint in explained.stderr
    assert not (bench.folder / "page.html").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_opens_as_windows_saves_it(bench, encoding):
    (bench.folder / "saved.json").write_text(FORMAT_1.read_text(), encoding, newline="\r\n")
    assert verdict(bench, "saved.json") == verdict(bench, FORMAT_1)


def test_an_endless_file_is_not_read_to_its_end(bench):
    assert "larger than 64 MiB" in bench.vramcap("explain", "/dev/zero").stderr


def test_the_page_never_replaces_the_report(bench):
    run_reported(bench, ["true"])
    assert bench.vramcap("explain", "report.json", "--html", "./report.json").returncode == 125
    assert verdict(bench)["cause"] == "no_cuda"


def test_no_figures_break_explain(bench):
    chance = random.Random(6)
    _, fresh = run_reported(bench, job("hold=500", "hold=600"), "--limit", "1GiB", "--group", "a/b")
    originals = [json.loads(FORMAT_1.read_text()), fresh]
    small = {"format_version", "pid", "index", "code"}

    def scramble(node, rate):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            if isinstance(node[key], dict | list):
                scramble(node[key], rate)
            elif type(node[key]) is int and key not in small and chance.random() < rate:
                node[key] = chance.choice([0, 1, 2**63, 2**64 - 1, chance.getrandbits(38)])

    causes = set()
    for _ in range(300):
        report = copy.deepcopy(chance.choice(originals))
        scramble(report, chance.choice([0.05, 0.3, 1]))
        write(bench, report)
        explained = bench.vramcap("explain", "report.json", "--json", "--html", "page.html")
        assert explained.returncode == 0, explained.stderr
        assert not re.search(r"NaN|\binf\b", (bench.folder / "page.html").read_text())
        causes.add(json.loads(explained.stdout)["cause"])
    assert len(causes) >= 5


def test_every_name_stays_text(bench):
    name = "</script><b>\"'&\x1b[2J\n"
    report = json.loads(FORMAT_1.read_text())
    device = report["devices"][0]
    report |= {"command": [name], "notes": [name], "settings": {name: name, "advertise": name}}
    report["phases"] = [{"name": name, "at_ms": 1, "pid": 1}]
    device["name"] = name
    device["refusal_groups"][-1] |= {"caller": name, "process": name + "!", "phase": name}
    holder = {"name": name, "bytes": 1}
    device["peak_makeup"] |= {"by_kind": {name: 1}, "by_library": [holder], "by_process": [holder]}
    write(bench, report)
    printed = bench.vramcap("explain", "report.json", "--html", "page.html").stdout
    hostile = (bench.folder / "page.html").read_text()
    assert "\x1b" not in printed + hostile and "</script>" not in hostile and "<b>" not in hostile
    for text in (printed, Page(hostile).text):
        assert text.count("</script><b>\"'&\\u{1b}[2J\\n") >= 12


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.classes, self.text = set(), set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= set(dict(attributes))
        self.classes.add(dict(attributes).get("class"))

    def handle_data(self, data):
        self.text += data
