"""The kinds of host memory that could stand in for device memory."""

import ctypes
import mmap
from collections.abc import Callable

from ..case import Json
from ..cuda import (
    DESCRIPTOR,
    DEVICE,
    HOST,
    HOST_LOCATIONS,
    HOST_NUMA,
    MIB,
    READ_WRITE,
    Cuda,
    CudaError,
)
from ..kernels import Kernels, copies_match
from .measure import BLOCK, Gauge, outcome

PORTABLE_AND_MAPPED = 3
ATTRIBUTES = {"memory type": 2, "is managed": 8, "device": 9, "can be shared by IPC": 10}
PREFERRED_LOCATION, CPU = 3, -1
REGISTERED = mmap.mmap(-1, BLOCK)


def registered(cuda: Cuda) -> int:
    address = ctypes.addressof(ctypes.c_char.from_buffer(REGISTERED))
    cuda.call("cuMemHostRegister_v2", address, BLOCK, PORTABLE_AND_MAPPED)
    return cuda.get("cuMemHostGetDevicePointer_v2", address, 0)


def pooled(cuda: Cuda, location: int) -> int:
    pool = cuda.create_pool(location)
    cuda.call("cuMemPoolSetAccess", pool, READ_WRITE, 1)
    return cuda.get("cuMemAllocFromPoolAsync", BLOCK, pool, 0)


def managed(cuda: Cuda) -> int:
    pointer = cuda.alloc_managed(BLOCK)
    cuda.call("cuMemAdvise", pointer, BLOCK, PREFERRED_LOCATION, CPU)
    return pointer


KINDS: dict[str, Callable[[Cuda], int]] = {
    "vmm-numa": lambda cuda: cuda.alloc_mapped(BLOCK, HOST_NUMA),
    "vmm-host": lambda cuda: cuda.alloc_mapped(BLOCK, HOST),
    "pinned": lambda cuda: cuda.get("cuMemHostAlloc", BLOCK, PORTABLE_AND_MAPPED),
    "registered": registered,
    "pool-numa": lambda cuda: pooled(cuda, HOST_NUMA),
    "pool-host": lambda cuda: pooled(cuda, HOST),
    "managed": managed,
}


def kernel_figures(kernels: Kernels, pointer: int, size: int) -> Json:
    """Empty on the simulated card, where kernels run nothing."""
    try:
        figures = {
            "checksum matches": kernels.checksum_matches(pointer, size),
            "atomics work": kernels.checksum_matches(pointer, MIB, total=pointer + size - 8),
            "read GB/s": round(size / kernels.seconds_to_read(pointer, size) / 1e9, 1),
        }
    except CudaError as error:
        return {"kernels": str(error)}
    return {} if kernels.cuda.has("vramcapSimRead") else figures


def host_memory(kind: str) -> Json:
    cuda = Cuda()
    kernels = Kernels(cuda)
    kernels.run("spin", 0)
    gauge = Gauge(cuda)
    try:
        pointer = KINDS[kind](cuda)
    except CudaError as error:
        return {"facts": {"available": False}, "figures": {"why not": str(error)}}
    facts = {
        "available": True,
        "blocks of the card that it takes": gauge.blocks(),
        "copies read back": copies_match(cuda, pointer, BLOCK),
        "memset": outcome(lambda: cuda.call("cuMemsetD8_v2", pointer, 1, MIB)),
        "IPC export": cuda.code("cuIpcGetMemHandle", ctypes.create_string_buffer(64), pointer),
        **{name: cuda.pointer_attribute(number, pointer) for name, number in ATTRIBUTES.items()},
    }
    figures = {"card bytes per GiB": gauge.taken() * 4} | kernel_figures(kernels, pointer, BLOCK)
    return {"facts": facts, "figures": figures}


def side_by_side(place: str) -> Json:
    cuda, facts, figures = Cuda(), Json(), {}
    kernels, size = Kernels(cuda), 64 * MIB
    for name, handle_types in (("private", 0), ("exportable", DESCRIPTOR)):
        try:
            parts = [cuda.create(size, at, handle_types) for at in (DEVICE, HOST_LOCATIONS[place])]
            pointer = cuda.map(parts, size)
        except CudaError as error:
            facts[f"{name}: fails in"] = error.function
            continue
        facts[f"{name}: a copy crosses the seam"] = copies_match(cuda, pointer, 2 * size)
        figures[name] = kernel_figures(kernels, pointer, 2 * size)
    return {"facts": facts, "figures": figures}
