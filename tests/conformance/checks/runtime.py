"""No allocator of the CUDA runtime, static or shared, goes round the cap."""

from pathlib import Path

from ..case import Case, Json, Skipped, expect
from ..machine import Machine
from .judge import BLOCK, CAPPED, LIMIT, MOST_BLOCKS, expect_filled

SOURCE = Path(__file__).with_name("runtime.cu")


def runtime(machine: Machine, linkage: str) -> Json:
    if not machine.nvcc:
        simulated = machine.card["simulated"]
        raise Skipped("the CUDA runtime needs a real GPU" if simulated else "nvcc is not installed")
    program, toolkit = machine.scratch / linkage, Path(machine.nvcc).resolve().parents[1]
    options = [f"-cudart={linkage}", f"-Xlinker=-rpath={toolkit}/lib64:{toolkit}/lib"]
    built = machine.execute([machine.nvcc, "-arch=native", *options, "-o", program, SOURCE])
    expect(built.status == 0, f"nvcc: {built.describe()}")
    run = machine.execute([program, str(BLOCK), str(MOST_BLOCKS)], CAPPED)
    expect(run.status == 0, run.describe())
    missed = [name for name, seen in run.result["seen"].items() if not seen]
    expect(not missed, f"these went round the cap: {', '.join(missed)}")
    shown = run.result["totalGlobalMem"]
    expect(shown == LIMIT, f"totalGlobalMem is {shown}")
    return expect_filled(run) | ({"status": "dry run"} if machine.card["simulated"] else {})


CASES = [Case(f"runtime/{linkage}", runtime, (linkage,)) for linkage in ("static", "shared")]
