"""Stand-ins for the frameworks that cannot run on the simulated card, for a dry run. They have only
the names and parameters that we use, and their arrays hold memory on the card. They compute nothing,
and are no evidence of what the real ones do."""

import functools
import math
import os
from types import SimpleNamespace as Names
from typing import Any

from ..cuda import Cuda, OutOfMemory

cuda = functools.cache(Cuda)
VMM_SUPPORTED = 102


class Array:
    def __init__(self, *shape: int) -> None:
        self.count, self.pointer = math.prod(shape), 0
        self.pointer = cuda().alloc(4 * self.count)

    def __del__(self) -> None:
        if self.pointer:
            cuda().free(self.pointer)

    def sum(self) -> int:
        return self.count

    def block_until_ready(self) -> "Array":
        return self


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


def numpy() -> Names:
    return Names(full=lambda shape, value, *, dtype: shape)


def tensorrt() -> Names:
    """Its build asks for the model's constants, whatever is free.

    STAND_IN_TENSORRT=8.6 gives that version's API. So that both answers are met, only the newer one
    asks whether the card has virtual memory management, and asks matrix by matrix; that is made up.
    """
    version = os.environ.get("STAND_IN_TENSORRT", "10.0")
    is_old = version.startswith("8.")
    counts, layer = [], Names(get_output=lambda index: None)

    def add_constant(shape: tuple[int, ...], weights: object) -> Names:
        counts.append(math.prod(shape))
        return layer

    def create_network(flags: int) -> Names:
        if flags != (1 if is_old else 0):
            raise ValueError(f"flags {flags} do not give a plain explicit batch in {version}")
        return network

    def build(network: object, config: object) -> list[int] | None:
        has_vmm = is_old or cuda().get("cuDeviceGetAttribute", VMM_SUPPORTED, 0)
        allocate = cuda().create if has_vmm else cuda().alloc
        try:
            return [allocate(4 * count) for count in ([sum(counts)] if is_old else counts)]
        except OutOfMemory:
            return None

    network = Names(
        add_input=lambda name, dtype, shape: None,
        add_constant=add_constant,
        add_matrix_multiply=lambda left, left_operation, right, right_operation: layer,
        add_activation=lambda tensor, kind: layer,
        mark_output=lambda tensor: None,
    )
    builder = Names(
        create_network=create_network,
        create_builder_config=lambda: None,
        build_serialized_network=build,
    )
    return Names(
        Logger=type("Logger", (int,), {"WARNING": 2}),
        Builder=lambda logger: builder,
        Weights=lambda array: array,
        MatrixOperation=Names(NONE=0),
        ActivationType=Names(TANH=0),
        NetworkDefinitionCreationFlag=Names(EXPLICIT_BATCH=0) if is_old else Names(),
        float32=0,
        __version__=f"{version} stand-in",
    )


def make(name: str) -> Any:
    makers = {"jax": jax, "jax.numpy": jax_numpy, "cupy": cupy, "numpy": numpy}
    module = (makers | {"tensorrt": tensorrt})[name]()
    vars(module).setdefault("__version__", "stand-in")
    return module
