"""Measures what vramcap costs: its own time, and the calls that it adds to real clients."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import calls, tracing, waiting
from .build import compile_parts, release_command, release_library
from .measure import Failure, Runner
from .results import markdown, medians
from .rows import all_rows


def library_path(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file")
    path = Path(text).resolve()
    if re.search("[ :]", str(path)):
        raise argparse.ArgumentTypeError(f"LD_PRELOAD cannot hold {str(path)!r}: a space or colon")
    return path


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--only", type=pattern, metavar="PATTERN", help="rows whose name this expression is in")
    add("--list", action="store_true", help="print the names of the rows, and measure nothing")
    add("--library", type=library_path, metavar="PATH", help="default: build the release library")
    add("--command", type=Path, metavar="PATH", help="default: build the release command")
    add("--pytorch", type=Path, metavar="PYTHON", help="a Python that has PyTorch: more rows")
    add("--vllm", type=Path, metavar="PYTHON", help="a Python that has vLLM: one more row")
    add("--rounds", type=int, help="samples for each figure (default: 5, or 1 with --quick)")
    add("--quick", action="store_true", help="a smoke run, whose figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 1 if options.quick else 5
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = all_rows(0.02 if options.quick else 1)
    options.rows = [row for row in rows if not options.only or options.only.search(row.name)]
    clients = [(it, options.pytorch) for it in calls.PYTORCH]
    clients += [(it, options.vllm) for it in calls.VLLM]
    options.clients = [
        (client, python)
        for client, python in clients
        if python and (not options.only or any(map(options.only.search, client.phases)))
    ]
    if options.only and not options.only.search(tracing.NAME):
        options.pytorch = None
    options.waiters = 3 if options.quick else 100
    if options.only and not options.only.search(waiting.NAME):
        options.waiters = 0
    if not (options.rows or options.pytorch or options.waiters or options.clients):
        parser.error(f"no row matches {options.only.pattern!r}: see --list")
    return options


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def run(options: argparse.Namespace, parts: Path) -> None:
    compile_parts(parts)
    library = options.library or (release_library() if options.rows else Path())
    runner = Runner(parts, library, 2 if options.quick else 50, options.rounds)
    results = {}
    for row in options.rows:
        print(f"measuring: {row.name}", file=sys.stderr)
        results[row] = runner.measure(row)
    figures = {row.name: medians(samples) for row, samples in results.items()}
    if options.waiters or options.pytorch or options.clients:
        command = options.command or release_command()
    if options.waiters:
        print(f"measuring: {waiting.NAME}", file=sys.stderr)
        seconds = 0.5 if options.quick else 2
        figures[waiting.NAME] = waiting.measure(command, options.waiters, seconds, options.rounds)
    if options.pytorch:
        print(f"measuring: {tracing.NAME}", file=sys.stderr)
        steps = 10 if options.quick else 500
        figures[tracing.NAME] = tracing.measure(command, options.pytorch, steps, options.rounds)
    added: calls.Figures = {}
    for client, python in options.clients:
        print(f"measuring: {next(iter(client.phases))}", file=sys.stderr)
        added |= calls.measure(client, command, python)
    if options.json:
        options.json.write_text(json.dumps(figures | added, indent=1))
    cores = len(os.sched_getaffinity(0))
    print(
        f"{processor()}, {cores} cores, {' '.join(platform.libc_ver())}.",
        "A smoke run: the figures mean nothing."
        if options.quick
        else f"Medians of {runner.rounds}.",
    )
    if added:
        print("\n".join(calls.markdown(added)))
    print("\n".join(markdown(results)))
    if options.waiters:
        print("\n".join(waiting.markdown(figures[waiting.NAME], options.waiters)))
    if options.pytorch:
        print("\n".join(tracing.markdown(figures[tracing.NAME])))


def main() -> None:
    options = parse_arguments()
    if options.list:
        names = [row.name for row in options.rows] + [waiting.NAME] * bool(options.waiters)
        names += [name for client, _ in options.clients for name in client.phases]
        print("\n".join(names))
        return
    try:
        with tempfile.TemporaryDirectory(prefix="vramcap-bench-") as parts:
            run(options, Path(parts))
    except (Failure, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
