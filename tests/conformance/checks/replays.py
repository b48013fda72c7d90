"""The replays whose sizes follow the card, so that they mean the same on any."""

from ..case import Case, Json, expect
from ..cuda import MIB
from ..machine import Machine, Run
from .judge import CAPPED, LIMIT, expect_under_limit
from .limits import occupy


def share_of_total(machine: Machine, handles: str) -> Json:
    """Another process stands in for the desktop, with an eighth of the card."""
    command = [str(machine.replay), "wsl-build", "--share", "--handles", handles]
    runs: list[Run] = []
    machine.job(
        occupy,
        machine.card["total"] // 8,
        on_hold=lambda: runs.extend(
            machine.execute(command, flags) for flags in (None, "--headroom 256MiB")
        ),
    )
    alone, cured = runs
    expect("out of memory" in alone.output, f"without vramcap: {alone.describe()}")
    expect(cured.status == 0, f"with headroom: {cured.describe()}")
    return {}


def under_limit(machine: Machine, arguments: str, finishes: bool) -> Json:
    run = machine.execute([machine.replay, *arguments.split()], CAPPED)
    expect(f"shows {LIMIT // MIB} MiB" in run.output, f"it was not capped: {run.describe()}")
    expect(run.status == 0 if finishes else "out of memory" in run.output, run.describe())
    return {"figures": expect_under_limit(run)}


CASES = [
    *(Case(f"replay/wsl-build-{it}", share_of_total, (it,)) for it in ("one", "many")),
    Case("replay/wsl-build-weights", under_limit, ("wsl-build", False)),
    Case("replay/tactics", under_limit, ("tactics", True)),
    Case("replay/pool-leak", under_limit, ("pool-growth --pace 10", False)),
    Case("replay/pool-idle", under_limit, ("pool-growth --pace 10 --idle --requests 40", True)),
]
