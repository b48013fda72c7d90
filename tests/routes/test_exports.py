"""What the library adds to a process: its hooks and C API, and no library beyond the C runtime."""

import re
import subprocess

from support import ROOT, VRAMCAP
from support.symbols import declared_hooks, exports

LOADER = {"dlopen", "dlsym", "dlvsym"}
SANITIZER = {"__asan_default_options"}
INTERNAL = {"vramcap_trace_next", "vramcap_trace_leave_out_pytorch", "vramcap_stand_by"}
RUNTIME = {
    "cudaMalloc",
    "cudaMallocAsync",
    "cudaMallocAsync_ptsz",
    "cudaFree",
    "cudaFreeAsync",
    "cudaFreeAsync_ptsz",
    "cudaMemGetInfo",
    "cudaGetDeviceProperties",
    "cudaGetDeviceProperties_v2",
}
C_RUNTIME = r"(libc|libdl|libpthread|librt|libm|ld-linux-[\w-]+)\.so\.\d"


def test_exports_are_the_hooks_and_the_c_api(bench):
    c_api = set(re.findall(r"\b(vramcap_\w+)\(", (ROOT / "include/vramcap.h").read_text()))
    assert (
        exports(bench.library)
        == declared_hooks().keys() | RUNTIME | LOADER | SANITIZER | INTERNAL | c_api
    )


def test_launches_and_copies_are_not_hooked(bench):
    assert not [
        name for name in exports(bench.library) if re.match("cu(Launch|Mem(cpy|set))", name)
    ]


def test_only_the_c_runtime_is_needed(bench):
    dynamic = subprocess.check_output(["readelf", "--dynamic", bench.library], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert "libc.so.6" in needed
    assert [name for name in needed if not re.fullmatch(C_RUNTIME, name)] == []


def test_the_command_exports_no_hook(bench):
    assert not exports(VRAMCAP) & exports(bench.library)
