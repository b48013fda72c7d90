"""What is measured, and the targets that it is held to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

SMALL, PAGE = 4 << 10, 2 << 20
LIVE_COUNTS, QUICK_LIVE_COUNTS = (1_000, 100_000, 1_000_000), (100, 1_000, 10_000)
KINDS = {
    "plain 4 KiB": ("plain", SMALL),
    "plain 2 MiB": ("plain", PAGE),
    "async 4 KiB": ("async", SMALL),
    "VMM 2 MiB": ("vmm", PAGE),
}


class Target(Enum):
    """A description, and the most that may be added in the unit of its rows.

    For growth it is the most that the cost may be multiplied by.
    """

    STEADY = "Added per allocation or free, in a group too", 150
    MANY_BLOCKS = "The same with 1,000,000 live blocks", 400
    CONTENDED = "The same with threads or members contending", 400
    GROWTH = "Ten times the blocks, handles, modules, queued frees, pools, graphs or members", 2
    # It may look at each member once, and each look may cost twice as much.
    REFUSAL = "A refusal, with ten times the members", 20
    MEMORY = "Memory per live block", 96
    LAUNCH = "Added per kernel launch or copy", 0
    DLSYM = "Added per unrelated `dlsym`", 10
    START = "Added to the start of a process that never uses CUDA", 300

    def __init__(self, description: str, most: int) -> None:
        self.description, self.most = description, most


class Section(Enum):
    BLOCKS = "Per allocation or free", "ns"
    CALLS = "Per call", "ns"
    CHURN = "Per allocation or free among live blocks, churning one block", "ns"
    REPLACE = "Per allocation or free among live blocks, replacing them at random", "ns"
    CONTENTION = "Per allocation or free, contending", "ns"
    GROWTH = "Per call, at one size and at ten times that", "ns"
    MEMORY = "Resident memory per live block", "B"
    START = "Start", "µs"

    def __init__(self, heading: str, unit: str) -> None:
        self.heading, self.unit = heading, unit


@dataclass(frozen=True)
class Job:
    """One way to run the workload. Rows with the same job share its samples."""

    step: str
    size: int = PAGE
    live: int = 0
    threads: int = 1
    processes: int = 1
    # Other processes that hold memory in the same group, where the column has one.
    idle_members: int = 0

    @property
    def workers(self) -> int:
        return self.threads * self.processes

    @property
    def operations_per_step(self) -> int:
        if self.step == "queue_frees":
            return 2 * self.live
        return 2 if self.step.startswith(("churn", "replace")) else 1


@dataclass(frozen=True)
class Row:
    section: Section
    name: str
    job: Job
    target: Target | None = None
    is_first_allocation: bool = False
    # The row that is a tenth the size of this one.
    smaller: "Row | None" = None


# What grows, and the job at the smaller of its two sizes.
AXES = {
    "blocks": Job("replace_plain", live=1_000),
    "mapped handles": Job("replace_mapping", live=1_000),
    "modules": Job("replace_module", SMALL, live=1_000),
    "queued frees": Job("queue_frees", live=500),
    "pools, an allocation": Job("churn_in_pools", 256, live=100),
    "pools, a synchronisation": Job("synchronise", 256, live=100),
    "graphs": Job("launch_graphs", live=1_000),
    "members, an allocation": Job("churn_plain", idle_members=100),
    "members, a refusal": Job("refuse", idle_members=100),
}


def growth_row(axis: str, job: Job, scale: float) -> Row:
    job = replace(job, live=round(job.live * scale), idle_members=round(job.idle_members * scale))
    return Row(Section.GROWTH, f"growth in {axis}: {job.live or job.idle_members:,}", job)


def growth_rows(scale: float) -> Iterator[Row]:
    for axis, job in AXES.items():
        smaller = growth_row(axis, job, scale)
        target = Target.REFUSAL if job.step == "refuse" else Target.GROWTH
        yield smaller
        yield replace(growth_row(axis, job, 10 * scale), target=target, smaller=smaller)


def all_rows(quick: bool) -> Iterator[Row]:
    live_counts = QUICK_LIVE_COUNTS if quick else LIVE_COUNTS
    for name, (kind, size) in KINDS.items():
        yield Row(Section.BLOCKS, name, Job(f"churn_{kind}", size), Target.STEADY)
    yield Row(Section.BLOCKS, "VMM 2 MiB, mapped", Job("churn_mapped"), Target.STEADY)

    yield Row(Section.CALLS, "cuMemGetInfo", Job("get_info"))
    yield Row(Section.CALLS, "kernel launch", Job("launch_kernel"), Target.LAUNCH)
    yield Row(Section.CALLS, "copy", Job("copy"), Target.LAUNCH)
    yield Row(Section.CALLS, "graph launch", Job("launch_graph"))
    yield Row(Section.CALLS, "stream synchronisation", Job("synchronise"))
    yield Row(Section.CALLS, "dlsym in a handle", Job("look_up"), Target.DLSYM)
    yield Row(Section.CALLS, "dlsym in RTLD_DEFAULT", Job("look_up_default"), Target.DLSYM)

    for name, (kind, size) in KINDS.items():
        for live in live_counts:
            is_few = live == live_counts[0]
            among = f"{name}, {live:,} live"
            churn, random = (Job(f"{how}_{kind}", size, live) for how in ("churn", "replace"))
            target = Target.STEADY if is_few else Target.MANY_BLOCKS
            yield Row(Section.CHURN, f"{among}, churn", churn, target)
            yield Row(Section.REPLACE, f"{among}, random", random, target)
            # Resident size moves in pages, which is too coarse to judge a few blocks by.
            yield Row(Section.MEMORY, f"{among}, memory", churn, None if is_few else Target.MEMORY)

    for name, (kind, size) in KINDS.items():
        is_swept = (kind, size) == ("plain", PAGE)
        counts = {
            "threads": (1, 2, 4, 8, 16) if is_swept else (2, 16),
            "processes": (1, 2, 4, 8, 16, 32) if is_swept else (2,),
        }
        for what, numbers in counts.items():
            for number in numbers:
                job = Job(f"churn_{kind}", size, **{what: number})
                contended = Target.CONTENDED if number > 1 else None
                yield Row(Section.CONTENTION, f"{name}, {what}: {number}", job, contended)

    yield from growth_rows(0.02 if quick else 1)

    yield Row(Section.START, "process start, no CUDA", Job("start_process"), Target.START)
    yield Row(Section.START, "cuInit to first allocation", Job("get_info"), None, True)
