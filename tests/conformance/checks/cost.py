"""What the preload adds to a call and to a training step. Measured, not judged."""

import ctypes
import statistics
from collections.abc import Callable

from ..case import Case, Json
from ..cuda import MIB, Cuda, as_arguments, properties
from ..kernels import Kernels
from ..machine import Machine, Run
from .framework_jobs import train_torch
from .judge import CAPPED
from .timing import nanoseconds_each


def time_calls() -> Json:
    cuda = Cuda()
    library, stream, kernels = cuda.library, ctypes.c_uint64(cuda.stream()), Kernels(cuda)
    cuda.hoarding_pool()
    block, spare = ctypes.c_uint64(), ctypes.byref(ctypes.c_uint64())
    out, size, on_device = ctypes.byref(block), ctypes.c_uint64(2 * MIB), properties()
    page, no_flags = as_arguments((cuda.page(), 0))
    launch = as_arguments(kernels.launch_arguments("spin", [0], stream.value))
    calls: dict[str, Callable[[], int]] = {
        "allocate and free": lambda: (
            library.cuMemAlloc_v2(out, size) or library.cuMemFree_v2(block)
        ),
        "async allocate and free": lambda: (
            library.cuMemAllocAsync(out, size, stream) or library.cuMemFreeAsync(block, stream)
        ),
        "create and release": lambda: (
            library.cuMemCreate(out, page, on_device, no_flags) or library.cuMemRelease(block)
        ),
        "cuMemGetInfo": lambda: library.cuMemGetInfo_v2(spare, spare),
        "launch": lambda: library.cuLaunchKernel(*launch),
    }
    times = {}
    for name, call in calls.items():
        times[name] = nanoseconds_each(call)
        if code := call():
            raise RuntimeError(f"{name} gave {code}, so its time means nothing")
        cuda.synchronize()
    return times


def summary(samples: list[float]) -> Json:
    low, median, high = (round(value) for value in statistics.quantiles(samples))
    return {"median ns": median, "quartiles": [low, high]}


def side_by_side(run: Callable[[str | None], Run]) -> Json:
    """In the order without, with, with, without, so that a drift falls on both."""
    first, second, third, fourth = (run(flags).result for flags in (None, CAPPED, CAPPED, None))
    figures = {}
    for name in first:
        alone, capped = summary(first[name] + fourth[name]), summary(second[name] + third[name])
        added = capped["median ns"] - alone["median ns"]
        figures[name] = {"without": alone, "with": capped, "added ns": added}
    return {"status": "measured", "figures": figures}


def driver_calls(machine: Machine) -> Json:
    return side_by_side(lambda flags: machine.job(time_calls, flags=flags))


def training_step(machine: Machine) -> Json:
    return side_by_side(lambda flags: machine.job(train_torch, flags=flags))


CASES = [Case("cost/driver-calls", driver_calls), Case("cost/pytorch-step", training_step)]
