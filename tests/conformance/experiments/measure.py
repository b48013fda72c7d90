"""What the experiments share."""

from collections.abc import Callable

from ..cuda import MIB, Cuda, CudaError

BLOCK = 256 * MIB
"""So large that the driver's own bookkeeping vanishes when a change is counted in blocks."""


class Gauge:
    """How far free memory has fallen since this was made."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda, self.start = cuda, cuda.free_bytes()

    def taken(self) -> int:
        return self.start - self.cuda.free_bytes()

    def blocks(self) -> int:
        return round(self.taken() / BLOCK)


def outcome(action: Callable[[], object]) -> str:
    try:
        action()
    except CudaError as error:
        return str(error)
    return "ok"
