"""What is measured: a row or more for each line of the table of costs."""

from dataclasses import dataclass, replace
from enum import Enum

SMALL, PAGE = 4 << 10, 2 << 20


@dataclass(frozen=True)
class Job:
    """One way to run the workload."""

    step: str
    size: int = PAGE
    live: int = 0
    members: int = 0
    """Other processes, which hold memory and sleep."""
    has_reserve: bool = False
    """They are in a sibling group that has a reserve, and not in the workload's own."""

    @property
    def count(self) -> int:
        return self.live or self.members

    @property
    def operations_per_step(self) -> int:
        if self.step == "queue_frees":
            return 2 * self.live
        return 2 if self.step.startswith(("churn", "replace")) else 1

    def scaled(self, factor: float) -> "Job":
        return replace(self, live=round(self.live * factor), members=round(self.members * factor))


class Kind(Enum):
    ADDED = "What vramcap adds to a step on the do-nothing driver, beside the same with no preload"
    DIRECT = "Whether a call goes straight to the driver"
    GROWTH = "How a step's whole cost grows with the size of the job"


@dataclass(frozen=True)
class Row:
    kind: Kind
    name: str
    jobs: tuple[Job, ...]
    """For growth, from the smallest to the largest."""
    goal: str = ""
    most_growth: int = 0


START_MEMBERS = "start_members"
"""The step of a job that is only the start of its members."""

ALLOCATIONS = {
    "plain 4 KiB": Job("churn_plain", SMALL),
    "plain 2 MiB": Job("churn_plain"),
    "async 4 KiB": Job("churn_async", SMALL),
    "VMM 2 MiB": Job("churn_vmm"),
    "VMM 2 MiB, mapped": Job("churn_mapped"),
}
HELD_THINGS = {
    "blocks": Job("replace_plain", live=1_000),
    "mapped handles": Job("replace_mapping", live=1_000),
    "modules": Job("replace_module", SMALL, live=1_000),
    "queued frees": Job("queue_frees", live=500),
    "pools, an allocation": Job("churn_in_pools", 256, live=100),
    "pools, a synchronisation": Job("synchronise", 256, live=100),
    "graphs": Job("launch_graphs", live=1_000),
}
AMONG_MEMBERS = {
    "members, a refusal": Job("refuse", members=100),
    "members, a request beside a reserve": Job("churn_plain", members=100, has_reserve=True),
}


def all_rows(scale: float) -> list[Row]:
    def growth(name: str, job: Job, most: int, factors: tuple[float, ...] = (1, 10)) -> Row:
        jobs = tuple(job.scaled(scale * factor) for factor in factors)
        return Row(Kind.GROWTH, name, jobs, most_growth=most)

    per_call = "about 1; about 5 with a report"
    return [
        *(Row(Kind.ADDED, name, (job,), per_call) for name, job in ALLOCATIONS.items()),
        Row(Kind.ADDED, "start of a process with no CUDA", (Job("start_process"),), "300"),
        Row(Kind.DIRECT, "kernel launch", (Job("launch_kernel"),)),
        Row(Kind.DIRECT, "copy", (Job("copy"),)),
        *(growth(name, job, 2) for name, job in HELD_THINGS.items()),
        # One look at each of ten times the members, where a look may cost twice as much.
        *(growth(name, job, 20) for name, job in AMONG_MEMBERS.items()),
        growth("members, starting them all", Job(START_MEMBERS, members=100), 20, (1, 5, 10.2)),
    ]
