"""Machines whose GPU shares their memory: what we believe of them, and vramcap there."""

import os
from collections.abc import Callable
from pathlib import Path

from .case import Case, Json, Skipped, expect
from .checks.judge import CAPPED, LIMIT, MOST_BLOCKS, fill
from .cuda import GIB, HOST_NUMA, MIB, Cuda, OutOfMemory
from .machine import Machine
from .nvml import Nvml, NvmlError

SIZE = GIB
NOISE = SIZE // 4
"""The machine's other programs move its figures too."""
LEFT_AVAILABLE = 16 * GIB
SAFE = (
    *("unified/", "route/", "limit/", "runtime/", "driver/lookup"),
    *(f"framework/pytorch-{it}" for it in ("default", "expandable", "async", "graphs")),
)
NEED_NVMLS_FIGURES = "route/nvml", "limit/headroom", "limit/after-managed"
KINDS: dict[str, Callable[[Cuda, int], int]] = {
    "plain": lambda cuda, size: cuda.alloc(size),
    "pinned": lambda cuda, size: cuda.get("cuMemHostAlloc", size, 0),
    "host-located": lambda cuda, size: cuda.create(size, HOST_NUMA),
}


def reason_to_skip(name: str, card: Json) -> str | None:
    if not card["integrated"]:
        return "the card has memory of its own" if name.startswith("unified/") else None
    if not name.startswith(SAFE) or name in NEED_NVMLS_FIGURES:
        return "it needs a card with memory of its own, and filling this one could hang the machine"
    return None


def meminfo(name: str) -> int:
    rows = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return next(int(row[1]) << 10 for row in rows if row[0] == f"{name}:")


def in_cgroup() -> int | None:
    try:
        own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
        return int(Path("/sys/fs/cgroup", own, "memory.current").read_text())
    except (OSError, ValueError):
        return None


def figures() -> Json:
    cuda = Cuda()
    nvml, (free, total) = Nvml(cuda.uuid()), cuda.memory()
    kernel = {name: meminfo(name) for name in ("MemTotal", "MemFree", "MemAvailable")}
    try:
        by_nvml = nvml.memory()
    except NvmlError:
        by_nvml = None
    beliefs = {
        "CUDA's total is MemTotal": abs(total - kernel["MemTotal"]) < NOISE,
        "CUDA's free figure is MemFree": abs(free - kernel["MemFree"]) < NOISE,
        "NVML has no figures for the card": by_nvml is None,
        "NVML has a figure for this process": os.getpid() in nvml.processes(),
    }
    seen = {"free": free, "total": total, "nvml": by_nvml, "page": os.sysconf("SC_PAGE_SIZE")}
    return {"beliefs": beliefs, "figures": kernel | seen}


def taking(kind: str) -> Json:
    cuda = Cuda()
    nvml = Nvml(cuda.uuid())

    def read() -> list[int]:
        return [-meminfo("MemAvailable"), nvml.processes().get(os.getpid(), 0), in_cgroup() or 0]

    before = read()
    KINDS[kind](cuda, SIZE)
    taken, listed, counted = (after - it for after, it in zip(read(), before, strict=True))
    beliefs = {
        "MemAvailable falls by it at once": abs(taken - SIZE) < NOISE,
        "NVML counts only device memory for the process": (listed > NOISE) == (kind == "plain"),
    }
    if kind == "plain" and in_cgroup() is not None:
        beliefs["the cgroup does not count it"] = counted < NOISE
    return {"beliefs": beliefs, "figures": {"taken": taken, "nvml": listed, "cgroup": counted}}


def past_the_page_cache() -> Json:
    cuda = Cuda()
    size, available = cuda.free_bytes() + SIZE, meminfo("MemAvailable")
    if size + LEFT_AVAILABLE > available:
        raise Skipped("the page cache holds too little: read a file of 20 GiB or more first")
    try:
        is_granted = bool(cuda.alloc(size))
    except OutOfMemory:
        is_granted = False
    beliefs = {"the page cache gives way to a block that is larger than what is free": is_granted}
    return {"beliefs": beliefs, "figures": {"size": size, "available": available}}


def believed(machine: Machine, job: Callable[..., Json], *arguments: str) -> Json:
    result = machine.job(job, *arguments).result
    wrong = [belief for belief, holds in result["beliefs"].items() if not holds]
    note = {"status": "failed", "note": f"it is not so that {'; '.join(wrong)}"}
    return result | (note if wrong else {})


def fill_with(kind: str) -> Json:
    before, cuda = meminfo("MemAvailable"), Cuda()
    blocks = fill(lambda: KINDS[kind](cuda, 64 * MIB), OutOfMemory)
    return {"blocks": len(blocks), "taken": before - meminfo("MemAvailable")}


def stops_at_the_limit(machine: Machine, kind: str, flags: str = CAPPED) -> Json:
    result = machine.job(fill_with, kind, flags=flags).result
    expect(result["blocks"] < MOST_BLOCKS, "nothing was refused")
    taken = result["taken"]
    expect(abs(taken - LIMIT) < NOISE, f"MemAvailable fell by {taken // MIB} MiB")
    return {"figures": result}


def available() -> Json:
    return {"bytes": meminfo("MemAvailable")}


def headroom(machine: Machine) -> Json:
    """Keeps all but a little available, so that the machine is safe if the headroom fails."""
    kept = machine.job(available).result["bytes"] - LIMIT
    return stops_at_the_limit(machine, "plain", f"--headroom {kept}")


CASES = [
    Case("unified/figures", believed, (figures,)),
    *(Case(f"unified/taking-{kind}", believed, (taking, kind)) for kind in KINDS),
    Case("unified/page-cache", believed, (past_the_page_cache,)),
    Case("unified/limit-pinned", stops_at_the_limit, ("pinned",)),
    Case("unified/headroom", headroom),
]
