"""The limit that the checks run under, and what it means to have kept it."""

from collections.abc import Callable
from typing import TypeVar

from ..case import Json, expect
from ..child import hold
from ..cuda import GIB, MIB
from ..machine import Run

LIMIT = 3 * GIB
CAPPED = f"--limit {LIMIT}"
SPILLING = f"{CAPPED} --spill 2GiB"
BLOCK = 64 * MIB
MOST_BLOCKS = (LIMIT + GIB) // BLOCK
"""Where a job stops if nothing refuses it."""
NEEDED_FREE = 5 * GIB
ALLOWED_OVER = 96 * MIB
"""A pool's chunk, and code that the driver loads after a request was admitted."""
ALLOWED_UNDER = 256 * MIB
LAUNCH_ALLOWANCE = 320 * MIB
"""What a context is charged on WSL, whether or not its launches take that much."""

Block = TypeVar("Block")


def fill(allocate: Callable[[], Block], refusal: type[Exception]) -> list[Block]:
    """In the child: takes blocks until one is refused, then lets the parent look."""
    blocks = []
    try:
        for _ in range(MOST_BLOCKS):
            blocks.append(allocate())
    except refusal:
        pass
    hold()
    return blocks


def expect_under_limit(run: Run) -> Json:
    expect(run.peak <= LIMIT + ALLOWED_OVER, f"NVML saw {run.peak // MIB} MiB, over the limit")
    return {"limit": LIMIT, "nvml peak": run.peak}


def expect_filled(run: Run, least: int = LIMIT - ALLOWED_UNDER) -> Json:
    """Judges a job that called `fill`, and gave the `total` that it was shown and its `blocks`."""
    figures = expect_under_limit(run)
    expect(run.result["blocks"] < MOST_BLOCKS, "nothing was refused")
    least_held = least - LAUNCH_ALLOWANCE * run.is_on_wsl
    expect(run.held[0] >= least_held, f"refused when NVML saw only {run.held[0] // MIB} MiB")
    expect(least <= run.result["total"] <= LIMIT, f"it was shown {run.result['total']} bytes")
    return {"figures": figures | {"nvml when refused": run.held[0]} | run.result}
