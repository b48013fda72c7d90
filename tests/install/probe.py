"""Run under `vramcap run --simulate 12GiB --limit 4GiB`: fails unless the cap holds."""

import ctypes
import os
import sys
from pathlib import Path

from cuda.bindings import driver

GIB = 1 << 30


def ok(result):
    assert result[0] == driver.CUresult.CUDA_SUCCESS, result
    return result[1:]


def is_refused(size):
    return driver.cuMemAlloc(size)[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def on_the_card():
    read = ctypes.CDLL("libcuda.so.1").vramcapSimRead
    read.restype = ctypes.c_uint64
    return read(0, b"used")


ok(driver.cuInit(0))
ok(driver.cuCtxSetCurrent(*ok(driver.cuDevicePrimaryCtxRetain(0))))
assert ok(driver.cuMemGetInfo()) == (4 * GIB, 4 * GIB)
ok(driver.cuMemAlloc(3 * GIB))
assert is_refused(2 * GIB)
assert on_the_card() == 3 * GIB

for major in (12, 13):
    runtime = ctypes.CDLL(f"libcudart.so.{major}")
    assert runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2 * GIB)) == 2
    assert (
        ctypes.CDLL(f"libcublas.so.{major}").cublasCreate_v2(ctypes.byref(ctypes.c_void_p())) == 0
    )

# Nothing may come from the checkout or from Cargo's target folder.
mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
names = "/libvramcap.so", "/libcuda.so.1", "/libcudart-sim.so"
ours = [Path(path) for path in mapped if path.endswith(names)]
assert len(ours) == 3 and all(Path.home() in path.parents for path in ours), ours

if sys.argv[1:] == ["--module"]:
    import vramcap

    package = Path(vramcap.__file__).parent
    preload = Path(os.environ["LD_PRELOAD"].split(":")[0].replace("$PLATFORM/", ""))
    assert Path.home() in package.parents and (package / "py.typed").is_file()
    assert (Path(vramcap.get_include()) / "vramcap.h").is_file()
    assert (package / "libvramcap.so").read_bytes() == preload.read_bytes()
    assert vramcap.active() and vramcap.stats().used == 3 * GIB
    with vramcap.phase("probe"), vramcap.limit("3GiB"):
        assert is_refused(GIB)
    ok(driver.cuMemAlloc(GIB))
    assert on_the_card() == 4 * GIB

print("the cap holds")
