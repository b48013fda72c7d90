"""Reads PyTorch's own record of its allocator, since its cache hides tensors from the driver.

The record has the stack of each live block, and the latest events. Replaying those finds a peak
that came and went between two looks. Reading it is slow, so the counters say when it is worth it.
"""

from __future__ import annotations

import time

from vramcap_lines import is_installed
from vramcap_owners import Graphs, Model
from vramcap_sites import ACTIVATIONS, OTHER, Sites
from vramcap_tally import Tally
from vramcap_threads import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from vramcap_lines import Line
    from vramcap_sites import Site
    from vramcap_tally import Held

_EVENTS_KEPT = 16384
# Reading may take this share of the time, and this many seconds ahead of it.
_SHARE_OF_TIME = 0.01
_ADVANCE = 1.0
# What lines hold is read this often even where no peak has moved.
_REFRESH = 10.0
_ENTERED_FROM_BACKWARD = ("/torch/autograd/function.py", "/torch/utils/checkpoint.py")
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class PyTorch:
    def __init__(self, torch: Any) -> None:
        self.tallies: dict[int, Tally] = {}
        self._torch, self._cuda = torch, torch.cuda
        self._sites = Sites()
        # Where the backward pass was last started.
        self._backward = self._unknown = self._sites.of(())
        # The site of each list of frames in the record that is being read.
        self._seen: dict[tuple[int, ...], Site] = {}
        self._counters = [(0, 0)] * self._cuda.device_count()
        self._read_at = time.monotonic()
        self._allowance = _ADVANCE
        self._cuda.memory._record_memory_history(
            "all", context="alloc", stacks="python", max_entries=_EVENTS_KEPT
        )

    def look(self, is_last: bool = False) -> bool:
        """Reads the record if that is due, and says whether it did."""
        counters = [self._count(device) for device in range(len(self._counters))]
        if counters == self._counters:
            return False
        # The program may reset its peak, so one that has moved need not be a new one.
        has_risen = any(
            peak != before and peak > self.tallies.get(device, Tally()).highest
            for device, ((peak, _), (before, _)) in enumerate(zip(counters, self._counters))
        )
        is_wanted = has_risen or time.monotonic() - self._read_at > _REFRESH
        if not is_last and not (is_wanted and self._time_left() > 0):
            return False
        self._counters = counters
        self._read(has_failed=False)
        return True

    def _count(self, device: int) -> tuple[int, int]:
        """The peak, and a number that moves with every allocation and every free."""
        sizes = self._cuda.memory_stats_as_nested_dict(device).get("requested_bytes")
        if not sizes:
            return 0, 0
        return sizes["all"]["peak"], sizes["all"]["allocated"] + sizes["all"]["freed"]

    def fail(self, device: int, stack: Iterable[Line], size: int) -> None:
        # A failure may run into debt, but a server that fails each request may not for ever.
        graphs = self._read(has_failed=True) if self._time_left() > -2 * _ADVANCE else None
        tally = self.tallies.setdefault(device, Tally())
        tally.fail(time.time(), self._placed(self._sites.of(stack), size, tally), size, graphs)

    def _time_left(self) -> float:
        earned = (time.monotonic() - self._read_at) * _SHARE_OF_TIME
        return min(self._allowance + earned, _ADVANCE)

    def _snapshot(self) -> Any:
        """PyTorch looks for `torch._inductor` as it names frames, and the look imports it.

        From this thread, that can meet the program's own import halfway, and make that one fail.
        """
        names, reader = vars(self._torch), get_ident()
        import_lazily = names.get("__getattr__")
        if import_lazily is None or "_inductor" in names:
            return self._cuda.memory._snapshot()

        def import_for_others(name: str) -> Any:
            if get_ident() == reader:
                raise AttributeError(name)
            return import_lazily(name)

        names["__getattr__"] = import_for_others
        try:
            return self._cuda.memory._snapshot()
        finally:
            names["__getattr__"] = import_lazily

    def _read(self, has_failed: bool) -> Graphs | None:
        left, began = self._time_left(), time.thread_time()
        # In this order, since a weight may be made in a block that something else has just left.
        model, record = Model(self._torch), self._snapshot()
        graphs = Graphs(self._torch) if has_failed else None
        for device, events in enumerate(record["device_traces"]):
            segments = [it for it in record["segments"] if it["device"] == device]
            if not (segments or events):
                continue
            tally = self.tallies.setdefault(device, Tally())
            trained = tally.trained = tally.trained or {}
            for (card, size), count in model.trained.items():
                if card == device:
                    trained[size] = max(count, trained.get(size, 0))
            self._replay(tally, segments, events)
            for address, (site, _, _) in tally.loops.blocks.items():
                if address in model.parts and not site.is_backward:
                    site.part = model.parts[address]
                elif graphs and address in graphs.attached and site.part == OTHER:
                    site.part = ACTIVATIONS
        self._seen = {}
        self._allowance, self._read_at = left - (time.thread_time() - began), time.monotonic()
        return graphs

    def _site(self, entry: dict[str, Any], size: int, tally: Tally) -> Site:
        frames = entry.get("frames") or ()
        # A record has one object for each different frame.
        key = tuple(map(id, frames))
        if key not in self._seen:
            stack = ((it["filename"], it["line"], it["name"]) for it in frames)
            self._seen[key] = self._sites.of(stack)
        return self._placed(self._seen[key], size, tally)

    def _placed(self, site: Site, size: int, tally: Tally) -> Site:
        """The backward pass runs in threads with no stack, or with one that begins inside autograd,
        for compiled and checkpointed code. What they take belongs to the call of `backward`."""
        if site.stack:
            if site.stack[0][0].endswith("/torch/autograd/__init__.py"):
                self._backward = site
            if not (
                site.stack[-1][0].endswith(_ENTERED_FROM_BACKWARD) and is_installed(site.line[0])
            ):
                return site
        caller = site if self._backward is self._unknown else self._backward
        return self._sites.of_backward(caller, size if size in (tally.trained or ()) else 0)

    def _replay(self, tally: Tally, segments: list[Any], events: list[Any]) -> None:
        """Finds the state before `events` by undoing them, and goes forward from there."""
        known = {address: site for address, (site, _, _) in tally.loops.blocks.items()}
        made: dict[int, Site] = {}
        steps: list[tuple[float, str, Site, int, int]] = []
        reserved = sum(segment["total_size"] for segment in segments)
        # Each reading leaves a mark in the record. What follows the last is new.
        first_new = None
        for event in events:
            action, size, address = event["action"], event["size"], event.get("addr", 0)
            site = self._unknown
            if action == "alloc":
                site = made[address] = self._site(event, size, tally)
            elif action == "free_requested":
                site = made.pop(address, known.get(address, site))
            elif action in _RESERVES:
                reserved -= _RESERVES[action] * size
            else:
                first_new = len(steps) if action == "snapshot" else first_new
                continue
            at = event.get("time_us", 0) / 1e6 or time.time()
            steps.append((at, action, site, address, size))
        live: dict[int, tuple[Site, int]] = {}
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    size = block["requested_size"]
                    live[address] = made.get(address) or self._site(block, size, tally), size
                address += block["size"]

        began = steps[0][0] if steps else time.time()
        old, new = steps[: first_new or 0], steps[first_new or 0 :]
        _undo(live, new)
        tally.loops.catch_up(began, live, first_new is None and len(events) >= _EVENTS_KEPT)
        for at, action, site, address, size in new:
            if action == "alloc":
                tally.loops.add(at, site, address, size)
            elif action == "free_requested":
                tally.loops.remove(address)

        _undo(live, old)
        held: Held = {}
        for site, size in live.values():
            before, blocks = held.get(site, (0, 0))
            held[site] = before + size, blocks + 1
        tally.restart(began, held, reserved)
        for at, action, site, _, size in steps:
            if action == "alloc":
                tally.add(at, site, size)
            elif action == "free_requested":
                tally.remove(site, size)
            else:
                tally.reserved += _RESERVES[action] * size


def _undo(live: dict[int, tuple[Site, int]], steps: list[Any]) -> None:
    for _, action, site, address, size in reversed(steps):
        if action == "alloc":
            live.pop(address, None)
        elif action == "free_requested":
            live[address] = site, size
