"""What shared libraries export, and what the library's source says that it hooks."""

import re
import subprocess

from support import DEPS, ROOT
from support.compile import FIXTURES, compile_library

REAL_DRIVERS = {
    version: DEPS / f"driver-{version}/cuda-compat/libcuda.so.1" for version in ("12.9", "13.2")
}


def exports(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return {line.split()[2].split("@")[0] for line in listing.splitlines()}


def driver_functions(library):
    return {name for name in exports(library) if re.match("cu[A-Z]", name)}


def simulated_hooks(bench):
    """The hooks whose entry points the simulated driver has."""
    return driver_functions(bench.library) & exports(bench.card_libraries / "libcuda.so.1")


def declared_hooks():
    """Each row of the table of hooks, with the version from which the driver serves it, if any."""
    table = (ROOT / "src/hooks/table.rs").read_text()
    rows = re.findall(r"^\s*((?:cu|nvml)\w+)(?:\s+since (\d+))?\s*\(", table, re.MULTILINE)
    return {name: int(since) if since else None for name, since in rows}


def export_list(names):
    """The flag that gives a fixture its list of exports."""
    return "-DEXPORTS=" + " ".join(f"X({name})" for name in sorted(names))


def thin_front(driver, *flags):
    """A library of the same name, whose exports jump to those of `driver`."""
    names = {name for name in exports(driver) if re.match("cu[A-Z]|nvml|vramcapSim", name)}
    behind = f'-DBEHIND="{driver}"'
    source = FIXTURES / "routes/front.c"
    return compile_library(driver.name, source, export_list(names), behind, *flags)
