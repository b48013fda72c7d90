"""What each line holds on one card: now, at the peak and at the latest failure.

Its size follows the number of lines, and never the time that has passed.
"""

from __future__ import annotations

from vramcap_lines import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vramcap_lines import Line

    # Bytes and blocks.
    Held = dict[Line, tuple[int, int]]

_MOST_LINES = 16
_MOST_CLIMBS = 4096
_MOST_HIGHS = 48


class Climb:
    """When one line's bytes reached new highs."""

    def __init__(self) -> None:
        self.highs: list[tuple[float, int]] = []
        self._last_block = self._blocks = self._repeats = 0

    def count(self, block: int) -> None:
        self._blocks += 1
        self._repeats += block == self._last_block
        self._last_block = block

    def note(self, at: float, size: int) -> None:
        if self.highs and size <= self.highs[-1][1]:
            return
        self.highs.append((max(at, self.highs[-1][0]) if self.highs else at, size))
        if len(self.highs) > _MOST_HIGHS:
            step = (size - self.highs[0][1]) / (_MOST_HIGHS // 2)
            kept = self.highs[:1]
            for high in self.highs[1:-1]:
                if high[1] - kept[-1][1] >= step:
                    kept.append(high)
            self.highs = [*kept, self.highs[-1]]

    def describe(self, until: float) -> dict[str, object]:
        """What the command judges the line's growth by. Times are milliseconds before `until`."""
        highs = [(round((until - at) * 1000, 3), size) for at, size in self.highs if at <= until]
        return {"highs": highs, "is_even": self._repeats >= 0.8 * self._blocks > 0}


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
        # The time of the latest allocation, so that an idle program has not stopped growing.
        self.at = 0.0
        self.highest = 0
        self._climbs: dict[Line, Climb] = {}
        self._peak: Moment | None = None
        self._is_at_peak = False
        self._failure: dict[str, object] | None = None
        # How many blocks were made after the failure, and until when those have been counted.
        self._later_blocks, self._counted_until = 0, 0.0

    def restart(self, at: float, held: Held, reserved: int) -> None:
        """Goes on from this state, after changes that were not seen."""
        self._keep_peak()
        self.held = {line: it for line, it in held.items() if it[0] > 0}
        self.live, self.reserved = sum(size for size, _ in self.held.values()), reserved
        self.at = at
        for line in self.held:
            self._rose(line)

    def add(self, at: float, line: Line, size: int) -> None:
        held, blocks = self.held.get(line, (0, 0))
        self.held[line] = held + size, blocks + 1
        self.live += size
        self.at = at
        self._rose(line)
        self._climbs[line].count(size)
        if self._failure and at > self._counted_until:
            self._later_blocks, self._counted_until = self._later_blocks + 1, at

    def remove(self, line: Line, size: int) -> None:
        self._keep_peak()
        held, blocks = self.held.pop(line, (0, 0))
        if held > size:
            self.held[line] = held - size, blocks - 1
        self.live -= min(held, size)

    def _rose(self, line: Line) -> None:
        if line not in self._climbs:
            if len(self._climbs) >= _MOST_CLIMBS + len(self.held):
                self._climbs = {key: it for key, it in self._climbs.items() if key in self.held}
            self._climbs[line] = Climb()
        self._climbs[line].note(self.at, self.held[line][0])
        if self.live > self.highest:
            self.highest, self._is_at_peak = self.live, True

    def _keep_peak(self) -> None:
        """The lines are copied when use turns down, and not at each step on the way up."""
        if self._is_at_peak:
            self._peak, self._is_at_peak = Moment(self), False

    def fail(self, at: float, line: Line, size: int) -> None:
        request = {**describe(line), "bytes": size, "blocks": 1}
        self._failure = {**self._describe(Moment(self)), "request": request}
        self._failure["at_unix_ms"] = round(at * 1000)
        self._later_blocks, self._counted_until = 0, max(at, self.at)

    def describe(self) -> dict[str, object]:
        self._keep_peak()
        latest = self._describe(Moment(self))
        peak = self._describe(self._peak) if self._peak else latest
        moments = {"peak": peak, "failure": self._failure, "latest": latest}
        return {**moments, "later_blocks": self._later_blocks}

    def _describe(self, moment: Moment) -> dict[str, object]:
        largest = sorted(moment.held.items(), key=lambda it: -it[1][0])[:_MOST_LINES]
        lines = []
        for line, (size, blocks) in largest:
            history = self._climbs.get(line, Climb()).describe(moment.at)
            lines.append({**describe(line), "bytes": size, "blocks": blocks, "history": history})
        return {
            "at_unix_ms": round(moment.at * 1000),
            "live": moment.live,
            "cached": max(moment.reserved - moment.live, 0),
            "lines": lines,
        }
