"""A card that shares the machine's memory: 110 GiB are available, and 100 of those are cached."""

import json
import re
import shutil

import pytest
from support import GIB, MIB, OUT_OF_MEMORY, ROOT, spark
from support.machine import PRELOAD, Machine
from support.program import HOST_NUMA, OUT, allocation_properties, pool_properties
from support.spark import CONTEXT, SPARK, TOTAL, meminfo
from support.waiters import NO_ROOM, labels_in_queue, queued

NOT_SUPPORTED_BY_NVML = 3


@pytest.fixture(autouse=True)
def on_a_spark(bench):
    spark.set_up(bench)


def test_the_driver_nvml_and_meminfo_agree_as_they_do_on_such_a_machine(bench):
    program = spark.with_its_meminfo(bench).start().use()
    program.alloc(GIB)
    program.ok("cuMemHostAlloc", OUT, 2 * GIB, 0)
    kernel, available = meminfo(program), 107 * GIB - CONTEXT
    assert (kernel["MemAvailable"], kernel["Cached"]) == (available, 100 * GIB)
    assert program.info() == (kernel["MemFree"], kernel["MemTotal"]) == (7 * GIB - CONTEXT, TOTAL)
    assert program.ok("cuDeviceGetAttribute", OUT, 18, 0) == 1
    program.ok("nvmlInit_v2")
    device = program.ok("nvmlDeviceGetHandleByIndex_v2", 0, OUT)
    assert program.code("nvmlDeviceGetMemoryInfo", device, bytes(24)) == NOT_SUPPORTED_BY_NVML
    assert program.try_alloc(107 * GIB) == OUT_OF_MEMORY
    assert program.code("cuMemHostAlloc", OUT, 107 * GIB, 0) == OUT_OF_MEMORY
    program.alloc(106 * GIB)
    by_stdio = bench.execute("sed", "-n", "s/^MemAvailable: *//p", "/proc/meminfo").stdout
    assert by_stdio == f"{(GIB - CONTEXT) >> 10} kB\n"


def test_a_spark_has_no_second_card(bench):
    ran = bench.vramcap("run", "--simulate", "spark,l4", "--", "true")
    assert ran.returncode == 125 and "spark is a whole machine" in ran.stderr


def test_the_page_cache_counts_as_free_under_a_limit(bench):
    program = bench.under_run(*SPARK, "--limit", "0=80GiB")
    assert program.info() == (80 * GIB - CONTEXT, 80 * GIB)
    program.alloc(80 * GIB - CONTEXT)
    assert program.stderr() == ""
    assert (program.try_alloc(2 * MIB), program.figure("peak")) == (OUT_OF_MEMORY, 80 * GIB)


def test_with_no_cap_the_drivers_figure_passes_through(bench):
    assert bench.under_run(*SPARK).info() == (10 * GIB - CONTEXT, TOTAL)


@pytest.mark.parametrize(("available", "refused", "granted"), [(110, 103, 40), (30, 25, 20)])
def test_headroom_is_what_the_machine_keeps_available(bench, available, refused, granted):
    program = spark.set_up(bench, available * GIB).under_run(*SPARK, "--headroom", "8GiB")
    room = (available - 8) * GIB
    assert program.info() == (room - CONTEXT, room)
    assert program.try_alloc(refused * GIB) == OUT_OF_MEMORY
    program.alloc(granted * GIB)
    program.alloc(program.info()[0])
    assert program.code("cuMemHostAlloc", OUT, MIB, 0) == OUT_OF_MEMORY
    assert meminfo(program)["MemAvailable"] == 8 * GIB


def allocated(program, size):
    code, address = program.call("cuMemHostAlloc", OUT, size, 0)
    return code, lambda: program.ok("cuMemFreeHost", address)


def registered(program, size):
    address = program.python(f"""
import mmap
pages = mmap.mmap(-1, {size}, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
result = ctypes.addressof(ctypes.c_char.from_buffer(pages))
""")
    code = program.code("cuMemHostRegister_v2", address, size, 0)
    return code, lambda: program.ok("cuMemHostUnregister", address)


def handle(program, size):
    properties = allocation_properties(location=HOST_NUMA)
    code, made, _ = program.call("cuMemCreate", OUT, size, properties, 0)
    return code, lambda: program.ok("cuMemRelease", made)


def pooled(program, size):
    pool = program.ok("cuMemPoolCreate", OUT, pool_properties(location=HOST_NUMA))
    code, address = program.call("cuMemAllocFromPoolAsync", OUT, size, pool, 0)
    return code, lambda: (program.ok("cuMemFreeAsync", address, 0), program.ok("cuCtxSynchronize"))


every_way_to_pin = pytest.mark.parametrize("pin", [allocated, registered, handle, pooled])


@every_way_to_pin
def test_pinned_memory_is_charged_until_it_is_freed(bench, pin):
    program = bench.under_run(*SPARK, "--limit", "8GiB")
    code, free = pin(program, 6 * GIB)
    assert (code, program.used()) == (0, 6 * GIB + CONTEXT)
    assert program.try_alloc(4 * GIB) == OUT_OF_MEMORY
    [group] = json.loads(bench.vramcap("status", "--json").stdout)["groups"]
    assert group["devices"][0]["used_by_kind"] == {"pinned": 6 * GIB, "overhead": CONTEXT}
    free()
    program.alloc(4 * GIB)
    assert pin(program, 4 * GIB)[0] == OUT_OF_MEMORY
    assert (program.figure("host"), program.used()) == (0, 4 * GIB + CONTEXT)


@every_way_to_pin
def test_on_other_cards_pinned_memory_is_free_of_charge(bench, pin):
    program = bench.configure(sim_cards="12GiB", sim_desktop=0).capped(limit="8GiB")
    code, free = pin(program, 6 * GIB)
    assert (code, program.used(), program.try_alloc(4 * GIB)) == (0, 0, 0)
    free()
    assert program.used() == 4 * GIB


def test_pinned_memory_outlives_a_failed_free_and_ends_with_its_context(bench):
    program = bench.under_run(*SPARK, "--limit", "8GiB")
    address = program.ok("cuMemAllocHost_v2", OUT, 6 * GIB)
    assert program.code("cuMemHostUnregister", address) != 0
    assert program.used() == 6 * GIB + CONTEXT
    program.ok("cuDevicePrimaryCtxReset_v2", 0)
    assert (program.use().used(), program.figure("host")) == (CONTEXT, 0)


def test_nothing_spills_and_that_is_said_once(bench):
    program = bench.under_run(*SPARK, "--limit", "8GiB", "--spill", "16GiB", "--show-spill")
    assert program.info() == (8 * GIB - CONTEXT, 8 * GIB)
    assert [program.try_alloc(size * GIB) for size in (9, 10)] == [OUT_OF_MEMORY] * 2
    assert (program.figure("host_peak"), program.figure("peak")) == (0, CONTEXT)
    assert program.stderr().count("spill") == 1 and "the machine's own" in program.stderr()


@pytest.mark.parametrize("has_nvml", [True, False], ids=["spark", "jetson"])
def test_a_reserve_and_the_queue_go_by_what_is_available(bench, has_nvml):
    spark.with_its_meminfo(bench)
    if not has_nvml:
        bench.card_libraries = shutil.copytree(bench.card_libraries, bench.folder / "driver")
        (bench.card_libraries / "libnvidia-ml.so.1").unlink()
    first = bench.under_run("--reserve", "80GiB")
    greedy = bench.under_run()
    assert (greedy.try_alloc(31 * GIB), greedy.try_alloc(10 * GIB)) == (OUT_OF_MEMORY, 0)
    first.alloc(79 * GIB)
    assert bench.vramcap("run", "--reserve", "25GiB", "--", "true").returncode == NO_ROOM
    second = queued(bench, "90GiB", "--label", "second")
    assert labels_in_queue(bench) == ["second"]
    assert first.finish() == 0
    second.use().alloc(89 * GIB)


def test_a_bare_preload_keeps_a_reserve(bench):
    preloads = f"{bench.library}:{spark.with_its_meminfo(bench).base['LD_PRELOAD']}"

    def start(reserve):
        return bench.start(env=bench.environment(LD_PRELOAD=preloads, group="a", reserve=reserve))

    too_much = start("115GiB")
    assert (too_much.code("cuInit", 0), too_much.finish()) == (OUT_OF_MEMORY, 0)
    start("80GiB").use().alloc(79 * GIB)


def test_doctor_describes_the_machine(bench):
    ran = bench.vramcap("doctor", *SPARK, "--json", "--headroom", "8GiB")
    found = json.loads(ran.stdout)
    assert (ran.returncode, found["problems"], found["spill"]) == (0, [], [])
    [device] = found["devices"]
    assert device["integrated"] and device["per_process_figure"]
    assert (device["others"], device["shown"]) == (TOTAL - 110 * GIB, 102 * GIB)
    assert device["suggested_headroom"] == 8 * GIB


def test_the_recipe_keeps_the_machine_alive_whoever_is_greedy(bench):
    recipe = (ROOT / "docs/recipes.md").read_text().partition("## A DGX Spark or a Jetson")[2]
    machine = Machine(spark.with_its_meminfo(bench))
    machine.append("vramcap/config.toml", re.search(r"```toml\n(.*?)```", recipe, re.DOTALL)[1])
    shutil.copy(bench.base["LD_PRELOAD"], bench.folder / "local/lib")
    preloads = f"{PRELOAD}:/usr/local/lib/vramcap-sim-machine.so"
    machine.append("security/pam_env.conf", f"LD_PRELOAD DEFAULT={preloads}")
    alice = machine.start("ask", "alice")
    assert not alice.gets(103 << 10) and alice.gets(60 << 10)
    bob = machine.start("vramcap run --limit none --headroom 0 -- ask", "bob")
    assert not bob.gets(42 << 10) and bob.gets(41 << 10)
    for greedy in alice, bob:
        while greedy.gets(64):
            pass
    assert 8 * GIB <= meminfo(bench.judge)["MemAvailable"] < 8 * GIB + 64 * MIB
