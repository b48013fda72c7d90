"""Stand-ins for the frameworks, for a dry run. They have only the names and parameters that the
real ones have, so a typo fails, and their arrays hold memory on the card. They compute nothing."""

import contextlib
import functools
import math
import os
from types import SimpleNamespace as Names
from typing import Any

from ..cuda import Cuda, OutOfMemory

cuda = functools.cache(Cuda)


class Array:
    def __init__(self, *shape: int) -> None:
        self.count, self.pointer = math.prod(shape), 0
        self.pointer = cuda().alloc(4 * self.count)

    def __del__(self) -> None:
        if self.pointer:
            cuda().free(self.pointer)

    def sum(self) -> "Scalar":
        return Scalar(self.count)

    def tolist(self) -> list[int]:
        return [self.count]

    def block_until_ready(self) -> "Array":
        return self


class Scalar(float):
    def backward(self) -> None:
        pass


class Sequential:
    def __init__(self, *weights: Array) -> None:
        self.weights = weights

    def __call__(self, batch: Array) -> Array:
        return batch

    def parameters(self) -> tuple[Array, ...]:
        return self.weights


def torch() -> Names:
    asynchronous = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == "backend:cudaMallocAsync"
    return Names(
        ones=lambda *shape, device: Array(*shape),
        manual_seed=lambda seed: None,
        no_grad=contextlib.nullcontext,
        nn=Names(
            Linear=lambda inputs, outputs, *, bias, device: Array(inputs, outputs),
            LayerNorm=lambda width, *, device: Array(width),
            Sequential=Sequential,
        ),
        optim=Names(Adam=lambda weights: Names(zero_grad=lambda: None, step=lambda: None)),
        cuda=Names(
            OutOfMemoryError=OutOfMemory,
            CUDAGraph=lambda: Names(replay=lambda: None),
            graph=contextlib.nullcontext,
            synchronize=cuda().synchronize,
            get_allocator_backend=lambda: "cudaMallocAsync" if asynchronous else "native",
            get_device_properties=lambda device: Names(total_memory=cuda().memory()[1]),
        ),
    )


def jax() -> Names:
    device = Names(memory_stats=lambda: {"bytes_limit": cuda().memory()[1] * 3 // 4})
    return Names(devices=lambda backend: [device])


def jax_numpy() -> Names:
    def ones(count: int, *, dtype: str) -> Array:
        try:
            return Array(count)
        except OutOfMemory as error:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory") from error

    return Names(ones=ones)


def cupy() -> Names:
    return Names(
        ones=lambda count, *, dtype: Array(count),
        cuda=Names(
            memory=Names(OutOfMemoryError=OutOfMemory), runtime=Names(memGetInfo=cuda().memory)
        ),
    )


def make(name: str) -> Any:
    module = {"torch": torch, "jax": jax, "jax.numpy": jax_numpy, "cupy": cupy}[name]()
    module.__version__ = "stand-in"
    return module
