"""Which of the calls that vramcap may add would break a program's stream capture."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..case import Json
from ..cuda import (
    DEFERRED_MAPPING,
    GRAPH_RESERVED,
    MIB,
    POOL_RESERVED,
    Cuda,
    float_array,
    properties,
)

MODES = {"global": 0, "relaxed": 2}
OUT = ctypes.create_string_buffer(64)


def calls(cuda: Cuda, stream: int) -> dict[str, tuple[Any, ...]]:
    pool, pointer = cuda.hoarding_pool(), cuda.alloc(MIB)
    return {
        "cuMemGetInfo_v2": (OUT, OUT),
        "cuCtxGetCurrent": (OUT,),
        "cuCtxGetDevice": (OUT,),
        "cuDevicePrimaryCtxGetState": (0, OUT, OUT),
        "cuDeviceGetMemPool": (OUT, 0),
        "cuMemPoolGetAttribute": (pool, POOL_RESERVED, OUT),
        "cuMemPoolTrimTo": (pool, 0),
        "cuDeviceGetGraphMemAttribute": (0, GRAPH_RESERVED, OUT),
        "cuDeviceGraphMemTrim": (0,),
        "cuStreamIsCapturing": (stream, OUT),
        "cuStreamGetCtx": (stream, OUT),
        "cuStreamGetDevice": (stream, OUT),
        "cuPointerGetAttribute": (OUT, 2, pointer),
        "cuMemGetAddressRange_v2": (OUT, OUT, pointer),
        "cuMemAlloc_v2": (OUT, MIB),
        "cuMemHostAlloc": (OUT, MIB, 3),
        "cuMemAddressReserve": (OUT, cuda.page(), 0, 0, 0),
        "cuMemCreate": (OUT, cuda.page(), properties(), 0),
        "cuArray3DCreate_v2": (OUT, float_array(64, 64, flags=DEFERRED_MAPPING)),
    }


def calls_in_capture() -> Json:
    cuda, facts = Cuda(), {}
    stream = cuda.stream()

    def call_in_mode(mode: int, function: str, arguments: tuple[Any, ...]) -> int:
        swapped = ctypes.c_int(mode)
        cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(swapped))
        code = cuda.code(function, *arguments)
        cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(swapped))
        return code

    with ThreadPoolExecutor(1) as other:
        other.submit(cuda.call, "cuCtxSetCurrent", cuda.context).result()
        present = [call for call in calls(cuda, stream).items() if cuda.has(call[0])]
        for call, thread, mode in itertools.product(present, ("same", "other"), MODES):
            cuda.call("cuStreamBeginCapture_v2", stream, MODES["global"])
            if thread == "same":
                code = call_in_mode(MODES[mode], *call)
            else:
                code = other.submit(call_in_mode, MODES[mode], *call).result()
            broken = cuda.code("cuStreamEndCapture", stream, OUT)
            facts[f"{call[0]}, {thread} thread, {mode}"] = f"{code}{', breaks it' * bool(broken)}"
    return {"facts": facts}
