"""Finds leaks: memory that outlives the turn of the loop that made it, turn after turn.

A loop has turned when the program comes back to a site. One call of a model is one turn, however
many layers it has. Allocations are the only clock here, so speed plays no part.
"""

from __future__ import annotations

from vramcap_lines import is_in_a_loop, is_users, joins_on, may_repeat, only_converts
from vramcap_sites import OPTIMIZER, WEIGHTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    from vramcap_lines import Line
    from vramcap_owners import Graphs
    from vramcap_sites import Site

    # How many calls came before, and how often this one has been back to its first site. That is a
    # new call with nothing between the two, or else the next of a stack of like layers.
    Turn = tuple[int, int]
    Item = TypeVar("Item")

LEAST_TURNS = 4
_MOST_IDLE = 8192
_SEQUENTIAL = "/torch/nn/modules/container.py"


class Kept:
    """What one place holds, and how what it carries from turn to turn has risen."""

    def __init__(self, site: Site, at: float, clock: int) -> None:
        self.site = site
        self.bytes = self.blocks = 0
        # How many of its blocks each turn made.
        self.turns: dict[Turn, int] = {}
        # The last few turns that came here, and the last few calls in which it rose.
        self.visits: list[Turn] = []
        self.rising_calls: list[int] = []
        self.highest = self.first_carried = self.rises = 0
        self.began = self.rose = at
        self.turn_clock = self.rise_clock = clock
        self.longest_pause = 0
        # The most that the whole program had held by the latest rise.
        self.peak = 0
        # The rises after a model had run, and those after that or any other work.
        self.model_rises = self.work_rises = 0
        self.size = self.like_sizes = self.sizes = 0

    def begin_turn(
        self, turn: Turn, at: float, clock: int, peak: int, ran_a_model: bool, worked: bool
    ) -> None:
        self.turn_clock, self.visits = clock, _latest(self.visits, turn)
        if self.bytes > self.highest:
            self.longest_pause = max(self.longest_pause, clock - self.rise_clock)
            self.first_carried = self.first_carried or self.bytes
            self.highest, self.rise_clock, self.rose, self.peak = self.bytes, clock, at, peak
            self.rises += 1
            self.model_rises += ran_a_model
            self.rising_calls = _latest(self.rising_calls, turn[0])
            # A loop that loads frees the originals of what it converts, and that is no work.
            self.work_rises += ran_a_model or (worked and not only_converts(self.site.line))

    def carried(self) -> int:
        """Leaves out what the turn under way has taken, which it may yet give back."""
        return min(self.bytes, self.highest)

    def is_rising(self, clock: int) -> bool:
        """A cache that is full, and a loop that has ended, are overdue with their next rise."""
        is_due = clock - self.rise_clock <= 2 * self.longest_pause
        return self.rises >= LEAST_TURNS - 1 and is_due


class Leak:
    """The sites that keep what they take, and the line of the user's that they are put down to."""

    def __init__(self, sites: dict[Site, Kept], is_by_graph: bool) -> None:
        self.sites, self.is_by_graph = sites, is_by_graph

    def lines(self) -> list[Line]:
        """The line to change, and then its callers. The inside of a model is not at fault."""
        held: dict[tuple[Line, ...], int] = {}
        for site, kept in self.sites.items():
            made = (at + 1 for at, it in enumerate(site.call) if it[2] == "__init__")
            outside = site.call[max(made, default=0) if site.part == WEIGHTS else 0 :]
            lines = tuple(it for it in outside if is_users(it[0])) or tuple(site.users_lines)
            held[lines] = held.get(lines, 0) + kept.bytes
        largest = list(max(held, key=lambda it: held[it]))
        # A graph has all that its helpers took, and is kept by the loop that calls them.
        loops = (at for at, it in enumerate(largest) if self.is_by_graph and is_in_a_loop(it))
        return largest[next(loops, 0) :]

    def growth(self, line: Line | None = None) -> dict[str, object] | None:
        """Of the whole leak, or of the part that `line` allocates."""
        parts = [it for site, it in self.sites.items() if line in (None, site.line)]
        if not parts:
            return None
        largest = max(parts, key=lambda it: it.bytes)
        is_at_work = largest.work_rises >= LEAST_TURNS - 1
        return {
            "bytes": sum(max(it.carried() - it.first_carried, 0) for it in parts),
            "over_ms": max(round(1000 * (largest.rose - largest.began)), 1),
            "is_even": largest.like_sizes >= 0.8 * largest.sizes,
            # One operator may take several blocks, with no work between them.
            "turns": (largest.work_rises if is_at_work else largest.rises) - 1,
            "is_at_work": is_at_work or self.is_by_graph,
            "is_by_graph": self.is_by_graph,
        }


class Loops:
    def __init__(self) -> None:
        self.blocks: dict[int, tuple[Site, int, Turn]] = {}
        self._kept: dict[object, Kept] = {}
        self._clock = self._calls = self._model_clock = self._live = self._peak = 0
        # For the main thread and for the others: the call under way, its first site, and its turn.
        self._running: dict[str, tuple[tuple[Line, ...], Site | None, Turn]] = {}
        # The last two lines to give a block back, and when.
        self._freed: list[tuple[Line, int]] = []
        self._has_missed = False

    def add(self, at: float, site: Site, address: int, size: int) -> None:
        self._clock += 1
        if site.is_in_model:
            self._model_clock = self._clock
        kept, turn = self._kept_by(site, at), self._turn_of(site)
        if turn not in kept.visits[-1:] and not site.is_backward:
            worked = any(it != site.line and clock >= kept.turn_clock for it, clock in self._freed)
            ran_a_model = self._model_clock > kept.turn_clock
            kept.begin_turn(turn, at, self._clock, self._peak, ran_a_model, worked)
        kept.like_sizes, kept.sizes = kept.like_sizes + (size == kept.size), kept.sizes + 1
        kept.size = size
        self._hold(kept, address, site, size, turn)

    def remove(self, address: int) -> None:
        if address not in self.blocks:
            return
        site, size, turn = self.blocks.pop(address)
        kept = self._kept[site.place]
        kept.bytes, kept.blocks, site.blocks = kept.bytes - size, kept.blocks - 1, site.blocks - 1
        self._live -= size
        kept.turns[turn] -= 1
        if not kept.turns[turn]:
            del kept.turns[turn]
        others = [it for it in self._freed if it[0] != site.line]
        self._freed = [*others[-1:], (site.line, self._clock)]

    def catch_up(self, at: float, live: dict[int, tuple[Site, int]], has_missed: bool) -> None:
        """Goes on from these blocks, some of which were not seen to be made."""
        for address in [key for key, it in self.blocks.items() if live.get(key) != it[:2]]:
            self.remove(address)
        self._calls += 1
        inside_models = self._calls
        for address, (site, size) in live.items():
            if address in self.blocks:
                continue
            kept, call = self._kept_by(site, at), inside_models
            # Inside a model, nothing tells the blocks of many calls from those of many layers.
            if has_missed and not (site.is_in_model or site.is_backward):
                call = self._calls = self._calls + 1
                kept.begin_turn(
                    (call, 0), at, self._clock, self._peak, ran_a_model=False, worked=True
                )
            self._hold(kept, address, site, size, (call, 0))
        if has_missed:
            # A call that was under way may still be, as a long `generate` is.
            self._running = {key: (it[0], None, it[2]) for key, it in self._running.items()}
            self._has_missed = True

    def _hold(self, kept: Kept, address: int, site: Site, size: int, turn: Turn) -> None:
        self.remove(address)
        self.blocks[address] = site, size, turn
        kept.bytes, kept.blocks, site.blocks = kept.bytes + size, kept.blocks + 1, site.blocks + 1
        kept.turns[turn] = kept.turns.get(turn, 0) + 1
        self._live += size
        self._peak = max(self._peak, self._live)

    def _kept_by(self, site: Site, at: float) -> Kept:
        kept = self._kept.get(site.place)
        if kept is None:
            if len(self._kept) > _MOST_IDLE + len(self.blocks):
                self._kept = {key: it for key, it in self._kept.items() if it.blocks}
            kept = self._kept[site.place] = Kept(site, at, self._clock)
        return kept

    def _turn_of(self, site: Site) -> Turn:
        thread = site.stack[-1][2] if site.stack else ""
        call, first, turn = self._running.get(thread, (None, None, (0, 0)))
        if call != site.call or not site.is_in_model:
            self._calls += 1
            # After events were missed, this may be the middle of a call.
            first = None if call is None and self._has_missed else site
            turn = self._calls, 0
        elif site is first:
            turn = turn[0], turn[1] + 1
        self._running[thread] = site.call, first, turn
        return turn

    def leak(self, refused: int = 0, graphs: Graphs | None = None) -> Leak | None:
        """`graphs` is known only at a failure. It tells many passes from one with many layers."""
        found = {it.site: it for it in self._kept.values() if self._leaks(it, graphs)}
        by_graph = dict.fromkeys(found, 0)
        for address, (site, size, _) in self.blocks.items() if graphs and found else ():
            first = self._kept[site.place].site
            if graphs and first in found and first.part != WEIGHTS and graphs.may_keep(address):
                by_graph[first] += size
        if graphs and graphs.passes < LEAST_TURNS - 1:
            found = {site: it for site, it in found.items() if 2 * by_graph[site] < it.bytes}
        need = self._live + refused - sum(it.carried() for it in found.values())
        # Where the rest needs more than ever fitted, this turn is too large, leak or no leak.
        if not found or need > max(it.peak for it in found.values()):
            return None
        whole = sum(it.bytes for it in found.values())
        return Leak(found, 2 * sum(by_graph[site] for site in found) > whole)

    def _leaks(self, kept: Kept, graphs: Graphs | None) -> bool:
        site = kept.site
        if not (kept.bytes and kept.is_rising(self._clock)):
            return False
        if site.part in (WEIGHTS, OPTIMIZER) and kept.model_rises < LEAST_TURNS - 1:
            return False
        # What is joined on to an earlier turn's tensor lives on in the new one.
        is_joined = bool(site.stack) and joins_on(site.stack[0])
        calls = kept.rising_calls if is_joined else ()
        if max(len(calls), len({call for call, _ in kept.turns})) >= LEAST_TURNS - 1:
            return True
        if not (graphs and site.is_in_model and (is_joined or len(kept.turns) >= LEAST_TURNS - 1)):
            return False
        # The oldest turn may hold only a workspace, which cuBLAS takes once and keeps.
        since = (max(kept.turns)[0], 0) if is_joined else sorted(kept.turns)[1]
        return self._were_calls(kept, since, graphs.layers)

    def _were_calls(self, kept: Kept, since: Turn, layers: int) -> bool:
        """Whether turns with nothing between them were several calls, and not the layers of one.

        That takes a loop around the call, and returns to a place that no one call comes back to.
        """
        if not any(map(is_in_a_loop, kept.site.call)):
            return False
        for other in self._kept.values():
            if not (other.site.is_in_model and other.site.call == kept.site.call):
                continue
            if sum(it >= since for it in other.visits) < LEAST_TURNS - 1:
                continue
            loops = may_repeat(other.site.in_model)
            is_a_sequence = all(file.endswith(_SEQUENTIAL) for file, _, _ in loops)
            if not loops or (is_a_sequence and len(kept.turns) > layers):
                return True
        return False


def _latest(items: list[Item], item: Item) -> list[Item]:
    """The last few that differ, which is enough to show a leak."""
    return items if item in items[-1:] else [*items, item][1 - LEAST_TURNS :]
