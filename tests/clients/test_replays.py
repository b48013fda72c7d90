"""The replays of the five reports, with and without vramcap, judged by the simulated card."""

import pytest
from support import BUILD, EXAMPLES, GIB, MIB, ROOT, VRAMCAP
from support.cards import LINUX, WSL
from support.compile import FIXTURES, compile_library, link_driver

REPLAY = EXAMPLES / "replay"
CARD, DESKTOP, HEADROOM = 12_226 * MIB, 1_500 * MIB, 256 * MIB
REPORTED_SIZE, WEIGHTS = 11_665_408_000, 13_812 * MIB
HANDLES = pytest.mark.parametrize("handles", ["one", "many"])


def replay(bench, arguments, flags=None):
    """With no flags, with no vramcap either."""
    launcher = [] if flags is None else [VRAMCAP, "run", *flags.split(), "--"]
    bench.judge.figure("used")  # The card's peaks last as long as some process has it open.
    return bench.execute(*launcher, REPLAY, *arguments.split())


def assert_finished(job):
    assert (job.returncode, job.stdout.splitlines()[-1]) == (0, "replay: finished"), job.stderr


def assert_ran_out(job, function):
    assert job.returncode == 1 and f"{function}: out of memory" in job.stderr, job.stderr


@pytest.fixture
def desktop(bench):
    """The report's card, on Linux, where the driver has host VMM."""
    return bench.configure(sim_cards=WSL.card, sim_wsl=0, sim_desktop=DESKTOP)


@pytest.fixture(params=["own", "host"], ids=["linux", "container"])
def server(bench, request):
    return bench.configure(sim_nvml_pids=request.param)


@pytest.mark.parametrize("flags", [None, "--headroom 256MiB", "--limit 10GiB"])
def test_wsl_build_follows_the_model_so_that_no_cap_and_no_closed_window_cures_it(desktop, flags):
    desktop.judge.call("vramcapSimSetDesktop", 0, 0)
    job = replay(desktop, "wsl-build", flags)
    assert_ran_out(job, "cuMemCreate")
    assert "to 13812 MiB, a matrix at a time" in job.stdout
    # It got as far as the end of a matrix.
    grown = (desktop.judge.figure("peak") - WSL.context) // MIB
    assert grown > 9000 and (grown - 250) % 416 in (0, 48, 80, 192, 304)


@pytest.mark.parametrize("options", ["", "--handles one", "--handles many"])
def test_spill_cures_wsl_build_on_linux(bench, options):
    assert_finished(replay(LINUX.set_up(bench), f"wsl-build {options}", "--spill 4GiB"))
    assert bench.judge.figure("peak") + bench.judge.figure("host_peak") == WEIGHTS + LINUX.context


def test_spill_does_not_cure_wsl_build_without_host_vmm(bench):
    assert_ran_out(replay(WSL.set_up(bench), "wsl-build", "--spill 4GiB"), "cuMemCreate")


@HANDLES
@pytest.mark.parametrize("size", ["--share", "--fixed"])
def test_a_buffer_smaller_than_the_card_fails_only_when_the_desktop_holds_memory(
    desktop, size, handles
):
    assert_ran_out(replay(desktop, f"wsl-build {size} --handles {handles}"), "cuMemCreate")
    desktop.judge.call("vramcapSimSetDesktop", 0, 0)
    assert_finished(replay(desktop, f"wsl-build {size} --handles {handles}"))


@HANDLES
@pytest.mark.parametrize(
    "platform",
    [{}, {"sim_nvml_pids": "host"}, {"sim_wsl": 1, "sim_blind": 1}],
    ids=["linux", "container", "wsl"],
)
def test_headroom_cures_a_build_that_is_sized_from_the_total(desktop, platform, handles):
    desktop.configure(**platform)
    assert_finished(replay(desktop, f"wsl-build --share --handles {handles}", "--headroom 256MiB"))
    assert desktop.judge.figure("peak") == pytest.approx(
        0.91 * (CARD - DESKTOP - HEADROOM) + WSL.context, abs=2 * MIB
    )


@HANDLES
def test_headroom_alone_does_not_cure_a_build_of_fixed_size(desktop, handles):
    job = replay(desktop, f"wsl-build --fixed --handles {handles}", "--headroom 256MiB")
    assert_ran_out(job, "cuMemCreate")
    assert desktop.judge.figure("peak") <= CARD - DESKTOP - HEADROOM


@pytest.mark.parametrize(
    "handles, page, verify",
    [("one", 2, "all"), ("many", 2, "all"), ("one", 4, "pages"), ("many", 4, "pages")],
)
def test_spill_cures_a_build_of_fixed_size(desktop, handles, page, verify):
    desktop.configure(sim_page=page * MIB)
    arguments = f"wsl-build --fixed --handles {handles} --verify {verify}"
    job = replay(desktop, arguments, "--headroom 256MiB --spill 4GiB")
    assert_finished(job)
    assert ("bytes" if verify == "all" else "pages") in job.stdout.splitlines()[-2]
    room = CARD - DESKTOP - HEADROOM
    overflow = REPORTED_SIZE + WSL.context - room
    assert desktop.judge.figure("peak") <= room
    # The buffer is rounded up to a page, and the card's part down.
    assert overflow <= desktop.judge.figure("host_peak") <= overflow + 2 * page * MIB


def test_wsl_build_notices_bytes_that_do_not_read_back(bench):
    source = FIXTURES / "conformance/lose_a_write.c"
    library = compile_library("liblose_a_write.so", source, *link_driver(bench))
    job = bench.execute(REPLAY, "wsl-build", "--share", env=bench.environment(LD_PRELOAD=library))
    assert job.returncode == 1 and "wrong bytes" in job.stderr


@pytest.mark.parametrize("flags", [None, "--limit 20GiB", "--headroom 256MiB --spill 4GiB"])
def test_tactics_survives_its_refusals_and_touches_no_host_memory(bench, flags):
    job = replay(bench.configure(sim_cards="rtx4090"), "tactics", flags)
    assert_finished(job)
    assert "skipped 40 tactics" in job.stdout
    assert len(job.stderr.splitlines()) <= 3, "one line for each size, and one about spill"
    assert bench.judge.figure("host_peak") == 0


@pytest.mark.parametrize("flags", [None, "--advertise 100GiB", "--headroom 1GiB --spill 4GiB"])
def test_huge_context_fails_whatever_the_setting(bench, flags):
    job = replay(bench.configure(sim_cards="h200"), "huge-context", flags)
    assert_ran_out(job, "cuMemAlloc")
    assert "149635638784 bytes for the execution context" in job.stderr
    assert bench.judge.figure("host_peak") == 0


@pytest.mark.parametrize("chunk", [32 * MIB, 8 * MIB])
def test_a_leaking_pool_fails_at_the_limit_and_slack_gives_it_room(server, chunk):
    bench = server.configure(sim_cards="a100", sim_chunk=chunk)
    assert_ran_out(replay(bench, "pool-growth", "--limit 20GiB"), "cuMemAllocAsync")
    # Idle bytes that prove to be fragments let the last request overshoot before it is undone.
    request = 20 * GIB // 400
    assert 19 * GIB < bench.judge.figure("peak") <= 20 * GIB + request + chunk
    assert_ran_out(replay(bench, "pool-growth"), "cuMemAllocAsync")
    assert_finished(replay(bench, "pool-growth", "--advertise 72GiB"))
    assert_ran_out(
        replay(bench, "pool-growth --requests 500", "--advertise 72GiB"), "cuMemAllocAsync"
    )


def test_an_idle_pool_is_trimmed_to_stay_under_the_limit(bench):
    bench.configure(sim_cards="a100")
    arguments = "pool-growth --idle"
    assert_finished(replay(bench, arguments, "--limit 20GiB"))
    assert bench.judge.figure("peak") <= 20 * GIB + 32 * MIB
    # The same sizes with nothing enforced: the pool's idle bytes go well past that.
    assert_finished(replay(bench, arguments, "--advertise 20GiB"))
    assert bench.judge.figure("peak") > 20.5 * GIB
    assert_finished(replay(bench, arguments))


def test_the_server_stays_up_while_its_requests_fail(bench):
    job = replay(bench, "pool-growth --serve-for 1")
    assert_ran_out(job, "cuMemAllocAsync")
    assert int(job.stderr.split()[2]) > 1


def test_kv_estimate_is_cured_by_slack(server):
    bench = server.configure(sim_cards="h100")
    assert_ran_out(replay(bench, "kv-estimate"), "cuMemAlloc")
    assert_finished(replay(bench, "kv-estimate", "--advertise 76GiB"))


def test_a_larger_card_hides_kv_estimate_until_it_is_capped(bench):
    bench.configure(sim_cards="h200")
    assert_finished(replay(bench, "kv-estimate"))
    assert_ran_out(replay(bench, "kv-estimate", "--limit 81559MiB"), "cuMemAlloc")


def test_the_demo_fails_and_then_finishes_whatever_the_users_settings(bench):
    demo = bench.execute(ROOT / "scripts/demo", BUILD, env=bench.base | {"VRAMCAP_LIMIT": "1MiB"})
    assert demo.returncode == 0, demo.stdout + demo.stderr
    _, before, after = demo.stdout.split("$ vramcap run")
    assert "shows 12226 MiB" in before and "out of memory" in before
    assert "--spill 4GiB" in after and "replay: finished" in after and "WSL may lack" in after


@pytest.mark.parametrize("program", ["/bin/true", "/bin/false"])
def test_the_demo_fails_if_either_outcome_is_wrong(bench, program):
    (bench.folder / "examples").mkdir()
    (bench.folder / "examples/replay").symlink_to(program)
    (bench.folder / "vramcap").symlink_to(VRAMCAP)
    demo = bench.execute(ROOT / "scripts/demo", bench.folder, env=bench.base)
    assert demo.returncode == 1 and "expected exit status" in demo.stderr
