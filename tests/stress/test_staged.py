"""Races that are too rare to meet by chance, staged by stopping calls in the simulated driver."""

import pytest
from support import KIB, MIB, OUT_OF_MEMORY
from support.program import OUT
from support.staging import Call


def current_context(program):
    return program.ok("cuCtxGetCurrent", OUT)


class TestAThreadThatIsStuckInTheDriverStopsNoOther:
    """A real call may wait for a kernel, which in turn waits for the program's next call."""

    @pytest.fixture
    def full(self, bench):
        """At its limit, with room for small blocks in one page."""
        program = bench.capped(limit="8MiB", overhead=0)
        program.alloc(4 * KIB)
        program.alloc(6 * MIB)
        return program

    def assert_a_small_block_is_granted(self, program):
        block = Call(program, "cuMemAlloc_v2", OUT, 4 * KIB, context=current_context(program))
        assert block.finish()[0] == 0

    def test_in_taking_back_a_block_that_missed_its_gap(self, full):
        # A block with a 32-bit address gets a page of its own, which there is no room for.
        context = current_context(full)
        stuck = Call(full, "cuMemAlloc", OUT, 4 * KIB, context=context, held_at="cuMemFree_v2")
        self.assert_a_small_block_is_granted(full)
        assert stuck.finish()[0] == OUT_OF_MEMORY
        assert full.used() == full.figure("process") == 8 * MIB

    def test_in_filling_a_gap(self, full):
        context = current_context(full)
        stuck = Call(full, "cuMemAlloc_v2", OUT, KIB, context=context, held_at="cuMemAlloc_v2")
        self.assert_a_small_block_is_granted(full)
        assert stuck.finish()[0] == 0
        assert full.used() == full.figure("peak") == 8 * MIB

    def test_in_trying_whether_wsl_overflows(self, bench):
        bench.configure(sim_wsl=1, sim_cards="1GiB", sim_pinned=0)
        program = bench.capped(spill="4GiB", headroom="64MiB", overhead=0)
        request, context = ("cuMemAlloc_v2", OUT, 1536 * MIB), current_context(program)
        stuck = Call(program, *request, context=context, held_at="cuMemFree_v2")
        assert Call(program, *request, context=context).finish()[0] == 0
        assert stuck.finish()[0] == 0
