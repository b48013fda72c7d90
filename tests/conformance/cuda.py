"""The driver, through ctypes. Integers are passed as 64 bits, which suits every width on x86-64."""

import ctypes
import struct
from typing import Any
from uuid import UUID

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
OUT_OF_MEMORY, NOT_FOUND = 2, 500
DEVICE, HOST, HOST_NUMA = 1, 2, 3
HOST_LOCATIONS = {"numa": HOST_NUMA, "host": HOST}
DESCRIPTOR = 1
DEFERRED_MAPPING = 0x80
POOL_RELEASE_THRESHOLD, POOL_RESERVED, GRAPH_RESERVED = 4, 5, 2
LIBRARY = "libcuda.so.1"


class CudaError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} gave {code}")
        self.function, self.code = function, code


class OutOfMemory(CudaError):
    pass


def as_arguments(values: tuple[Any, ...]) -> list[Any]:
    return [ctypes.c_uint64(value) if isinstance(value, int) else value for value in values]


def properties(location: int = DEVICE, handle_types: int = 0, device: int = 0) -> bytes:
    """A `CUmemAllocationProp`. On the host, `device` is the NUMA node."""
    return struct.pack("<4i16x", 1, handle_types, location, device)


def pool_properties(location: int = DEVICE, handle_types: int = 0, device: int = 0) -> bytes:
    """A `CUmemPoolProps`."""
    return properties(location, handle_types, device).ljust(88, b"\0")


def access(device: int = 0) -> bytes:
    """A `CUmemAccessDesc` that lets the device read and write."""
    return struct.pack("<3i", DEVICE, device, 3)


READ_WRITE = access()


def float_array(
    width: int, height: int, depth: int = 0, channels: int = 1, flags: int = 0
) -> bytes:
    """A `CUDA_ARRAY3D_DESCRIPTOR`."""
    return struct.pack("<3Q3I4x", width, height, depth, 0x20, channels, flags)


class Cuda:
    """Device 0, with its primary context current unless `context` is false."""

    def __init__(self, context: bool = True) -> None:
        self.library = ctypes.CDLL(LIBRARY)
        self.call("cuInit", 0)
        self.context = self.enter_primary() if context else 0

    def has(self, function: str) -> bool:
        return hasattr(self.library, function)

    def code(self, function: str, *arguments: Any) -> int:
        if not self.has(function):
            return NOT_FOUND
        return int(getattr(self.library, function)(*as_arguments(arguments)))

    def call(self, function: str, *arguments: Any) -> None:
        if code := self.code(function, *arguments):
            raise (OutOfMemory if code == OUT_OF_MEMORY else CudaError)(function, code)

    def get(self, function: str, *arguments: Any, at: int = 0) -> int:
        """Calls with an output inserted as argument number `at`, and returns that."""
        output = ctypes.c_uint64()
        self.call(function, *arguments[:at], ctypes.byref(output), *arguments[at:])
        return output.value

    def enter_primary(self) -> int:
        context = self.get("cuDevicePrimaryCtxRetain", 0)
        self.call("cuCtxSetCurrent", context)
        return context

    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", raw, 0)
        return str(UUID(bytes=raw.raw))

    def memory(self) -> tuple[int, int]:
        free = ctypes.c_uint64()
        total = self.get("cuMemGetInfo_v2", ctypes.byref(free), at=1)
        return free.value, total

    def free_bytes(self) -> int:
        return self.memory()[0]

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def stream(self) -> int:
        """A new non-blocking stream."""
        return self.get("cuStreamCreate", 1)

    def alloc(self, size: int) -> int:
        return self.get("cuMemAlloc_v2", size)

    def free(self, pointer: int) -> None:
        self.call("cuMemFree_v2", pointer)

    def alloc_managed(self, size: int) -> int:
        """Oversubscribed managed memory can hang a machine, so this never asks for it."""
        if size > self.free_bytes():
            raise ValueError(f"{size} bytes of managed memory is more than is free")
        return self.get("cuMemAllocManaged", size, 1)

    def alloc_async(self, size: int, stream: int = 0) -> int:
        return self.get("cuMemAllocAsync", size, stream)

    def free_async(self, pointer: int, stream: int = 0) -> None:
        self.call("cuMemFreeAsync", pointer, stream)

    def write(self, pointer: int, contents: bytes) -> None:
        self.call("cuMemcpyHtoD_v2", pointer, contents, len(contents))

    def read(self, pointer: int, size: int) -> bytes:
        contents = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", contents, pointer, size)
        return contents.raw

    def pointer_attribute(self, attribute: int, pointer: int) -> int | None:
        try:
            return self.get("cuPointerGetAttribute", attribute, pointer)
        except CudaError:
            return None

    def page(self, location: int = DEVICE) -> int:
        return self.get("cuMemGetAllocationGranularity", properties(location), 0)

    def create(self, size: int, location: int = DEVICE, handle_types: int = 0) -> int:
        return self.get("cuMemCreate", size, properties(location, handle_types), 0)

    def map(self, handles: list[int], size: int) -> int:
        """Maps handles of `size` bytes each side by side, with one grant of access."""
        base = self.get("cuMemAddressReserve", size * len(handles), 0, 0, 0)
        for index, handle in enumerate(handles):
            self.call("cuMemMap", base + index * size, size, 0, handle, 0)
        self.call("cuMemSetAccess", base, size * len(handles), READ_WRITE, 1)
        return base

    def alloc_mapped(self, size: int, location: int = DEVICE) -> int:
        """Memory that only its mapping keeps alive, as llama.cpp makes it."""
        handle = self.create(size, location)
        pointer = self.map([handle], size)
        self.call("cuMemRelease", handle)
        return pointer

    def create_pool(self, location: int = DEVICE) -> int:
        return self.get("cuMemPoolCreate", pool_properties(location))

    def hoarding_pool(self) -> int:
        """The default pool, told to keep its idle memory."""
        pool = self.get("cuDeviceGetDefaultMemPool", 0)
        self.call("cuMemPoolSetAttribute", pool, POOL_RELEASE_THRESHOLD, b"\xff" * 8)
        return pool

    def pool_reserved(self, pool: int) -> int:
        return self.get("cuMemPoolGetAttribute", pool, POOL_RESERVED, at=2)

    def graph_reserved(self) -> int:
        return self.get("cuDeviceGetGraphMemAttribute", 0, GRAPH_RESERVED, at=2)

    def capture_scratch(self, size: int, stream: int) -> int:
        """A graph that allocates `size` bytes and frees them."""
        self.call("cuStreamBeginCapture_v2", stream, 0)
        self.free_async(self.alloc_async(size, stream), stream)
        return self.get("cuStreamEndCapture", stream, at=1)

    def instantiate(self, graph: int) -> int:
        return self.get("cuGraphInstantiateWithFlags", graph, 0)
