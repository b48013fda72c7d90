"""What differs in a container, under MPS and on WSL."""

import ctypes
import os
from collections.abc import Callable

from ..case import Json
from ..cuda import GIB, MIB, READ_WRITE, Cuda, OutOfMemory
from ..nvml import Nvml
from .measure import BLOCK, outcome

LOOKUPS = {
    "cuMemAlloc_v2": ("cuMemAlloc", 3020, 0),
    "cuMemGetInfo_v2": ("cuMemGetInfo", 3020, 0),
    "cuMemCreate": ("cuMemCreate", 10020, 0),
    "cuMemAllocAsync_ptsz": ("cuMemAllocAsync", 11020, 2),
    "cuDevicePrimaryCtxRelease": ("cuDevicePrimaryCtxRelease", 7000, 0),
}


def processes() -> Json:
    cuda = Cuda()
    nvml = Nvml(cuda.uuid())
    before = nvml.processes()
    cuda.alloc(BLOCK)
    after, memory, (free, total) = nvml.processes(), nvml.memory(), cuda.memory()
    grown = [pid for pid in after if round((after[pid] - before.get(pid, 0)) / BLOCK) == 1]
    unreserved = memory["total"] - memory["reserved"]
    facts = {
        "a process's figure follows an allocation": bool(grown),
        "that process has our pid": os.getpid() in grown,
        "CUDA's total is NVML's less its reserve": abs(unreserved - total) <= 2 * MIB,
    }
    return {"facts": facts, "figures": {"nvml": memory, "cuda": {"total": total, "free": free}}}


def lookup() -> Json:
    cuda, facts = Cuda(context=False), {}
    for export, (name, version, flags) in LOOKUPS.items():
        found = cuda.get("cuGetProcAddress", name.encode(), version, flags, at=1)
        exported = ctypes.cast(getattr(cuda.library, export), ctypes.c_void_p).value
        facts[f"{export} is found at its exported address"] = found == exported
    return {"facts": facts}


def ceilings() -> Json:
    cuda, pinned = Cuda(), list[int]()
    most = min(2 * GIB, os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
    try:
        while len(pinned) * 64 * MIB < most:
            pinned.append(cuda.get("cuMemHostAlloc", 64 * MIB, 3))
    except OutOfMemory:
        pass
    for pointer in pinned:
        cuda.call("cuMemFreeHost", pointer)
    too_much = cuda.free_bytes() // BLOCK * BLOCK + 2 * BLOCK
    facts = {
        "a handle larger than what is free": outcome(
            lambda: cuda.call("cuMemRelease", cuda.create(too_much))
        ),
        "a plain block larger than what is free": outcome(lambda: cuda.alloc(too_much)),
    }
    figures = {
        "pinned bytes granted": len(pinned) * 64 * MIB,
        "pinned bytes tried": most,
        "free afterwards": cuda.free_bytes(),
    }
    return {"facts": facts, "figures": figures}


def running_out() -> Json:
    """Which call fails when mappings fill the card, and with which code."""
    cuda, mapped = Cuda(), list[int]()
    free, total = cuda.memory()

    def fill(allocate: Callable[[int], int], made: list[int]) -> str:
        """WSL may never refuse, so this stops a little past the card's size."""

        def take() -> None:
            while len(made) <= total // BLOCK:
                made.append(allocate(BLOCK))

        return outcome(take)

    address = cuda.get("cuMemAddressReserve", BLOCK, 0, 0, 0)
    cuda.call("cuMemMap", address, BLOCK, 0, cuda.create(BLOCK), 0)
    facts = {"mappings that fill the card": fill(cuda.alloc_mapped, mapped)}
    figures = {"free": free, "mapped": (len(mapped) + 1) * BLOCK}
    fill(cuda.alloc, list(mapped))
    facts["access to an earlier mapping, once plain blocks have taken all they can"] = outcome(
        lambda: cuda.call("cuMemSetAccess", address, BLOCK, READ_WRITE, 1)
    )
    return {"facts": facts, "figures": figures}
