"""The driver can run out of memory in calls that ask for no block. Each is a refusal on record."""

import sys

import pytest
from conformance.cuda import access
from support import GIB, MIB, OUT_OF_MEMORY, ROOT
from support.jobs import run_reported, verdict
from support.program import HOST_NUMA, OUT, allocation_properties, array_shape, pool_properties

NOT_READY, ILLEGAL_ADDRESS = 600, 700
SIZE = 64 * MIB
DEFERRED = 0x80


def mapping(program):
    return program.reserve(SIZE), SIZE, 0, program.create(SIZE), 0


def mapped(program):
    address, *_ = arguments = mapping(program)
    program.ok("cuMemMap", *arguments)
    return address, SIZE, access(), 1


def graph(program):
    return program.ok("cuGraphCreate", OUT, 0)


def executable(program):
    return program.ok("cuGraphInstantiateWithFlags", OUT, graph(program), 0)


def pool(program):
    return program.ok("cuDeviceGetDefaultMemPool", OUT, 0)


def captured(program):
    program.ok("cuStreamBeginCapture_v2", stream := program.stream(), 2)
    return stream


# The arguments for each. A call is failed before it reads them, so most need not make sense.
CALLS = {
    "cuMemSetAccess": mapped,
    "cuMemMap": mapping,
    "cuMemMapArrayAsync": lambda _: (None, 0, 0),
    "cuMemCreate": lambda _: (OUT, SIZE, allocation_properties(location=HOST_NUMA), 0),
    "cuMemAllocAsync": lambda it: (OUT, SIZE, captured(it)),
    "cuArray3DCreate_v2": lambda _: (OUT, array_shape(64, 64, DEFERRED)),
    "cuMemPoolCreate": lambda _: (OUT, pool_properties()),
    "cuMemPoolSetAccess": lambda it: (pool(it), access(), 1),
    "cuMemPoolExportPointer": lambda it: (bytes(64), it.alloc_async(MIB, 0)),
    "cuMemPoolExportToShareableHandle": lambda it: (OUT, pool(it), 1, 0),
    "cuMemPoolImportFromShareableHandle": lambda _: (OUT, 0, 1, 0),
    "cuMemPoolImportPointer": lambda it: (OUT, pool(it), bytes(64)),
    "cuMemExportToShareableHandle": lambda it: (OUT, it.create(SIZE), 1, 0),
    "cuMemImportFromShareableHandle": lambda _: (OUT, 0, 1),
    "cuIpcGetMemHandle": lambda it: (bytes(64), it.alloc(SIZE)),
    "cuIpcOpenMemHandle_v2": lambda _: (OUT, *[0] * 13),
    "cuCtxEnablePeerAccess": lambda _: (0, 0),
    "cuStreamCreate": lambda _: (OUT, 0),
    "cuStreamCreateWithPriority": lambda _: (OUT, 0, 0),
    "cuEventCreate": lambda _: (OUT, 0),
    "cuStreamSynchronize": lambda _: (0,),
    "cuCtxSynchronize": lambda _: (),
    "cuStreamBeginCapture_v2": lambda it: (it.stream(), 2),
    "cuGraphInstantiateWithFlags": lambda it: (OUT, graph(it), 0),
    "cuGraphLaunch": lambda it: (executable(it), 0),
    "cuGraphUpload": lambda it: (executable(it), 0),
    "cuModuleLoadData": lambda _: (OUT, "image"),
}


def refusals(program):
    return program.python(f"""
import sys
sys.path.append({str(ROOT / "python")!r})
import vramcap
result = vramcap.stats().refusals
""")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_runs_out_is_recorded_once_and_keeps_its_code(bench, name):
    program = bench.capped(limit=GIB)
    arguments = CALLS[name](program)
    for code, count in [(ILLEGAL_ADDRESS, 0), (OUT_OF_MEMORY, 1)]:
        program.call("vramcapSimFail", name, 0, 1, code)
        assert (program.code(name, *arguments), refusals(program)) == (code, count)


@pytest.mark.parametrize(("wsl", "code"), [(0, OUT_OF_MEMORY), (1, NOT_READY)])
def test_the_simulated_card_runs_out_when_a_mapping_gets_access(bench, wsl, code):
    program = bench.configure(sim_wsl=wsl, sim_cards="1GiB").start().use()
    arguments = mapped(program)
    program.call("vramcapSimSetDesktop", 0, GIB - SIZE // 2)
    assert program.code("cuMemSetAccess", *arguments) == code
    program.call("vramcapSimSetDesktop", 0, GIB - SIZE)
    program.ok("cuMemSetAccess", *arguments)


@pytest.mark.parametrize(("card", "code"), [("rtx3060", OUT_OF_MEMORY), ("rtx5070-wsl", NOT_READY)])
def test_a_job_that_fails_when_its_mapping_gets_access_has_a_verdict(bench, card, code):
    script = f"""
import os, sys
sys.path.append({str(ROOT / "tests/support")!r})
from puppet import call
def get(name, *arguments):
    return int.from_bytes(bytes.fromhex(call(name, [{{"buffer": "00" * 8}}, *arguments])[1]), "little")
call("cuInit", [0])
call("cuCtxSetCurrent", [get("cuDevicePrimaryCtxRetain", 0)])
handle = get("cuMemCreate", {4 * GIB}, {{"buffer": {allocation_properties().hex()!r}}}, 0)
address = get("cuMemAddressReserve", {4 * GIB}, 0, 0, 0)
call("cuMemMap", [address, {4 * GIB}, 0, handle, 0])
call("vramcapSimSetDesktop", [0, {9 * GIB}])
sys.exit(call("cuMemSetAccess", [address, {4 * GIB}, {{"buffer": {access().hex()!r}}}, 1])[0] != 0)
"""
    ran, report = run_reported(
        bench.configure(sim_cards=card), [sys.executable, "-S", "-c", script]
    )
    [refusal] = report["devices"][0]["refusal_groups"]
    assert (ran.returncode, refusal["by"], refusal["code"]) == (1, "driver", code)
    assert "Out of memory on GPU 0" in ran.stderr
    assert verdict(bench)["cause"] == "others"
