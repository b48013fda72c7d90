"""What NVML's figures cost to read, and how far they agree with each other and with the driver's."""

import os
import statistics
import subprocess
import threading
import time
from collections.abc import Callable

from ..case import Json, expect
from ..child import HOLD, RESULT, hold
from ..cuda import MIB, Cuda
from ..kernels import Kernels
from ..machine import Machine
from ..nvml import Nvml
from .measure import BLOCK

SAME = 4 * MIB
"""Figures that are this close count as equal."""


def microseconds(action: Callable[[], object], summary: Callable[[list[int]], float]) -> float:
    times, end = list[int](), time.monotonic() + 0.2
    while time.monotonic() < end or len(times) < 21:
        start = time.perf_counter_ns()
        action()
        times.append(time.perf_counter_ns() - start)
    return round(summary(times) / 1000, 1)


def read_lists(uuid: str) -> Json:
    nvml = Nvml(uuid)

    def read() -> None:
        while True:
            nvml.processes()

    threading.Thread(target=read, daemon=True).start()
    hold()
    return {}


def query_times() -> Json:
    cuda = Cuda()
    nvml = Nvml(cuda.uuid())
    others: dict[str, Callable[[], object]] = {
        "NVML's free": nvml.memory,
        "the driver's free": cuda.memory,
        "allocate and free": lambda: cuda.free(cuda.alloc(2 * MIB)),
    }
    every = others | {"list": nvml.processes}
    alone = {name: microseconds(it, statistics.median) for name, it in every.items()}
    command, pipe = Machine.call(read_lists, cuda.uuid()), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as reader:
        expect(reader.stdout and HOLD in reader.stdout.readline(), "the reader did not start")
        beside = {name: microseconds(it, statistics.fmean) for name, it in others.items()}
        reader.kill()
    is_slow = alone["list"] > 10 * alone["NVML's free"]
    return {
        "facts": {"the list of processes takes over ten times as long as free": is_slow},
        "figures": {"median microseconds": alone, "mean, while another reads the list": beside},
    }


def free_follows_processes() -> Json:
    """vramcap reads the list only when the card's free figure has moved, so this must hold."""
    cuda, facts, figures = Cuda(), Json(), Json()
    nvml = Nvml(cuda.uuid())

    def sample() -> tuple[int, int | None]:
        # In a container our PID may be another, so this takes every process on the idle card.
        return nvml.used(), sum(nvml.processes().values()) or None

    last = sample()

    def note(stage: str) -> None:
        nonlocal last
        before, last = last, sample()
        card = last[0] - before[0]
        listed = last[1] - before[1] if last[1] and before[1] else None
        facts[f"{stage}: free moves as the list does"] = None if listed is None else card == listed
        figures[stage] = {"card": card, "list": listed}

    block = cuda.alloc(BLOCK)
    note("a block")
    cuda.free(block)
    note("its free")
    cuda.alloc(1)
    note("a small block")
    cuda.alloc_mapped(BLOCK)
    note("a mapping")
    pooled = cuda.alloc_async(BLOCK)
    note("a pool's growth")
    cuda.free_async(pooled)
    cuda.synchronize()
    note("its shrinking")
    kernels = Kernels(cuda)
    note("a module")
    kernels.spin(0)
    note("a first launch")
    cuda.synchronize()
    figures["values of free in 100 idle reads"] = len({nvml.used() for _ in range(100)})
    return {"facts": facts, "figures": figures}


def first_launch() -> Json:
    """Where NVML has no figure for a process, this is known only from the card's free figure."""
    cuda, facts, figures = Cuda(), Json(), Json()
    nvml = Nvml(cuda.uuid())
    for context in ("first context", "second context"):
        kernels = Kernels(cuda)
        used, free = nvml.used(), cuda.free_bytes()
        kernels.spin(0)
        at_once = nvml.used() - used
        cuda.synchronize()
        first, by_driver = nvml.used() - used, free - cuda.free_bytes()
        kernels.run("number", kernels.total, 1)
        later = nvml.used() - used - first
        facts[f"{context}: its first launch takes memory"] = first > SAME
        facts[f"{context}: NVML shows that when the launch returns"] = first - at_once <= SAME
        figures[context] = {"nvml": first, "cuda": by_driver, "another kernel's first": later}
        cuda.get("cuCtxCreate_v2", 0, 0)
    return {"facts": facts, "figures": figures}


def two_free_figures() -> Json:
    """On WSL either of them may miss some of what Windows holds."""
    cuda = Cuda(context=False)
    nvml = Nvml(cuda.uuid())
    figures: Json = {"nvml, with no context": nvml.memory()["free"]}
    cuda.enter_primary()
    figures |= {"nvml": nvml.memory()["free"], "cuda": cuda.free_bytes()}
    gap = figures["cuda"] - figures["nvml"]
    word = "the same" if abs(gap) <= SAME else "higher" if gap > 0 else "lower"
    return {"facts": {"the driver's free figure, against NVML's": word}, "figures": figures}


def first_visible() -> Json:
    return {"uuid": Cuda(context=False).uuid()}


def device_numbers() -> Json:
    """`--gpus` gives cards by NVML's numbers, which are the ones that `nvidia-smi` shows."""
    uuids = Nvml(Cuda(context=False).uuid()).every_uuid()

    def agree(order: str) -> bool:
        def finds(index: int) -> bool:
            variables = {"CUDA_DEVICE_ORDER": order, "CUDA_VISIBLE_DEVICES": str(index)}
            command = Machine.call(first_visible)
            child = subprocess.run(
                command, env=os.environ | variables, capture_output=True, text=True, check=False
            )
            return uuids[index] in child.stdout.partition(RESULT)[2]

        return all(map(finds, range(len(uuids))))

    return {
        "facts": {"in the order of the bus, CUDA's numbers are NVML's": agree("PCI_BUS_ID")},
        "figures": {"cards": len(uuids), "in the default order too": agree("FASTEST_FIRST")},
    }
