"""Seeded random sequences of calls. VRAMCAP_TEST_SEEDS runs more of them."""

import os
import sys

import pytest
from support import KIB, MIB, ROOT

SEEDS = range(int(os.environ.get("VRAMCAP_TEST_SEEDS", "2")))
CONTEXT = 20 * MIB


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("page", "chunk"), [(2 * MIB, 32 * MIB), (512 * KIB, 8 * MIB)])
@pytest.mark.parametrize("overhead", ["auto", CONTEXT])
@pytest.mark.parametrize("order", ["turns", "race"])
def test_random_calls_keep_to_the_cards_own_count(bench, seed, page, chunk, overhead, order):
    bench.configure(sim_cards="12GiB,12GiB", sim_page=page, sim_chunk=chunk, sim_context=CONTEXT)
    environment = bench.environment(preload=True, limit=512 * MIB, overhead=overhead, log="off")
    script = ROOT / "tests/support/random_calls.py"
    done = bench.execute(sys.executable, script, seed, 4000, order, env=environment)
    assert done.returncode == 0, done.stderr
    granted, refused = map(int, done.stdout.split())
    assert granted > 500 and refused > 20
