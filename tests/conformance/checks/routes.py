"""The cap holds however a program reaches the driver."""

import ctypes
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..case import Case, Json, expect
from ..cuda import OUT_OF_MEMORY, Cuda, OutOfMemory, as_arguments
from ..machine import Machine
from ..nvml import Nvml
from .judge import BLOCK, CAPPED, LIMIT, expect_filled, fill

Find = Callable[[str, int], Any]
"""From an exported name and the version that introduced it, to the function."""


def by_handle(library: ctypes.CDLL) -> Find:
    return lambda name, _: getattr(library, name)


def global_scope(_: Cuda) -> Find:
    """Finds what a linked program would bind to."""
    ctypes.CDLL("libcuda.so.1", os.RTLD_GLOBAL)
    return by_handle(ctypes.CDLL(None))


def absolute_path(_: Cuda) -> Find:
    maps = Path("/proc/self/maps").read_text().splitlines()
    mapped = (line.split(maxsplit=5)[-1] for line in maps)
    paths = {path for path in mapped if Path(path).name.startswith("libcuda.so")}
    return by_handle(ctypes.CDLL(min(paths, key=len)))


def by_lookup(lookup: Any, flags: int = 0) -> Find:
    def find(name: str, version: int) -> Any:
        address, text = ctypes.c_uint64(), name.removesuffix("_v2").encode()
        # The first version of the lookup ignores the last argument.
        lookup(text, ctypes.byref(address), *as_arguments((version, flags, 0)))
        expect(address.value, f"the lookup did not find {name}")
        return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)

    return find


ROUTES: dict[str, Callable[[Cuda], Find]] = {
    "global-scope": global_scope,
    "dlsym": lambda cuda: by_handle(cuda.library),
    "absolute-path": absolute_path,
    "lookup-v1": lambda cuda: by_lookup(cuda.library.cuGetProcAddress),
    "lookup-v2": lambda cuda: by_lookup(cuda.library.cuGetProcAddress_v2),
    "lookup-of-lookup": lambda cuda: by_lookup(
        by_lookup(cuda.library.cuGetProcAddress_v2)("cuGetProcAddress_v2", 12000)
    ),
    "per-thread-stream": lambda cuda: by_lookup(cuda.library.cuGetProcAddress_v2, flags=2),
}


def fill_by_route(route: str) -> Json:
    cuda, output = Cuda(), ctypes.c_uint64()
    find = ROUTES[route](cuda)
    plain = route != "per-thread-stream"
    allocate = find("cuMemAlloc_v2", 3020) if plain else find("cuMemAllocAsync", 11020)

    def take() -> None:
        code = allocate(ctypes.byref(output), *as_arguments((BLOCK, 0)))
        if code == OUT_OF_MEMORY:
            raise OutOfMemory(route, code)
        expect(code == 0, f"the allocation gave {code}")

    blocks = fill(take, OutOfMemory)
    find("cuDeviceTotalMem_v2", 3020)(ctypes.byref(output), 0)
    return {"blocks": len(blocks), "total": output.value}


def route(machine: Machine, name: str) -> Json:
    return expect_filled(machine.job(fill_by_route, name, flags=CAPPED))


def read_both() -> Json:
    cuda = Cuda()
    cuda.alloc(BLOCK)
    return {"cuda": cuda.memory(), "nvml": Nvml(cuda.uuid()).memory()}


def nvml_agrees(machine: Machine) -> Json:
    seen = machine.job(read_both, flags=CAPPED).result
    free, total = seen["cuda"]
    expect(total == LIMIT, f"the driver showed {total} bytes")
    expected = {"total": total, "reserved": 0, "free": free, "used": total - free}
    expect(seen["nvml"] == expected, f"NVML and the driver disagree: {seen}")
    return {"figures": seen}


def doctor(machine: Machine) -> Json:
    """It has the routes that need compiled code: a linked program, and plugins."""
    run = machine.execute([machine.vramcap, "doctor", "--json", "--spill", "1GiB"])
    expect("{" in run.output, run.describe())
    findings, _ = json.JSONDecoder().raw_decode(run.output, run.output.index("{"))
    expect(run.status == 0, f"it found problems: {findings['problems']}")
    return {"figures": {entry["route"]: entry["status"] for entry in findings["routes"]}}


CASES = [
    *(Case(f"route/{name}", route, (name,)) for name in ROUTES),
    Case("route/nvml", nvml_agrees),
    Case("route/doctor", doctor),
]
