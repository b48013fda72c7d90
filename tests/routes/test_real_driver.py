"""NVIDIA's own drivers and runtimes, which load and answer lookups with no GPU."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
from support import DEPS
from support.compile import compile_program, cuda_headers
from support.routes import DEEPBIND, LOCAL, ROUTES, hosting, output_of
from support.runtimes import real_runtime_client, real_runtime_plugin
from support.symbols import REAL_DRIVERS, declared_hooks, driver_functions, thin_front

UNHOOKED_SAMPLE = ["", "cuLaunchKernel", "cuMemcpyAsync", "cuMemAlloc_v2", "cuNoSuchFunction"]
TOUCHES_MEMORY = re.compile(
    r"Mem(?!cpy|set|Op|Config)|Array|Ipc|Multicast|Checkpoint|Graphics|Ctx(Create|Destroy|.*tach)"
    r"|PrimaryCtx|SetLimit|Load(?!ed|ing)|[uU]nload|Upload|Instantiate|GraphLaunch|ExecDestroy"
    r"|ExecUpdate|GraphAddNode|Synchronize|Alloc|Free|GetProcAddress|ExportTable"
    r"|LogicalEndpoint"
)
# PyPI and conda-forge have no static runtime older than 12.
RUNTIMES = [(11, "shared"), (12, "shared"), (12, "static"), (13, "shared"), (13, "static")]

every_driver = pytest.mark.parametrize("version", REAL_DRIVERS)


def on_real_driver(bench, version="13.2", **options):
    return bench.environment(LD_LIBRARY_PATH=REAL_DRIVERS[version].parent, limit="4GiB", **options)


def lookups(bench, driver, preload):
    names = sorted({name.split("_")[0] for name in driver_functions(bench.library)})
    command = [sys.executable, "-S", ROUTES / "lookups.py", driver, *names, *UNHOOKED_SAMPLE]
    environment = bench.environment(preload, LD_LIBRARY_PATH=driver.parent, limit="4GiB")
    result = bench.execute(*command, env=environment, input=" ".join(driver_functions(driver)))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def served_by_us(bench, seen):
    return {name for name, file in seen["files"].items() if file == bench.library.name}


@every_driver
def test_lookups_give_our_hook_exactly_where_the_driver_gives_that_entry_point(bench, version):
    driver = REAL_DRIVERS[version]
    bare, capped = (lookups(bench, driver, preload) for preload in (False, True))
    assert served_by_us(bench, capped) == driver_functions(bench.library) & driver_functions(driver)
    assert capped["answers"] == bare["answers"]
    assert ["cuMemAlloc", 0, 3020, 0, "cuMemAlloc_v2", 0, "cuMemAlloc_v2", 0] in bare["answers"]


@every_driver
def test_behind_a_thin_loader_name_version_and_flags_pick_the_same_hook(bench, version):
    front, hooks = thin_front(REAL_DRIVERS[version]), driver_functions(bench.library)
    bare, capped = (lookups(bench, front, preload) for preload in (False, True))

    def with_hooks(field):
        name = str(field).removeprefix("behind:")
        return name if name in hooks else field

    assert capped["answers"] == [[*map(with_hooks, row)] for row in bare["answers"]]
    assert capped["answers"] != bare["answers"]


NEWEST_DRIVER = 13020
"""The headers are ahead of it, and test_abi.py holds the hooks to those."""


def test_every_hook_is_an_entry_point_of_the_newest_driver(bench):
    ahead = driver_functions(bench.library) - driver_functions(REAL_DRIVERS["13.2"])
    assert ahead == {name for name, since in declared_hooks().items() if since > NEWEST_DRIVER}


def test_hooks_are_declared_since_the_version_at_which_the_driver_serves_them(bench):
    first = {}
    for _, _, version, *_, name, _ in lookups(bench, REAL_DRIVERS["13.2"], False)["answers"]:
        first[name] = min(version, first.get(name, version))
    declared = {name: since for name, since in declared_hooks().items() if since}
    served = {name: first.get(name) for name in driver_functions(bench.library)}
    assert {
        name: since if since <= NEWEST_DRIVER else None for name, since in declared.items()
    } == served


def excuses(kind="unhooked"):
    """Each name that is excused, which stands for all of its forms."""
    groups = tomllib.loads((ROUTES / "unhooked.toml").read_text())[kind]
    assert all(group["reason"].strip() for group in groups)
    return {name for group in groups for name in group["names"]}


def unexplained(entry_points, hooks):
    excused = excuses()
    unhooked = {name for name in entry_points - hooks if TOUCHES_MEMORY.search(name)}
    return {name for name in unhooked if not {name, name.split("_")[0]} & excused}


@every_driver
def test_every_memory_entry_point_is_hooked_or_excused(bench, version):
    entry_points, hooks = driver_functions(REAL_DRIVERS[version]), driver_functions(bench.library)
    assert unexplained(entry_points, hooks) == set()
    newer = entry_points | {"cuMemAlloc_v3"}
    assert unexplained(newer, hooks - {"cuMemCreate"}) == {"cuMemAlloc_v3", "cuMemCreate"}


def declared_entry_points():
    """Every form of every call in the newest cuda.h, which is ahead of the drivers."""
    source = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>"
    command = ["cc", "-E", "-xc", "-", *cuda_headers()]
    header = subprocess.check_output(command, input=source, text=True)
    return set(re.findall(r"CUresult\s+(cu[A-Z]\w+)\s*\(", header))


def test_every_memory_call_of_the_newest_header_is_hooked_or_excused(bench):
    declared = declared_entry_points()
    assert {"cuLogicalEndpointBindMem", "cuMemAlloc", "cuMemAllocAsync_ptsz"} <= declared
    assert unexplained(declared, driver_functions(bench.library)) == set()


def test_every_call_that_the_header_says_can_run_out_of_memory_is_hooked_or_excused(bench):
    [header] = (DEPS / "cuda-13").glob("nvidia/*/include/cuda.h")
    comments = re.findall(r"(?s)/\*\*(.*?)\*/\s*([^;/]*)", header.read_text())
    calls = {
        found[1]
        for comment, declaration in comments
        if "CUDA_ERROR_OUT_OF_MEMORY" in comment
        and (found := re.search(r"CUDAAPI (cu[A-Za-z0-9]+)", declaration))
    }
    assert {"cuMemAlloc", "cuStreamCreate", "cuMulticastBindMem"} <= calls
    unhooked = calls - driver_functions(bench.library)
    assert unhooked | {"cuMemAddressReserve"} == excuses("unrecorded")


def test_no_excuse_is_stale(bench):
    entry_points = declared_entry_points().union(*map(driver_functions, REAL_DRIVERS.values()))
    hooks = driver_functions(bench.library)
    unhooked = {form for name in entry_points - hooks for form in (name, name.split("_")[0])}
    assert excuses() - (unhooked - hooks) == set()


def assert_runtimes_hold_our_hooks(bench, command, count=1, version="13.2"):
    """Each slot that held a hooked entry point holds our hook, and all else is as it was."""
    bare, capped = (
        output_of(bench, command, on_real_driver(bench, version, preload=preload)).splitlines()
        for preload in (False, True)
    )
    hooks = driver_functions(bench.library)

    def with_hook(line):
        is_hooked = line.startswith("slot") and line.split()[3] in hooks
        return line.replace("libcuda.so.1", bench.library.name) if is_hooked else line

    assert capped == [*map(with_hook, bare)]
    for name in ("cuMemAlloc_v2", "cuMemGetInfo_v2", "cuMemAllocAsync_ptsz"):
        assert sum(line.endswith(f" {bench.library.name} {name}") for line in capped) >= count


@pytest.mark.parametrize(("major", "linkage"), RUNTIMES)
def test_runtime_gets_our_hooks_when_it_starts(bench, major, linkage):
    program = compile_program(*real_runtime_client(major, linkage), "-DENTRY=main")
    assert_runtimes_hold_our_hooks(bench, [program])
    if major < 13:
        assert_runtimes_hold_our_hooks(bench, [program], version="12.9")


@pytest.mark.parametrize("flags", [LOCAL, DEEPBIND], ids=["local", "deepbind"])
@pytest.mark.parametrize(
    "pair", [*zip(RUNTIMES, RUNTIMES[1:] + RUNTIMES[:1], strict=True)], ids=str
)
def test_two_runtimes_in_one_process_get_our_hooks(bench, pair, flags):
    command = hosting(flags, *(real_runtime_plugin(*runtime) for runtime in pair))
    assert_runtimes_hold_our_hooks(bench, command, count=2)


@pytest.mark.parametrize(("major", "linkage"), RUNTIMES)
def test_with_no_driver_the_runtime_gives_its_own_error(bench, major, linkage):
    command = hosting(LOCAL, real_runtime_plugin(major, linkage))
    bare, capped = (
        output_of(bench, command, bench.environment(preload, LD_LIBRARY_PATH="", limit="4GiB"))
        for preload in (False, True)
    )
    assert capped == bare and "cudaMalloc 35\n" in bare


@every_driver
def test_with_no_gpu_every_hook_gives_the_drivers_own_code(bench, version):
    names = driver_functions(bench.library) & driver_functions(REAL_DRIVERS[version])
    calls = sorted(name for name in names if "ProcAddress" not in name) * 2

    def codes(preload):
        program = bench.start(env=on_real_driver(bench, version, preload=preload))
        return [(name, program.code(name, *[0] * 8)) for name in calls]

    assert codes(preload=True) == codes(preload=False)
