"""When memory comes back."""

import os

from ..case import Json
from ..cuda import DESCRIPTOR, Cuda, float_array
from ..nvml import Nvml
from .measure import BLOCK, Gauge

ENDINGS = ["reset", "release", "destroy"]
MEMORY_TYPE = 2


def handles() -> Json:
    cuda, facts = Cuda(), Json()
    gauge = Gauge(cuda)
    first = cuda.create(BLOCK)
    pointer = cuda.map([first], BLOCK)
    cuda.call("cuMemRelease", first)
    facts["blocks held when released but mapped"] = gauge.blocks()
    second = cuda.create(BLOCK)
    facts["a mapped handle's value is given out again"] = second == first
    retained = cuda.get("cuMemRetainAllocationHandle", pointer + 1)
    facts["retaining by address gives the first value"] = retained == first
    cuda.call("cuMemRelease", second)
    cuda.call("cuMemUnmap", pointer, BLOCK)
    facts["blocks held when retained but unmapped"] = gauge.blocks()
    cuda.call("cuMemRelease", retained)
    facts["blocks held after the last release"] = gauge.blocks()

    exported = cuda.create(BLOCK, handle_types=DESCRIPTOR)
    descriptor = cuda.get("cuMemExportToShareableHandle", exported, DESCRIPTOR, 0)
    cuda.call("cuMemRelease", exported)
    facts["blocks held by a descriptor alone"] = gauge.blocks()
    os.close(descriptor)
    facts["blocks held once it is closed"] = gauge.blocks()
    return {"facts": facts}


def context_end(way: str) -> Json:
    cuda = Cuda(context=False)
    nvml = Nvml(cuda.uuid())

    def enter() -> int:
        return cuda.get("cuCtxCreate_v2", 0, 0) if way == "destroy" else cuda.enter_primary()

    context = enter()
    start = nvml.used()
    pointers = {
        "plain": cuda.alloc(BLOCK),
        "managed": cuda.alloc_managed(BLOCK),
        "pinned": cuda.get("cuMemHostAlloc", BLOCK // 16, 3),
        "mapped": cuda.alloc_mapped(BLOCK),
        "pooled": cuda.alloc_async(BLOCK),
    }
    cuda.get("cuArray3DCreate_v2", float_array(8192, 8192))
    cuda.synchronize()
    if way == "destroy":
        cuda.call("cuCtxDestroy_v2", context)
    else:
        cuda.call(f"cuDevicePrimaryCtx{way.title()}_v2", 0)
    afterwards = cuda.code("cuCtxSynchronize")
    recurs = enter() == context
    alive = [kind for kind, at in pointers.items() if cuda.pointer_attribute(MEMORY_TYPE, at)]
    facts = {
        "the next call gives": afterwards,
        "pointers that survive": alive,
        "blocks that survive": round((nvml.used() - start) / BLOCK),
    }
    return {"facts": facts, "figures": {"the context's pointer recurs": recurs}}


def late_frees() -> Json:
    cuda, facts = Cuda(), {}
    stream = cuda.stream()
    gauge = Gauge(cuda)
    cuda.free_async(cuda.alloc(BLOCK), stream)
    facts["blocks held after an async free of a plain block"] = gauge.blocks()
    cuda.synchronize()
    facts["and after a synchronisation"] = gauge.blocks()

    pool = cuda.create_pool()
    pointer = cuda.get("cuMemAllocFromPoolAsync", BLOCK, pool, stream)
    cuda.call("cuMemPoolDestroy", pool)
    facts["blocks held by a destroyed pool"] = gauge.blocks()
    cuda.free_async(pointer, stream)
    facts["after its last free"] = gauge.blocks()
    cuda.synchronize()
    facts["after its last free and a synchronisation"] = gauge.blocks()
    return {"facts": facts}
