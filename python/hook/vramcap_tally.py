"""What each line holds on one card: now, at the peak and at the latest failure.

Its size follows the number of sites and live blocks, and never the time that has passed.
"""

from __future__ import annotations

from vramcap_lines import describe
from vramcap_loops import Loops
from vramcap_sites import GRADIENTS, PARTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vramcap_lines import Line
    from vramcap_loops import Leak
    from vramcap_owners import Graphs
    from vramcap_sites import Site

    # Bytes and blocks.
    Held = dict[Site, tuple[int, int]]

_MOST_LINES = 16
_MOST_CALLERS = 6


class Moment:
    def __init__(self, tally: Tally) -> None:
        self.at, self.live, self.reserved = tally.at, tally.live, tally.reserved
        self.held = dict(tally.held)


class Tally:
    def __init__(self) -> None:
        self.held: Held = {}
        self.live = 0
        # What the allocator holds, live or not; 0 where there is no cache.
        self.reserved = 0
        # The time of the latest allocation.
        self.at = 0.0
        self.highest = 0
        self.loops = Loops()
        # For PyTorch, how many trained weights have each size.
        self.trained: dict[int, int] | None = None
        self._peak: Moment | None = None
        self._is_at_peak = False
        self._failure: dict[str, object] | None = None
        # How many blocks were made after the failure, and until when those have been counted.
        self._later_blocks, self._counted_until = 0, 0.0

    def restart(self, at: float, held: Held, reserved: int) -> None:
        """Goes on from this state, after changes that were not seen."""
        self._keep_peak()
        self.held = {site: it for site, it in held.items() if it[0] > 0}
        self.live, self.reserved = sum(size for size, _ in self.held.values()), reserved
        self.at = at
        self._rose()

    def add(self, at: float, site: Site, size: int) -> None:
        held, blocks = self.held.get(site, (0, 0))
        self.held[site] = held + size, blocks + 1
        self.live += size
        self.at = at
        self._rose()
        if self._failure and at > self._counted_until:
            self._later_blocks, self._counted_until = self._later_blocks + 1, at

    def remove(self, site: Site, size: int) -> None:
        self._keep_peak()
        held, blocks = self.held.pop(site, (0, 0))
        if held > size:
            self.held[site] = held - size, blocks - 1
        self.live -= min(held, size)

    def _rose(self) -> None:
        if self.live > self.highest:
            self.highest, self._is_at_peak = self.live, True

    def _keep_peak(self) -> None:
        """The lines are copied when use turns down, and not at each step on the way up."""
        if self._is_at_peak:
            self._peak, self._is_at_peak = Moment(self), False

    def fail(self, at: float, site: Site, size: int, graphs: Graphs | None = None) -> None:
        self._failure = {
            **self._describe(Moment(self), self.loops.leak(size, graphs)),
            "at_unix_ms": round(at * 1000),
            "request": _entry(site.users_lines, size, 1),
        }
        if self.trained is not None:
            self._failure["request_part"] = GRADIENTS if site.gradient_size else site.part
        self._later_blocks, self._counted_until = 0, max(at, self.at)

    def describe(self) -> dict[str, object]:
        self._keep_peak()
        latest = self._describe(Moment(self), self.loops.leak())
        peak = self._describe(self._peak, None) if self._peak else latest
        moments = {"peak": peak, "failure": self._failure, "latest": latest}
        return {**moments, "later_blocks": self._later_blocks}

    def _describe(self, moment: Moment, leak: Leak | None) -> dict[str, object]:
        # For each line, the bytes and blocks that it holds for each chain of callers.
        by_line: dict[Line, dict[tuple[Line, ...], list[int]]] = {}
        for site, (size, blocks) in moment.held.items():
            sums = by_line.setdefault(site.line, {}).setdefault(tuple(site.users_lines), [0, 0])
            sums[:] = sums[0] + size, sums[1] + blocks
        totals = {line: [*map(sum, zip(*it.values()))] for line, it in by_line.items()}
        lines = []
        for line in sorted(totals, key=lambda it: -totals[it][0])[:_MOST_LINES]:
            chain = max(by_line[line], key=by_line[line].__getitem__)
            lines.append({**_entry([*chain], *totals[line]), "growth": leak and leak.growth(line)})
        found = {
            "at_unix_ms": round(moment.at * 1000),
            "live": moment.live,
            "cached": max(moment.reserved - moment.live, 0),
            "lines": lines,
            "parts": self._parts(moment),
        }
        if leak:
            kept = leak.sites.values()
            size, blocks = sum(it.bytes for it in kept), sum(it.blocks for it in kept)
            found["leak"] = {**_entry(leak.lines(), size, blocks), "growth": leak.growth()}
        return found

    def _parts(self, moment: Moment) -> dict[str, int] | None:
        """A gradient is a block of the backward pass with a trained weight's size, one for each."""
        if self.trained is None:
            return None
        parts, left = dict.fromkeys(PARTS, 0), dict(self.trained)
        for site, (size, blocks) in moment.held.items():
            gradients = min(blocks, left.get(site.gradient_size, 0))
            left[site.gradient_size] = left.get(site.gradient_size, 0) - gradients
            parts[GRADIENTS] += gradients * site.gradient_size
            parts[site.part] += max(size - gradients * site.gradient_size, 0)
        return parts


def _entry(lines: list[Line], size: int, blocks: int) -> dict[str, object]:
    """`lines` is a line and then its callers, of which a recursion or a comprehension repeats some."""
    line = lines[0]
    _, *callers = {it[:2]: it for it in lines}.values()
    described = [describe(it) for it in callers[:_MOST_CALLERS]]
    return {**describe(line), "bytes": size, "blocks": blocks, "callers": described}
