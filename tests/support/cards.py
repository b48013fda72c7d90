"""Named cards, on the three kinds of machine."""

from dataclasses import dataclass

import pytest

from support import MIB
from support.program import OUT


@dataclass(frozen=True)
class Kind:
    card: str
    context: int
    first_launch: int
    pids: str = ""
    """How NVML lists processes, where that is not the card's own way."""

    @property
    def has_figures(self):
        """Whether NVML says what each process holds."""
        return not self.card.endswith("-wsl")

    def set_up(self, bench, **variables):
        return bench.configure(**{"sim_cards": self.card, "sim_nvml_pids": self.pids} | variables)


LINUX = Kind("rtx3060", 200 * MIB, 48 * MIB)
CONTAINER = Kind("rtx3060", 200 * MIB, 48 * MIB, pids="host")
WSL = Kind("rtx5070-wsl", 300 * MIB, 64 * MIB)
KINDS = {"linux": LINUX, "container": CONTAINER, "wsl": WSL}
ALLOWANCE = 320 * MIB
"""What a context is charged for its launches, where NVML has no figure for the process."""

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
with_figures = pytest.mark.parametrize("kind", [LINUX, CONTAINER], ids=["linux", "container"])


def launch(program):
    module = program.ok("cuModuleLoadData", OUT, "image")
    function = program.ok("cuModuleGetFunction", OUT, module, "kernel")
    program.ok("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, None, None)
    return program


def fill(program, block=16 * MIB):
    """Takes blocks until one is refused."""
    return program.python(f"""
result, block = 0, ctypes.c_uint64()
while cuda("").cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t({block})) == 0:
    result += {block}
""")
