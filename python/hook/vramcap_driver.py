"""Follows the calls that reach the driver from Python code other than PyTorch's allocator.

The library sends an event for each. That has the stack of a caller that held the GIL. Any other
caller is held in its call for a moment, and this looks at its stack from another thread.
"""

from __future__ import annotations

import sys
import time

from vramcap_hook import note
from vramcap_sites import Sites
from vramcap_tally import Tally

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

    from vramcap_lines import Line
    from vramcap_sites import Site

# As in src/trace/mod.rs and src/trace_api.rs.
_HEAD, _MOST_FRAMES = 6, 128
_TOOK, _GAVE_BACK, _REFUSED, _LOST_ALL, _MISSED = 1, 2, 3, 4, 5
_FELL_BEHIND = (
    "--trace fell behind a thread that kept the GIL, and missed some of its blocks. Its lines may "
    "have held more than is shown."
)


def stack(frame: FrameType | None) -> Iterator[Line]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back


class Driver:
    def __init__(self) -> None:
        import ctypes

        self.tallies: dict[int, Tally] = {}
        # The card, the site and the size of each live block, by its address.
        self._blocks: dict[int, tuple[int, Site, int]] = {}
        self._sites = Sites()
        self._ctypes = ctypes
        self._library = ctypes.CDLL(None)
        self._keeping_the_gil = ctypes.PyDLL(None)
        self._release = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))
        self._event = (ctypes.c_uint64 * (_HEAD + 2 * _MOST_FRAMES))()

    def leave_out_pytorch(self) -> None:
        self._library.vramcap_trace_leave_out_pytorch()

    def uuid(self, device: int) -> str:
        raw = self._ctypes.create_string_buffer(16)
        self._ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(raw, device)
        return raw.raw.hex()

    def wait(self, milliseconds: int) -> bool:
        """Lets the last event's thread go on, and says whether another event has come."""
        # Beside a busy thread, giving the GIL up would cost milliseconds for each queued event.
        if self._keeping_the_gil.vramcap_trace_next(self._event, 0):
            return True
        return bool(milliseconds and self._library.vramcap_trace_next(self._event, milliseconds))

    def record(self, caller: FrameType | None = None) -> bool:
        """Enters the event, and says whether it was a refusal.

        `caller` stands in for the stack of a thread that did not wait.
        """
        kind, device, address, size, thread, depth = self._event[:_HEAD]
        if kind == _MISSED:
            note(_FELL_BEHIND)
            return False
        if kind == _GAVE_BACK:
            self._give_back(address, address + size)
            return False
        tally = self.tallies.setdefault(device, Tally())
        if kind == _LOST_ALL:
            for start in [key for key, block in self._blocks.items() if block[0] == device]:
                self._give_back(start, start)
            return False
        frame = sys._current_frames().get(thread) if thread else caller
        site = self._sites.of(self._take_stack(depth) or stack(frame))
        if kind == _REFUSED:
            tally.fail(time.time(), site, size)
            return True
        self._give_back(address, address)
        self._blocks[address] = device, site, size
        tally.add(time.time(), site, size)
        tally.loops.add(time.time(), site, address, size)
        return False

    def _take_stack(self, depth: int) -> list[Line]:
        lines, words, ctypes = [], self._event[_HEAD : _HEAD + 2 * depth], self._ctypes
        for address, number in zip(words[::2], words[1::2]):
            code = ctypes.cast(address, ctypes.py_object).value
            self._release(code)
            lines.append((code.co_filename, number, code.co_name))
        return lines

    def _give_back(self, address: int, end: int) -> None:
        """One call may unmap many blocks that lie end to end."""
        while address in self._blocks:
            device, site, size = self._blocks.pop(address)
            self.tallies[device].remove(site, size)
            self.tallies[device].loops.remove(address)
            address += size
            if address >= end:
                break
