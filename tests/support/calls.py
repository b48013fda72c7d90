"""Counts the driver's and NVML's calls, of every process, from the simulated card's log."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Call(NamedTuple):
    pid: int
    function: str
    card: int | None
    """NVML's index, for an NVML call about a device."""
    program: str
    """As in /proc/PID/comm."""

    @property
    def reads_a_list(self):
        return "RunningProcess" in self.function


class Calls:
    """Each query takes fields of `Call` to match, as in `lists(program="card-reader", card=1)`."""

    def __init__(self, path):
        self.path = Path(path)
        self.clear()

    @classmethod
    def on(cls, bench):
        """Logs the calls of all that `bench` starts from now on."""
        calls = cls(bench.folder / "calls")
        bench.configure(sim_calls=calls.path)
        return calls

    def clear(self):
        self.path.write_text("")

    def all(self, **wanted):
        # The piece after the last newline is empty, or still being written.
        rows = (line.split(" ", 3) for line in self.path.read_text().split("\n")[:-1])
        calls = (
            Call(int(pid), function, None if card == "-" else int(card), program)
            for pid, function, card, program in rows
        )
        return [it for it in calls if all(getattr(it, key) == wanted[key] for key in wanted)]

    def by_function(self, **wanted):
        return Counter(call.function for call in self.all(**wanted))

    def lists(self, **wanted):
        """How often one of NVML's lists of processes was read."""
        return len(self.all(reads_a_list=True, **wanted))
