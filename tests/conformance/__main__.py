"""Checks the driver's behaviour, and vramcap on top of it, on a GPU or on the simulated card."""

import argparse
import collections
import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from . import card, checks, costs, experiments, forecasts, record, unified
from .case import Case, Failed, Json, expect
from .checks.judge import NEEDED_FREE
from .cuda import MIB
from .machine import Machine, clean_environment

ROOT = Path(__file__).resolve().parents[2]
SUITE_SECONDS = 450
CASES = costs.CASES + experiments.CASES + checks.CASES + unified.CASES + forecasts.CASES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="run only the cases whose names start like this")
    add("--list", action="store_true", help="list the cases")
    for flag, text in {
        "--simulate": f"use a simulated card, by name or size; default: {card.USUAL}",
        "--dry-run": "--simulate, with stand-ins for JAX, CuPy and TensorRT",
    }.items():
        add(flag, nargs="?", const="", metavar="CARD", help=text)
    add("--compare", type=Path, metavar="RECORD", help="hold the simulated driver to a record")
    add("--record", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    add("--vramcap", type=Path, help="default: from target/release, else target/debug")
    add("--replay", type=Path, help="default: examples/replay in the same folders")
    add("--nvcc", help="default, on a GPU: from PATH, else /usr/local/cuda/bin")
    add("--timeout", type=float, default=60, help="seconds for each child; default: %(default)s")
    options = parser.parse_args()
    options.card = None
    for word in (options.simulate, options.dry_run):
        if word and any(case.name.startswith(word) for case in CASES):
            # As in `--simulate spill`, where no card is named.
            options.names.append(word)
        elif word:
            options.card = word
    return options


def say(text: str) -> None:
    """The record is still written when nobody reads stdout."""
    printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{printable}\n".encode())


def find_program(given: Path | None, name: str) -> Path:
    places = (
        [given] if given else [ROOT / "target" / build / name for build in ("release", "debug")]
    )
    for path in places:
        if path.is_file() and os.access(path, os.X_OK):
            return path.resolve()
    raise Failed(
        f"no program at {' or '.join(map(str, places))}; "
        "build with `cargo build --release --bins --examples`"
    )


def choose(cases: list[Case], names: list[str]) -> list[Case]:
    for name in names:
        expect(any(case.name.startswith(name) for case in cases), f"no case starts with {name!r}")
    return [case for case in cases if case.name.startswith(tuple(names) or "")]


def run_case(case: Case, machine: Machine) -> Json:
    start = time.monotonic()
    reason = unified.reason_to_skip(case.name, machine.card)
    entry = {"status": "skipped", "note": reason} if reason else case.run(machine)
    note = f"  ({entry['note']})" if "note" in entry else ""
    say(f"{entry['status']:9}{time.monotonic() - start:5.1f} s  {case.name}{note}")
    return entry


def check(machine: Machine, cases: list[Case], path: Path) -> bool:
    free = machine.card["free"]
    expect(free >= NEEDED_FREE, f"{NEEDED_FREE // MIB} MiB must be free, not {free // MIB} MiB")
    results = record.begin(machine)
    say(f"{machine.card['name']}, driver {machine.card['driver']}: {results['source']}")
    record.write(results, path)
    for case in cases:
        results["results"][case.name] = run_case(case, machine)
        record.write(results, path)
    counts = collections.Counter(entry["status"] for entry in results["results"].values())
    say(f"{', '.join(f'{count} {status}' for status, count in counts.items())}; see {path}")
    if not machine.card["simulated"]:
        say("Please send us that file, whatever failed. It names no user, host or folder.")
    return "failed" not in counts


def compare(machine: Machine, cases: list[Case], path: Path) -> bool:
    recorded = record.read(path)
    card.attach(machine, card.simulate(machine, recorded["card"]["simulator"]))
    found = record.differences(recorded, {case.name: case.run(machine) for case in cases})
    say("\n".join([*found, f"{len(found)} difference(s) between {path} and the simulated driver"]))
    return not found


def main(options: argparse.Namespace) -> bool:
    cases = choose(experiments.CASES if options.compare else CASES, options.names)
    if options.list:
        say("\n".join(case.name for case in cases))
        return True
    expect("libvramcap" not in os.environ.get("LD_PRELOAD", ""), "start this outside vramcap")
    with clean_environment() as scratch:
        machine = Machine(
            vramcap=find_program(options.vramcap, "vramcap"),
            replay=find_program(options.replay, "examples/replay"),
            scratch=scratch,
            deadline=time.monotonic() + SUITE_SECONDS,
            timeout=options.timeout,
            dry_run=options.dry_run is not None,
            nvcc=options.nvcc,
        )
        if options.compare:
            return compare(machine, cases, options.compare)
        if options.simulate is not None or machine.dry_run:
            settings = {"CARDS": options.card} if options.card else {}
            card.attach(machine, card.simulate(machine, settings))
        else:
            card.attach(machine)
        if not machine.nvcc and not machine.card["simulated"]:
            machine.nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        return check(machine, cases, options.record)


if __name__ == "__main__":
    # Unwinding kills the running child, which is in a session of its own.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(0 if main(parse_options()) else 1)
    except Failed as reason:
        print(f"gpu-check: {reason}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
