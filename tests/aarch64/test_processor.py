"""What only aarch64 has. On x86-64, scripts/test-aarch64 runs these under emulation."""

import ctypes
import json
import platform
import signal

import pytest
from support import GIB, OUT_OF_MEMORY
from support.compile import FIXTURES, compile_library, compile_program, link_driver
from support.routes import DEEPBIND, LOCAL, hosting, output_of
from support.runtimes import real_runtime_client, real_runtime_plugin
from support.symbols import simulated_hooks

pytestmark = pytest.mark.skipif(platform.machine() != "aarch64", reason="needs aarch64")

PROTECTED = "-mbranch-protection=standard"
RUNTIMES = [(11, "shared"), (12, "shared"), (12, "static"), (13, "shared"), (13, "static")]


def require(feature):
    vector, bit = {"bti": (26, 17), "paca": (16, 30)}[feature]
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    if not getauxval(vector) >> bit & 1:
        pytest.skip(f"this processor has no {feature}")


def test_trampolines_can_be_entered_and_left_in_pages_that_bti_guards(bench):
    require("bti")
    program = compile_program(FIXTURES / "aarch64/guarded.c", PROTECTED)
    environment = bench.environment(preload=True, limit="4GiB")
    assert output_of(bench, [program], environment) == "entered and left\n"
    past_the_pad = bench.execute(program, "past the pad", env=environment)
    assert past_the_pad.returncode == -signal.SIGILL


def test_the_caller_is_found_past_signed_return_addresses(bench):
    require("paca")
    taker = FIXTURES / "report/taker.c"
    signing = compile_library("libcudart.so.99", taker, PROTECTED, *link_driver(bench))
    names = "-DNAME=ask", "-DNEXT=take"
    asker = compile_library("libasker.so", taker, PROTECTED, *names, signing)
    program = bench.capped(limit="1GiB", report=bench.folder / "report.json")
    code = program.python(f"""
ctypes.CDLL({str(signing)!r})
result = ctypes.CDLL({str(asker)!r}).ask(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t({2 * GIB}))
""")
    assert (code, program.finish()) == (OUT_OF_MEMORY, 0)
    [device] = json.loads((bench.folder / "report.json").read_text())["devices"]
    assert device["refusal_groups"][0]["caller"] == "libasker.so"


@pytest.mark.parametrize(("major", "linkage"), RUNTIMES)
@pytest.mark.parametrize("place", [None, LOCAL, DEEPBIND], ids=["program", "local", "deepbind"])
def test_nvidias_runtime_fetches_our_hooks(bench, major, linkage, place):
    """No registry has NVIDIA's driver for aarch64, so it fetches them from the simulated one. It
    gives up afterwards, at the driver's private tables."""
    if place is None:
        command = [compile_program(*real_runtime_client(major, linkage), "-DENTRY=main")]
    else:
        command = hosting(place, real_runtime_plugin(major, linkage))

    def slots(preload):
        output = output_of(bench, command, bench.environment(preload, limit="4GiB"))
        rows = [line.split() for line in output.splitlines() if line.startswith("slot")]
        return [(name, file) for _, _, file, name in rows]

    bare, capped, hooks = slots(False), slots(True), simulated_hooks(bench)
    assert capped == [(name, bench.library.name if name in hooks else file) for name, file in bare]
    assert {"cuMemAlloc_v2", "cuMemGetInfo_v2", "cuMemAllocAsync_ptsz"} <= dict(bare).keys()
