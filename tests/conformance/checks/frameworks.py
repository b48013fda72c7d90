"""PyTorch, JAX and CuPy under a limit, where they are installed."""

from collections.abc import Callable

from ..case import Case, Json, Skipped, expect
from ..machine import Machine
from . import framework_jobs as jobs
from .judge import CAPPED, LIMIT, SPILLING, expect_filled, expect_under_limit
from .spill import require_split

ALLOCATORS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
# JAX keeps to three quarters of the total that it is shown.
JAX_LEAST = LIMIT * 6 // 10
NO_SUMS = "kernels compute nothing here, so no result was checked"


def require_gpu(machine: Machine, framework: str) -> None:
    """For a framework that is not known to run on the simulated card."""
    if machine.card["simulated"] and not machine.dry_run:
        raise Skipped(f"{framework} needs a real GPU; try --dry-run")


def labelled(machine: Machine, entry: Json) -> Json:
    return {"status": "dry run", "note": "with a stand-in"} if machine.dry_run else entry


def pytorch(machine: Machine, allocator: str, job: Callable[..., Json] = jobs.fill_torch) -> Json:
    variables = {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
    computes = not machine.card["simulated"]
    run = machine.job(job, computes, flags=CAPPED, variables=variables)
    backend = run.result["backend"]
    expect((backend == "cudaMallocAsync") == (allocator == "async"), f"the backend is {backend}")
    return expect_filled(run) | ({} if computes else {"note": NO_SUMS})


def jax(machine: Machine) -> Json:
    require_gpu(machine, "JAX")
    run = machine.job(jobs.fill_jax, machine.dry_run, flags=CAPPED)
    return labelled(machine, expect_filled(run, JAX_LEAST))


def cupy(machine: Machine) -> Json:
    require_gpu(machine, "CuPy")
    run = machine.job(jobs.fill_cupy, machine.dry_run, flags=CAPPED)
    return labelled(machine, expect_filled(run))


def pytorch_spill(machine: Machine) -> Json:
    require_split(machine)
    alone = machine.job(jobs.infer_torch)
    expect(alone.peak > LIMIT, "the model is no larger than the limit")
    spilled = machine.job(jobs.infer_torch, flags=SPILLING)
    figures = expect_under_limit(spilled) | {"nvml peak without vramcap": alone.peak}
    if machine.card["simulated"]:
        return {"figures": figures, "note": NO_SUMS}
    expect(spilled.result["output"] == alone.result["output"], "the output changed")
    figures["slowdown"] = round(spilled.result["seconds"] / alone.result["seconds"], 2)
    return {"figures": figures}


CASES = [
    *(Case(f"framework/pytorch-{name}", pytorch, (name,)) for name in ALLOCATORS),
    Case("framework/pytorch-graphs", pytorch, ("default", jobs.fill_torch_around_graph)),
    Case("framework/pytorch-spill", pytorch_spill),
    Case("framework/jax", jax),
    Case("framework/cupy", cupy),
]
