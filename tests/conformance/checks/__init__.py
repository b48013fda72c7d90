"""vramcap on top of the driver. Each check passes or fails, by what NVML shows from outside."""

from . import cost, frameworks, limits, replays, routes, runtime, spill, tensorrt, vllm

CASES = [
    *routes.CASES,
    *limits.CASES,
    *spill.CASES,
    *replays.CASES,
    *runtime.CASES,
    *frameworks.CASES,
    *cost.CASES,
    *vllm.CASES,
    *tensorrt.CASES,
]
