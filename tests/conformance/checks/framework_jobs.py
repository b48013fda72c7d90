"""What the frameworks are asked to do, in the child. PyTorch is always the real one; a dry run
gives the others stand-ins. Where `computes` is false the card is simulated, and sums mean nothing."""

import importlib.util
import time
from collections.abc import Callable
from typing import Any

from ..case import Json, Skipped, expect
from ..child import hold
from ..cuda import MIB
from . import stand_ins
from .judge import BLOCK, LIMIT, fill
from .timing import nanoseconds_each

DEVICE = "cuda"
FLOATS = BLOCK // 4
LAYER_WIDTH = 4096


def load(name: str, dry_run: bool = False) -> Any:
    if dry_run:
        return stand_ins.make(name)
    # By how it was built, not by whether it finds the GPU: that could be vramcap's fault.
    if not importlib.util.find_spec(name):
        raise Skipped(f"{name} is not installed")
    module = importlib.import_module(name)
    if name == "torch" and not module.version.cuda:
        raise Skipped("torch was built without CUDA")
    if name == "jax" and not importlib.util.find_spec("jax_plugins"):
        raise Skipped("jax has no CUDA plugin")
    return module


def fill_and_recover(
    ones: Callable[[], Any],
    refusal: type[Exception],
    when_full: Callable[[], None] = lambda: None,
    computes: bool = True,
) -> Json:
    """The framework must raise its own error, and work again once memory is free."""
    expect(float(ones().sum()) == FLOATS or not computes, "a sum is wrong before the refusal")
    blocks = fill(ones, refusal)
    count = len(blocks)
    when_full()
    del blocks[count // 2 :]
    expect(float(ones().sum()) == FLOATS or not computes, "a sum is wrong after the refusal")
    return {"blocks": count}


def fill_torch(computes: bool, when_full: Callable[[], None] = lambda: None) -> Json:
    torch = load("torch")
    result = fill_and_recover(
        lambda: torch.ones(FLOATS, device=DEVICE), torch.cuda.OutOfMemoryError, when_full, computes
    )
    return result | {
        "total": torch.cuda.get_device_properties(0).total_memory,
        "backend": torch.cuda.get_allocator_backend(),
        "version": torch.__version__,
    }


def fill_torch_around_graph(computes: bool) -> Json:
    """Allocates during a capture, and replays that graph with the card full."""
    torch = load("torch")
    float(torch.ones(FLOATS, device=DEVICE).sum())
    source, target = (torch.tensor(value).to(DEVICE) for value in (7.0, 0.0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = torch.ones(FLOATS, device=DEVICE).sum()
        target.copy_(source)

    def replay() -> None:
        graph.replay()
        expect(float(target) == 7, "the graph's copy is wrong")
        expect(float(total) == FLOATS or not computes, "the graph's sum is wrong")

    return fill_torch(computes, replay)


def fill_jax(dry_run: bool) -> Json:
    jax, numpy = load("jax", dry_run), load("jax.numpy", dry_run)
    device = jax.devices(DEVICE)[0]

    def ones() -> Any:
        try:
            return numpy.ones(FLOATS, dtype="float32").block_until_ready()
        except (RuntimeError, ValueError) as error:  # Which of them depends on the version.
            raise MemoryError if "RESOURCE_EXHAUSTED" in str(error) else error from None

    result = fill_and_recover(ones, MemoryError)
    return result | {"total": device.memory_stats()["bytes_limit"], "version": jax.__version__}


def fill_cupy(dry_run: bool) -> Json:
    cupy = load("cupy", dry_run)
    result = fill_and_recover(
        lambda: cupy.ones(FLOATS, dtype="float32"), cupy.cuda.memory.OutOfMemoryError
    )
    return result | {"total": cupy.cuda.runtime.memGetInfo()[1], "version": cupy.__version__}


def perceptron(torch: Any, layers: int, width: int) -> Any:
    """Normalised, so that the last layer's output still depends on the first one's weights."""
    torch.manual_seed(0)
    parts = []
    for _ in range(layers):
        parts.append(torch.nn.Linear(width, width, bias=False, device=DEVICE))
        parts.append(torch.nn.LayerNorm(width, device=DEVICE))
    return torch.nn.Sequential(*parts)


def infer_torch() -> Json:
    """A model whose weights alone are larger than the limit."""
    torch = load("torch")
    with torch.no_grad():
        # The driver's own memory cannot spill, so load the kernels and cuBLAS first.
        batch = torch.ones(8, LAYER_WIDTH, device=DEVICE)
        perceptron(torch, 1, LAYER_WIDTH)(batch).tolist()
        model = perceptron(torch, (LIMIT + 256 * MIB) // (4 * LAYER_WIDTH**2), LAYER_WIDTH)
        torch.cuda.synchronize()
        start = time.perf_counter()
        output = model(batch).tolist()
        seconds = time.perf_counter() - start
    hold()
    return {"output": output, "seconds": seconds}


def train_torch() -> Json:
    torch = load("torch")
    model, batch = perceptron(torch, 8, 1024), torch.ones(256, 1024, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()

    return {"training step": nanoseconds_each(step)}
