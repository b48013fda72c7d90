"""vramcap on top of the driver. Each check passes or fails, by what NVML shows from outside."""

from . import cost, frameworks, limits, replays, routes, runtime, spill, tensorrt

CASES = [
    *routes.CASES,
    *limits.CASES,
    *spill.CASES,
    *replays.CASES,
    *runtime.CASES,
    *frameworks.CASES,
    *cost.CASES,
    *tensorrt.CASES,
]
