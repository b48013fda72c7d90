"""Runs the workload under each preload, and turns its output into a sample."""

import json
import os
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from .rows import Job, Row, Section

LIMIT_GIB = 16 << 10
CORES = len(os.sched_getaffinity(0))
BASELINE, ALONE, REPORTING, HAMI = "no preload", "vramcap", "with a report", "HAMi-core"


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Column:
    name: str
    preload: Path | None = None
    # {folder} stands for a new folder for each sample.
    variables: dict[str, str] = field(default_factory=dict)
    # Something that must be in that folder afterwards, to show that the settings took effect.
    leaves: str | None = None

    @property
    def is_limiter(self) -> bool:
        return bool(self.variables)

    @property
    def is_ours(self) -> bool:
        return "VRAMCAP_LIMIT" in self.variables


def all_columns(parts: Path, library: Path, hami: Path | None) -> list[Column]:
    ours = {"VRAMCAP_LIMIT": f"{LIMIT_GIB}GiB", "VRAMCAP_STATE_DIR": "{folder}/state"}
    report = {"VRAMCAP_REPORT": "{folder}/report.json"}
    columns = [
        Column(BASELINE),
        Column("forwarder", parts / "libforwarder.so"),
        Column(ALONE, library, ours),
        Column("in a group", library, ours | {"VRAMCAP_GROUP": "bench"}, "state"),
        Column("three levels", library, ours | {"VRAMCAP_GROUP": "a/b/bench"}, "state"),
        Column(REPORTING, library, ours | report, "report.json"),
    ]
    if hami:
        theirs = {
            "CUDA_DEVICE_MEMORY_LIMIT": f"{LIMIT_GIB}g",
            "CUDA_DEVICE_MEMORY_SHARED_CACHE": "{folder}/cache",
            "CUDA_REDIRECT": str(hami),
            "LIBCUDA_LOG_LEVEL": "0",
        }
        columns.append(Column(HAMI, hami, theirs, "cache"))
    return columns


@dataclass(frozen=True)
class Sample:
    operation_ns: float
    first_allocation_ns: float
    grown_bytes: int
    queries_per_operation: dict[str, float]
    capped: bool
    # The timed function's address lies in the driver, so nothing can have been added to it.
    direct: bool

    def figure(self, row: Row) -> float:
        if row.section is Section.MEMORY:
            return self.grown_bytes / (row.job.live - 1)
        nanoseconds = self.first_allocation_ns if row.is_first_allocation else self.operation_ns
        return nanoseconds / 1000 if row.section.unit == "µs" else nanoseconds


@dataclass(frozen=True)
class Runner:
    parts: Path
    milliseconds: float
    always_cpu_time: bool

    def uses_cpu_time(self, job: Job) -> bool:
        return self.always_cpu_time or job.workers > CORES

    def execute(self, column: Column, program: str, *arguments: object) -> str:
        # Groups live in memory by default, and a file on disk would cost page faults.
        with tempfile.TemporaryDirectory(prefix="vramcap-bench-", dir="/dev/shm") as folder:
            environment = {"LD_LIBRARY_PATH": str(self.parts), "HOME": folder}
            for name, value in column.variables.items():
                environment[name] = value.replace("{folder}", folder)
            if column.preload:
                environment["LD_PRELOAD"] = str(column.preload)
            command = [str(word) for word in (self.parts / program, *arguments)]
            done = subprocess.run(
                command, check=False, env=environment, capture_output=True, text=True, timeout=120
            )
            what = f"{column.name}: {program} {' '.join(command[1:])}"
            if done.returncode:
                raise Failure(f"{what} ended with status {done.returncode}\n{done.stderr}")
            if column.leaves and not Path(folder, column.leaves).exists():
                raise Failure(f"{what} left no {column.leaves}\n{done.stderr}")
            return done.stdout

    def query_times(self) -> dict[str, float]:
        return dict(json.loads(self.execute(Column(BASELINE), "query_times")))

    def sample(self, job: Job, column: Column) -> Sample:
        # Long enough for every worker to get the CPU many times over.
        milliseconds = self.milliseconds * min(4, max(1, job.workers / CORES))
        idle_members = job.idle_members if "VRAMCAP_GROUP" in column.variables else 0
        shape = job.step, job.size, job.live, job.threads, job.processes, idle_members
        settings = milliseconds, LIMIT_GIB << 30, self.parts / "idle"
        output = self.execute(column, "workload", *shape, *settings)
        workers = [json.loads(line) for line in output.splitlines()]
        if [worker["capped"] for worker in workers] != [column.is_limiter] * job.workers:
            state = "not in force" if column.is_limiter else "in force with no limiter"
            raise Failure(f"{column.name}: the limit was {state} in {job}")
        operations = sum(worker["steps"] for worker in workers) * job.operations_per_step
        clock = "cpu_ns" if self.uses_cpu_time(job) else "wall_ns"
        queries = sum((Counter(worker["queries"]) for worker in workers), Counter[str]())
        return Sample(
            operation_ns=sum(worker[clock] for worker in workers) / operations,
            first_allocation_ns=workers[0]["first_allocation_ns"],
            grown_bytes=workers[0]["grown_bytes"],
            queries_per_operation={name: count / operations for name, count in queries.items()},
            capped=bool(workers[0]["capped"]),
            direct=bool(workers[0]["direct"]),
        )
