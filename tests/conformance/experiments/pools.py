"""How the reserves of pools and graphs grow and shrink."""

from ..case import Json
from ..cuda import GIB, MIB, Cuda
from ..kernels import Kernels
from .measure import BLOCK, Gauge, outcome


def pool_growth() -> Json:
    cuda, reserved, taken = Cuda(), [], []
    pool, gauge, current = cuda.hoarding_pool(), Gauge(cuda), True
    for size in (1, 5 * MIB, 30 * MIB, 33 * MIB, 100 * MIB + 1, 3 * MIB, 257 * MIB):
        cuda.alloc_async(size)
        reserved.append(cuda.pool_reserved(pool))
        taken.append(gauge.taken())
        cuda.synchronize()
        current &= cuda.pool_reserved(pool) == reserved[-1]
    gap = max(abs(mine - cards) for mine, cards in zip(reserved, taken, strict=True))
    facts = {
        "reserved MiB after each step": [size // MIB for size in reserved],
        "the reserve is up to date when the call returns": current,
        "the reserve is the fall in free memory": gap <= 8 * MIB,
    }
    return {"facts": facts, "figures": {"fall in free memory": taken}}


def pool_trim() -> Json:
    cuda, facts = Cuda(), {}
    pool, stream, kernels = cuda.hoarding_pool(), cuda.stream(), Kernels(cuda)

    def trim() -> int:
        cuda.call("cuMemPoolTrimTo", pool, 0)
        return round(cuda.pool_reserved(pool) / BLOCK)

    for state in ("idle", "busy"):
        if state == "busy":
            kernels.spin(300, stream)
        cuda.free_async(cuda.alloc_async(BLOCK, stream), stream)
        facts[f"{state} stream: blocks left by a trim at once"] = trim()
        cuda.synchronize()
        facts[f"{state} stream: blocks left by a trim after a synchronisation"] = trim()
    return {"facts": facts}


def reclaim() -> Json:
    cuda, facts = Cuda(), {}
    stream, pool = cuda.stream(), cuda.hoarding_pool()

    def overshoot() -> str:
        cuda.synchronize()
        return outcome(lambda: cuda.free(cuda.alloc(cuda.free_bytes() + GIB // 2)))

    cuda.free_async(cuda.alloc_async(GIB, stream), stream)
    facts["a plain request that needs a pool's idle memory"] = overshoot()
    cuda.call("cuMemPoolTrimTo", pool, 0)
    cuda.call("cuGraphLaunch", cuda.instantiate(cuda.capture_scratch(GIB, stream)), stream)
    facts["a plain request that needs idle graph memory"] = overshoot()
    return {"facts": facts}


def graph_reserve() -> Json:
    cuda, facts = Cuda(), Json()
    stream = cuda.stream()

    def note(stage: str) -> None:
        cuda.synchronize()
        facts[f"blocks reserved after {stage}"] = round(cuda.graph_reserved() / BLOCK)

    graph = cuda.capture_scratch(BLOCK, stream)
    note("capture")
    executable = cuda.instantiate(graph)
    note("instantiation")
    cuda.call("cuGraphUpload", executable, stream)
    note("upload")
    cuda.call("cuGraphLaunch", executable, stream)
    note("launch")
    cuda.call("cuGraphExecDestroy", executable)
    cuda.call("cuGraphDestroy", graph)
    note("destruction")
    cuda.call("cuDeviceGraphMemTrim", 0)
    note("a trim")

    cuda.alloc(2 * GIB)
    size = cuda.free_bytes() + GIB
    facts["a graph that needs more than is free"] = outcome(
        lambda: cuda.call(
            "cuGraphLaunch", cuda.instantiate(cuda.capture_scratch(size, stream)), stream
        )
    )
    return {"facts": facts}
