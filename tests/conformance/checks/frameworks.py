"""PyTorch, JAX and CuPy under a limit, where they are installed."""

from collections.abc import Callable
from typing import Any

from ..case import Case, Json, Skipped, expect
from ..machine import Machine, Run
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


def run_job(machine: Machine, job: Callable[..., Json], **options: Any) -> Run:
    if machine.card["simulated"] and not machine.dry_run:
        raise Skipped("frameworks need a real GPU; try --dry-run")
    return machine.job(job, machine.dry_run, **options)


def labelled(machine: Machine, entry: Json) -> Json:
    return {"status": "dry run", "note": "with a stand-in"} if machine.dry_run else entry


def pytorch(machine: Machine, allocator: str, job: Callable[..., Json] = jobs.fill_torch) -> Json:
    variables = {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
    run = run_job(machine, job, flags=CAPPED, variables=variables)
    backend = run.result["backend"]
    expect((backend == "cudaMallocAsync") == (allocator == "async"), f"the backend is {backend}")
    return labelled(machine, expect_filled(run))


def jax(machine: Machine) -> Json:
    run = run_job(machine, jobs.fill_jax, flags=CAPPED)
    return labelled(machine, expect_filled(run, JAX_LEAST))


def cupy(machine: Machine) -> Json:
    return labelled(machine, expect_filled(run_job(machine, jobs.fill_cupy, flags=CAPPED)))


def pytorch_spill(machine: Machine) -> Json:
    require_split(machine)
    alone = run_job(machine, jobs.infer_torch)
    expect(alone.peak > LIMIT, "the model is no larger than the limit")
    spilled = run_job(machine, jobs.infer_torch, flags=SPILLING)
    figures = expect_under_limit(spilled) | {"nvml peak without vramcap": alone.peak}
    expect(spilled.result["output"] == alone.result["output"], "the output changed")
    figures["slowdown"] = round(spilled.result["seconds"] / alone.result["seconds"], 2)
    return labelled(machine, {"figures": figures})


CASES = [
    *(Case(f"framework/pytorch-{name}", pytorch, (name,)) for name in ALLOCATORS),
    Case("framework/pytorch-graphs", pytorch, ("default", jobs.fill_torch_around_graph)),
    Case("framework/pytorch-spill", pytorch_spill),
    Case("framework/jax", jax),
    Case("framework/cupy", cupy),
]
