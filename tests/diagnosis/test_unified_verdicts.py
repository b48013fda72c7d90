"""What the verdict says where the card shares the machine's memory."""

import json

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, VRAMCAP, spark
from support.spark import SPARK, meminfo


def verdict_after(bench, flags, act):
    """`act` is given a program, which then fails."""
    report = bench.folder / "report.json"
    program = bench.start(VRAMCAP, "run", *SPARK, "--report", report, *flags, "--")
    act(program)
    print(json.dumps(["python", "os._exit(1)"]), file=program.process.stdin, flush=True)
    assert program.process.wait() == 1
    explained = json.loads(bench.vramcap("explain", "--json", report, check=True).stdout)
    return explained["cause"], program.stderr()


@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxRetain", "cuMemAlloc_v2"])
@pytest.mark.parametrize(("cached", "cause"), [(100 * GIB, "page_cache"), (0, "unknown")])
def test_the_page_cache_is_named_when_the_driver_fails_with_room(bench, call, cached, cause):
    def fail(program):
        program.call("vramcapSimFail", call, 0, 9, OUT_OF_MEMORY)
        with pytest.raises(AssertionError, match=f"{call} gave {OUT_OF_MEMORY}"):
            program.use().alloc(40 * GIB)

    found, said = verdict_after(spark.set_up(bench, cached=cached), [], fail)
    assert found == cause and "shares the machine's 121.7 GiB" in said
    assert ("page cache held 100 GiB" in said) == ("drop_caches" in said) == bool(cached)


@pytest.mark.parametrize(("share", "is_said"), [(0.9, True), (0.1, False)])
def test_a_request_that_follows_meminfo_is_pointed_out(bench, share, is_said):
    def take_a_share(program):
        size = int(meminfo(program.use())["MemAvailable"] * share)
        assert program.try_alloc(size) == OUT_OF_MEMORY

    _, said = verdict_after(spark.set_up(bench), ["--limit", "8GiB"], take_a_share)
    assert ("may have sized itself from /proc/meminfo" in said) == is_said


def near_miss(program):
    program.use().alloc(100 * GIB)
    assert program.try_alloc(11 * GIB) == OUT_OF_MEMORY


def in_pieces(program):
    program.use()
    with pytest.raises(AssertionError, match="cuMemCreate gave 2"):
        for _ in range(120):
            program.create(GIB)


def gives_up(program):
    program.use().alloc(program.info()[0] - 64 * MIB)
    program.info()


@pytest.mark.parametrize("flags", [[], ["--headroom", "1GiB"]], ids=["watching", "capped"])
@pytest.mark.parametrize("act", [near_miss, in_pieces, gives_up])
def test_the_host_is_never_offered(bench, act, flags):
    _, said = verdict_after(spark.set_up(bench, cached=0), flags, act)
    assert "vramcap:" in said and "spill" not in said and "host memory" not in said
