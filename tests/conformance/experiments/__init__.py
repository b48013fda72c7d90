"""Questions to the driver, with no vramcap. Each runs in a child, and returns two things.

`facts` are behaviour: they must not depend on the card's size or speed, and a record holds the
simulated driver to them. `figures` are only written down.
"""

from collections.abc import Callable
from typing import Any

from ..case import Case, Json
from ..machine import Machine
from . import capture, footprint, host, lifetimes, platform, pools, readings


def observe(machine: Machine, job: Callable[..., Json], *arguments: Any) -> Json:
    # The simulated card takes a real one's time only where that is what is asked.
    variables = {"VRAMCAP_SIM_TIMES": "published"} if job is readings.query_times else {}
    return {"status": "observed"} | machine.job(job, *arguments, variables=variables).result


def experiment(job: Callable[..., Json], *arguments: str) -> Case:
    name = "/".join(["driver", job.__name__, *arguments]).replace("_", "-")
    return Case(name, observe, (job, *arguments))


CASES = [
    experiment(footprint.rounding),
    experiment(footprint.arrays),
    experiment(footprint.overhead),
    experiment(footprint.managed),
    experiment(lifetimes.handles),
    *(experiment(lifetimes.context_end, way) for way in lifetimes.ENDINGS),
    experiment(lifetimes.late_frees),
    experiment(pools.pool_growth),
    experiment(pools.pool_trim),
    experiment(pools.reclaim),
    experiment(pools.graph_reserve),
    experiment(capture.calls_in_capture),
    *(experiment(host.host_memory, kind) for kind in host.KINDS),
    *(experiment(host.side_by_side, place) for place in ("numa", "host")),
    experiment(platform.processes),
    experiment(platform.lookup),
    experiment(platform.ceilings),
    experiment(platform.running_out),
    experiment(readings.query_times),
    experiment(readings.free_follows_processes),
    experiment(readings.first_launch),
    experiment(readings.two_free_figures),
    experiment(readings.device_numbers),
]
