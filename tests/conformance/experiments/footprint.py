"""What each kind of memory really costs."""

import ctypes
import os

from ..case import Json
from ..cuda import DEFERRED_MAPPING, GIB, KIB, MIB, Cuda, float_array
from ..kernels import Kernels
from ..nvml import Nvml
from .measure import BLOCK, Gauge

SIZES = [1, 512, 4 * KIB, 64 * KIB, MIB - 1, MIB, MIB + 1, 2 * MIB, 2 * MIB + 1, 64 * MIB]
MAPPING_SIZE, MAPPING_BASE, BLOCK_ID = 18, 19, 20
SHAPES = [(100, 100, 0, 1), (1000, 1000, 0, 1), (1921, 1081, 0, 4), (129, 129, 129, 2)]
STACK_LIMIT = 0


def rounding() -> Json:
    cuda, facts, figures = Cuda(), Json(), {}
    page = cuda.page()
    for size in SIZES:
        count, gauge = min(1000, 4 * GIB // (size + page)), Gauge(cuda)
        pointers = [cuda.alloc(size) for _ in range(count)]
        taken, mapping = gauge.taken(), cuda.pointer_attribute(MAPPING_SIZE, pointers[0])
        bases, ids = (
            len({cuda.pointer_attribute(attribute, pointer) for pointer in pointers})
            for attribute in (MAPPING_BASE, BLOCK_ID)
        )
        for pointer in pointers[::2]:
            cuda.free(pointer)
        left = gauge.taken()
        for pointer in pointers[1::2]:
            cuda.free(pointer)
        figures[f"{size} B"] = {
            "count": count,
            "taken": taken,
            "after freeing every second": left,
            "mappings": bases,
            "block ids": ids,
        }
        facts[f"{size} B: pages each"] = round(taken / count / page, 1)
        facts[f"{size} B: freeing every second returns memory"] = taken - left > taken / 4 + page
        facts[f"{size} B: mapping size"] = mapping
    return {"facts": facts, "figures": figures}


def arrays() -> Json:
    cuda, facts, figures, count = Cuda(), {}, {}, 32
    page = cuda.page()
    for shape in SHAPES:
        name = "{}x{}x{}, {} floats".format(*shape)
        twin = cuda.get("cuArray3DCreate_v2", float_array(*shape, DEFERRED_MAPPING))
        requirements = (ctypes.c_uint64 * 4)()
        cuda.call("cuArrayGetMemoryRequirements", requirements, twin, 0)
        needed, gauge = requirements[0], Gauge(cuda)
        made = [cuda.get("cuArray3DCreate_v2", float_array(*shape)) for _ in range(count)]
        taken = gauge.taken()
        for array in [twin, *made]:
            cuda.call("cuArrayDestroy", array)
        figures[name] = {"twin needs": needed, "each takes": taken // count}
        facts[f"{name}: the twin is right to a page"] = abs(taken / count - needed) <= page
    return {"facts": facts, "figures": figures}


def start_cublas() -> bool:
    for name in ("libcublas.so.13", "libcublas.so.12", "libcublas.so.11"):
        try:
            return bool(ctypes.CDLL(name).cublasCreate_v2(ctypes.byref(ctypes.c_void_p())) == 0)
        except OSError:
            pass
    return False


def overhead() -> Json:
    cuda, figures = Cuda(context=False), {}
    nvml = Nvml(cuda.uuid())
    start = nvml.used()

    def sample(stage: str) -> int:
        free, total = cuda.memory()
        process = nvml.processes().get(os.getpid())
        figures[stage] = {"cuda": total - free, "nvml": nvml.used() - start, "process": process}
        return free

    cuda.enter_primary()
    sample("context")
    kernels = Kernels(cuda)
    sample("module")
    kernels.run("spin", 0)
    before = sample("first launch")
    cuda.call("cuCtxSetLimit", STACK_LIMIT, 8 * KIB)
    at_once = before - sample("8 KiB stacks") > 16 * MIB
    kernels.run("spin", 0)
    sample("launch with those stacks")
    if not cuda.has("vramcapSimRead") and start_cublas():
        sample("cuBLAS")
    return {"facts": {"a raised stack limit takes memory at once": at_once}, "figures": figures}


def managed() -> Json:
    cuda, facts = Cuda(), Json()
    nvml, kernels = Nvml(cuda.uuid()), Kernels(cuda)
    kernels.run("spin", 0)

    def sample() -> dict[str, int]:
        process = nvml.processes().get(os.getpid(), 0)
        return {"cuda": -cuda.free_bytes(), "nvml": nvml.used(), "process": process}

    def note(stage: str) -> None:
        moved = [name for name, value in sample().items() if value - start[name] > BLOCK / 2]
        facts[f"figures that count it {stage}"] = moved

    start = sample()
    pointer = cuda.alloc_managed(BLOCK)
    note("once allocated")
    kernels.run("number", pointer, BLOCK // 4)
    note("after the GPU touches it")
    ctypes.memset(pointer, 1, BLOCK)
    note("after the CPU touches it")
    return {"facts": facts}
