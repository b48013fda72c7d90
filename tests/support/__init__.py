"""Paths and constants that the tests share."""

import os
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("VRAMCAP_TEST_BUILD", ROOT / "target/debug"))
VRAMCAP = BUILD / "vramcap"
EXAMPLES = BUILD / "examples"
DEPS = Path(os.environ.get("VRAMCAP_TEST_DEPS", Path.home() / ".cache/vramcap-test-deps"))

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
OUT_OF_MEMORY = 2


def round_up(size, unit):
    return -(-size // unit) * unit


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
