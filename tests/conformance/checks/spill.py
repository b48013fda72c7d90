"""A block that is partly in host memory behaves as one, and what that costs."""

from ..case import Case, Json, Skipped, expect
from ..child import hold
from ..cuda import GIB, MIB, Cuda
from ..kernels import Kernels, copies_match
from ..machine import Machine, Run
from .judge import SPILLING, expect_under_limit

NO_KERNELS = "kernels run nothing on the simulated card"
PERCENTS = [0, 5, 25, 50]


def use_spilled_block(mapped: bool, size: int, percent: int) -> Json:
    """Leaves room for all but `percent` of a block, and then asks for the whole."""
    cuda = Cuda()
    kernels = Kernels(cuda)
    kernels.checksum_matches(cuda.alloc(MIB), MIB)  # Whatever a first launch takes, it takes now.
    if percent:
        room = size * (100 - percent) // 100
        cuda.alloc((cuda.free_bytes() - room) // cuda.page() * cuda.page())
    hold()
    pointer = cuda.alloc_mapped(size) if mapped else cuda.alloc(size)
    hold()
    return {
        "copies match": copies_match(cuda, pointer, size),
        "checksum matches": kernels.checksum_matches(pointer, size),
        "memory type": cuda.pointer_attribute(2, pointer + size - 1),
        "seconds to read": kernels.seconds_to_read(pointer, size),
    }


def can_split(machine: Machine) -> bool:
    return bool(machine.card["simulator"]["HOST_VMM"] != "off")


def require_split(machine: Machine) -> None:
    if not can_split(machine):
        raise Skipped("this driver has no host-located virtual memory")


def spilled_run(machine: Machine, mapped: bool, size: int, percent: int) -> tuple[Run, float]:
    """Also gives the percentage of the block that NVML does not find on the card."""
    run = machine.job(use_spilled_block, mapped, size, percent, flags=SPILLING)
    expect_under_limit(run)
    spilled = 100 * (1 - (run.held[1] - run.held[0]) / size)
    planned = percent if can_split(machine) else 100
    error = abs(spilled - planned) / 100 * size
    expect(error <= 16 * MIB, f"{spilled:.0f}% is off the card, not {planned}%")
    expect(run.result["copies match"], "a copy did not read back")
    expect(run.result["memory type"] == 2, "the block's end is not called device memory")
    expect(run.result["checksum matches"] or machine.card["simulated"], "the checksum is wrong")
    return run, round(spilled, 1)


def seam(machine: Machine, mapped: bool) -> Json:
    if mapped:
        require_split(machine)
    _, spilled = spilled_run(machine, mapped, 256 * MIB, 50)
    note = {"note": f"copies only: {NO_KERNELS}"} if machine.card["simulated"] else {}
    return {"figures": {"percent spilled": spilled}} | note


def slowdown(machine: Machine) -> Json:
    require_split(machine)
    figures = {}
    for percent in PERCENTS:
        run, spilled = spilled_run(machine, False, GIB, percent)
        figures[f"{percent}%"] = {"spilled": spilled, "seconds": run.result["seconds to read"]}
    for entry in figures.values():
        entry["slowdown"] = round(entry["seconds"] / figures["0%"]["seconds"], 2)
    if machine.card["simulated"]:
        return {"status": "dry run", "note": f"no timings: {NO_KERNELS}"}
    return {"figures": figures}


CASES = [
    Case("spill/seam-plain", seam, (False,)),
    Case("spill/seam-mapped", seam, (True,)),
    Case("spill/slowdown", slowdown),
]
