"""Measures what vramcap costs, beside other preloads, on a driver that does no work."""

import argparse
import json
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from .build import compile_parts, release_library
from .measure import CORES, HAMI, Column, Failure, Runner, Sample, all_columns
from .results import Results, markdown, summarise
from .rows import Job, Row, Section, all_rows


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
    add("--hami", type=library_path, metavar="PATH", help="HAMi-core's libvgpu.so, to compare")
    add("--rounds", type=int, help="samples for each figure (default: 5, or 1 with --quick)")
    add("--cpu-time", action="store_true", help="use CPU time in every loop, for a busy machine")
    add("--quick", action="store_true", help="a smoke run, whose figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 1 if options.quick else 5
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = all_rows(options.quick)
    options.rows = [row for row in rows if not options.only or options.only.search(row.name)]
    if not options.rows:
        parser.error(f"no row matches {options.only.pattern!r}: see --list")
    return options


def measure(runner: Runner, rows: list[Row], columns: list[Column], rounds: int) -> Results:
    samples: dict[Job, dict[str, list[Sample]]] = {
        row.job: {column.name: [] for column in columns} for row in rows
    }
    for index in range(rounds):
        print(f"round {index + 1} of {rounds}", file=sys.stderr)
        first = index % len(columns)
        for job, by_column in samples.items():
            for column in columns[first:] + columns[:first]:
                if column.name not in by_column:
                    continue
                try:
                    by_column[column.name].append(runner.sample(job, column))
                except Failure as failure:
                    if column.name != HAMI:
                        raise
                    # Another project's fault costs it the row, and not us the run.
                    print(f"bench: {str(failure).strip()}", file=sys.stderr)
                    del by_column[HAMI]
    query_times = runner.query_times()
    return {row: summarise(row, samples[row.job], query_times) for row in rows}


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def run(options: argparse.Namespace, parts: Path) -> None:
    compile_parts(parts)
    columns = all_columns(parts, options.library or release_library(), options.hami)
    runner = Runner(parts, 2 if options.quick else 25, options.cpu_time)
    results = measure(runner, options.rows, columns, options.rounds)
    if options.json:
        figures = {
            row.name: {name: asdict(cell) for name, cell in cells.items()}
            for row, cells in results.items()
        }
        options.json.write_text(json.dumps(figures, indent=1))
    cpu_timed = {
        row
        for row in results
        if runner.uses_cpu_time(row.job)
        and not (row.section is Section.MEMORY or row.is_first_allocation)
    }
    print(
        f"{processor()}, {CORES} cores, {' '.join(platform.libc_ver())}, on the do-nothing driver.",
        f"Medians of {options.rounds} ± the median deviation; + is what is added to no preload.",
        *(["A smoke run: the figures mean nothing."] if options.quick else []),
        end="\n\n",
    )
    print("\n".join(markdown(results, columns, cpu_timed)), end="")


def main() -> None:
    options = parse_arguments()
    if options.list:
        print("\n".join(row.name for row in options.rows))
        return
    try:
        with tempfile.TemporaryDirectory(prefix="vramcap-bench-") as parts:
            run(options, Path(parts))
    except (Failure, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
