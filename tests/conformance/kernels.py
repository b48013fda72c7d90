"""The kernels of `kernels.ptx`. The simulated card accepts them, and runs nothing."""

import ctypes
import statistics
import time
from pathlib import Path
from typing import Any

from .cuda import Cuda

PTX = Path(__file__).with_name("kernels.ptx")
BLOCKS, THREADS = 1024, 256


class Kernels:
    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda
        module = cuda.get("cuModuleLoadData", PTX.read_bytes())
        self.functions = {
            name: cuda.get("cuModuleGetFunction", module, name.encode())
            for name in ("number", "checksum", "spin")
        }
        self.total = cuda.alloc(8)

    def launch_arguments(
        self, name: str, values: list[int], stream: int = 0, blocks: int = 1, threads: int = 1
    ) -> tuple[Any, ...]:
        pointers = [ctypes.pointer(ctypes.c_uint64(value)) for value in values]
        parameters = (ctypes.POINTER(ctypes.c_uint64) * len(values))(*pointers)
        return self.functions[name], blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0

    def run(self, name: str, *values: int) -> None:
        arguments = self.launch_arguments(name, list(values), blocks=BLOCKS, threads=THREADS)
        self.cuda.call("cuLaunchKernel", *arguments)
        self.cuda.synchronize()

    def spin(self, milliseconds: int, stream: int = 0) -> None:
        arguments = self.launch_arguments("spin", [milliseconds * 1_000_000], stream)
        self.cuda.call("cuLaunchKernel", *arguments)

    def checksum_matches(self, pointer: int, size: int, total: int | None = None) -> bool:
        """One kernel numbers every word, and another adds them up in `total`, with atomics."""
        total, words = total or self.total, size // 4
        self.cuda.write(total, bytes(8))
        self.run("number", pointer, words)
        self.run("checksum", pointer, words, total)
        expected = (words - 1) * words * (words + 1) // 3 % (1 << 64)
        return int.from_bytes(self.cuda.read(total, 8), "little") == expected

    def seconds_to_read(self, pointer: int, size: int) -> float:
        times = []
        for _ in range(7):
            start = time.perf_counter()
            self.run("checksum", pointer, size // 4, self.total)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def copies_match(cuda: Cuda, pointer: int, size: int) -> bool:
    """Copies across every page boundary, and so across any seam."""
    marks = {
        offset - 8: offset.to_bytes(8, "little") * 2
        for offset in range(cuda.page(), size, cuda.page())
    }
    for offset, mark in marks.items():
        cuda.write(pointer + offset, mark)
    return all(cuda.read(pointer + offset, 16) == mark for offset, mark in marks.items())
